"""Measures the clients' traffic: always its bytes, and for `top` its keys and who sends it."""

from etcd_retry_proxy._core.records import CallEnded, Emit
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._core.traffic.keys import NO_KEY, key_of
from etcd_retry_proxy._core.traffic.tally import Row, Tally, count_events
from etcd_retry_proxy._ports import ClientStream, StreamHandler


class ByteCount:
    def __init__(self) -> None:
        self.received = 0
        self.sent = 0


class Meter:
    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        self.tallies: list[Tally] = []
        """One for each `top` that runs. While there is none, no request is looked into."""
        self._bytes: dict[str, ByteCount] = {}

    def bytes_of(self, method: str) -> ByteCount:
        count = self._bytes.get(method)
        if count is None:
            count = self._bytes[method] = ByteCount()
        return count

    def bytes_by_method(self) -> dict[str, tuple[int, int]]:
        return {method: (count.received, count.sent) for method, count in self._bytes.items()}

    def request(self, method: str, client: str, request: bytes) -> bytes:
        """Counted on arrival, so that a call that hangs or is refused as overload shows. Returns its key."""
        key, amounts = key_of(method, request), Row()
        amounts.calls, amounts.bytes_in = 1, len(request)
        self.count(key, method, client, amounts)
        return key

    def follow(self, method: str, client: str, request: bytes) -> Emit:
        """Count a unary call. Its record must then go to the returned function."""
        return _Followed(self, self.request(method, client, request)).ended

    def count(self, key: bytes, method: str, client: str, amounts: Row) -> None:
        for tally in self.tallies:
            tally.count(key, method, client, amounts)


class _Followed:
    def __init__(self, meter: Meter, key: bytes) -> None:
        self._meter = meter
        self._key = key

    def ended(self, call: object) -> None:
        assert isinstance(call, CallEnded)
        amounts = Row()
        amounts.errors, amounts.bytes_out = int(_is_error(call.failure)), call.reply_bytes
        amounts.timed_calls = 1
        amounts.total_seconds = amounts.max_seconds = call.seconds or 0.0
        self._meter.count(self._key, call.method, call.client, amounts)
        self._meter.emit(call)


def _is_error(failure: Failure | None) -> bool:
    return failure is not None and failure is not outcomes.CALLER_GAVE_UP


class MeteredStream:
    """Stands between a client's stream and its handler, and is to each what the other would be."""

    __slots__ = ("_bytes", "_client", "_handler", "_key", "_meter", "_method", "_name", "received", "sent")

    def __init__(self, meter: Meter, method: str, client_name: str, client: ClientStream) -> None:
        self._meter = meter
        self._method = method
        self._name = client_name
        self._client = client
        self._bytes = meter.bytes_of(method)
        self._handler: StreamHandler | None = None
        self._key: bytes | None = NO_KEY
        """Of the last request that was counted. None once the stream has ended."""
        self.received = 0
        self.sent = 0

    def attach(self, handler: StreamHandler) -> None:
        if self._key is not None:
            self._handler = handler

    # For the transport

    def on_message(self, message: bytes) -> None:
        if self._handler is not None:
            self.received += len(message)
            self._bytes.received += len(message)
            if self._meter.tallies:
                self._key = self._meter.request(self._method, self._name, message)
            self._handler.on_message(message)

    def on_half_close(self) -> None:
        if self._handler is not None:
            self._handler.on_half_close()

    def on_cancel(self) -> None:
        if self._handler is not None:
            self._handler.on_cancel()

    def on_writable(self) -> None:
        if self._handler is not None:
            self._handler.on_writable()

    # For the handler

    @property
    def writable(self) -> bool:
        return self._client.writable

    def send(self, message: bytes) -> None:
        self.sent += len(message)
        self._bytes.sent += len(message)
        if self._meter.tallies:
            self._count_reply(message)
        self._client.send(message)

    def pause(self) -> None:
        self._client.pause()

    def resume(self) -> None:
        self._client.resume()

    def end(self, failure: Failure | None) -> None:
        if self._meter.tallies and self._key is not None and _is_error(failure):
            amounts = Row()
            amounts.errors = 1
            self._meter.count(self._key, self._method, self._name, amounts)
        # Left in place, the handler would form a cycle with this.
        self._handler = self._key = None
        self._client.end(failure)

    def _count_reply(self, message: bytes) -> None:
        meter, method = self._meter, self._method
        if method != "Watch/Watch" or not count_events(meter.tallies, message, method, self._name):
            amounts = Row()
            amounts.bytes_out = len(message)
            meter.count(self._key or NO_KEY, method, self._name, amounts)
