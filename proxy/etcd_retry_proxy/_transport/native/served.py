"""The server's end: a client's connection, and each call on it."""

from collections.abc import Callable
from typing import Any, Final, Protocol, cast

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, Origin, Unfinished
from etcd_retry_proxy._ports import CallHandler, ClientStream, Service, StreamHandler
from etcd_retry_proxy._transport.native import frames, heads, limits
from etcd_retry_proxy._transport.native.compression import Compressed, inflate
from etcd_retry_proxy._transport.native.frames import Error, ProtocolError, Setting
from etcd_retry_proxy._transport.native.hpack import Field
from etcd_retry_proxy._transport.native.http2 import Connection, Stream
from etcd_retry_proxy._transport.native.messages import PREFIX, Grants, Loop, MessageStream, Timer

_REMEMBERED_HEADS: Final = 512
_SMALL_HEAD_BYTES: Final = 4 << 10
_STOPPING_PING: Final = b"stopping"
_STALL_PING: Final = b"stalled?"
_LONGEST_WAIT_SECONDS: Final = 86_400.0  # The loop takes no delay of centuries.


def _ours(code: Code, message: str) -> Failure:
    return Failure(code, message, Origin.PROXY)


# The words are grpc-go's, which is what etcd would have said.
_BAD_TIMEOUT: Final = _ours(Code.INTERNAL, "malformed grpc-timeout")
_BAD_FLAG: Final = _ours(Code.INTERNAL, "grpc: compressed flag set with identity or empty encoding")
_CUT_SHORT: Final = _ours(Code.INTERNAL, "unexpected EOF")
_CROWDED_OUT: Final = _ours(
    Code.UNAVAILABLE, "etcd-retry-proxy: this connection's calls hold too much memory"
)
# In an overload, what a refusal costs is taken from the calls that could be answered.
_REFUSAL: Final = heads.trailers_block(outcomes.HOLD_FULL)
_NOT_GRPC: Final = b"Only gRPC is served here.\n"


class Web(Protocol):
    """Answers a request that is not gRPC, on its stream."""

    def take(self, part: bytes, last: bool) -> None: ...

    def drained(self) -> None: ...

    def lost(self) -> None: ...


class Server:
    """What the connections of one listener share."""

    def __init__(self, service: Service, loop: Loop, max_request_bytes: int) -> None:
        self.service = service
        self.loop = loop
        self.max_request_bytes = max_request_bytes
        self.open_streams = 0
        self.max_arriving_bytes = account.arriving_limit(max_request_bytes)
        self.heads: dict[tuple[Field, ...], tuple[heads.Request, bool]] = {}
        """Requests that have been seen before, and whether each is unary."""


class ClientConnection(Connection):
    is_server = True
    first_window = limits.REQUEST_WINDOW_BYTES

    def __init__(self, server: Server, on_output: Callable[[], None], *, trusted: bool) -> None:
        super().__init__(on_output, {Setting.MAX_CONCURRENT_STREAMS: limits.STREAMS_PER_CONNECTION})
        self.server = server
        self.trusted = trusted
        self.client = ""
        self.open_web: Callable[[Stream[Any], list[Field]], Web] | None = None
        self.grants = Grants(limits.LARGE_REQUEST_BYTES)
        self.unread_replies = 0
        self._last_served: int | None = None
        """What our GOAWAY has named. The client may send any later call again, so none may be served."""
        self._warned = False
        self.just_begun: list[ServedCall] = []
        """Unary calls with a deadline. Nearly all have their request by the end of the same bytes."""
        self.large_bytes = 0
        """What has arrived of large requests since the last look for stalled ones."""
        self._looks_for_stalls = self._answered_ping = False
        self._timeout_at = 0
        self._idle_frames = self._idle_frames_at = 0.0
        account.arrivals.senders.add(self)

    def calls(self) -> list["ServedCall"]:
        return [stream for stream in self.streams.values() if isinstance(stream, ServedCall)]

    def uploads(self) -> list["ServedCall"]:
        return self.calls()

    def receive(self, data: bytes, now: float) -> int:
        count = super().receive(data, now)
        while self.just_begun:
            self.just_begun.pop().await_request()
        return count

    def on_ping_answered(self, payload: bytes) -> None:
        if payload == _STALL_PING:
            self._answered_ping = True
        elif payload == _STOPPING_PING and self._warned:
            self.name_last_call()

    # Stalled uploads

    def watch_for_stalls(self) -> None:
        """The ping tells stalled calls from a frozen client, whose other calls would not move either."""
        if self.grants.has_waiting and not self._looks_for_stalls:
            self._looks_for_stalls, self._answered_ping, self.large_bytes = True, False, 0
            self.write(frames.frame(frames.PING, 0, 0, _STALL_PING))
            self.server.loop.call_later(limits.STALLED_SECONDS, self._look_for_stalls)

    def _look_for_stalls(self) -> None:
        if self.closed_because is not None:
            return
        if not self._answered_ping and self.grants.has_waiting:
            self.server.loop.call_later(limits.STALLED_SECONDS, self._look_for_stalls)
            return
        if self.large_bytes < limits.FRAME_BYTES and self.grants.has_waiting:
            for call in self.grants.lapse():
                cast("ServedCall", call).stalled = True
        self._looks_for_stalls = False
        self.watch_for_stalls()

    # Stopping

    def stop_accepting(self) -> None:
        """The first GOAWAY refuses nothing, since not every client sends a refused call again."""
        if not self._warned and self.closed_because is None:
            self._warned = True
            self.write(frames.goaway(frames.LARGEST, Error.NO_ERROR, ""))
            self.write(frames.frame(frames.PING, 0, 0, _STOPPING_PING))
            self.server.loop.call_later(limits.LAST_CALLS_SECONDS, self.name_last_call)

    def name_last_call(self) -> None:
        if self._last_served is None and self.closed_because is None:
            self.write(self.goaway(Error.NO_ERROR, ""))

    @property
    def has_calls_under_way(self) -> bool:
        """Whether any may be between the client and the service, in either direction."""
        if self.closed_because is not None:
            return False
        return (
            self._last_served is None
            or self.unread_replies > 0
            or any(call.lacks_request for call in self.calls())
        )

    # The connection's events

    def goaway(self, error: Error, cause: str) -> bytes:
        if self._last_served is None:
            self._last_served = self.last_id
        return frames.goaway(self._last_served, error, cause)

    def lose(self, cause: str) -> None:
        account.arrivals.senders.discard(self)
        super().lose(cause)

    def count_idle_frame(self) -> None:
        forgiven = (self.now - self._idle_frames_at) * limits.IDLE_FRAMES_PER_SECOND
        self._idle_frames = max(0.0, self._idle_frames - forgiven) + 1
        self._idle_frames_at = self.now
        if self._idle_frames > limits.IDLE_FRAMES:
            raise ProtocolError("too many resets, pings or empty frames", Error.ENHANCE_YOUR_CALM)

    def on_request(self, stream_id: int, fields: list[Field], got_end: bool) -> None:
        if self._last_served is not None or len(self.streams) >= limits.STREAMS_PER_CONNECTION:
            self._turn_away(stream_id, Error.REFUSED_STREAM)
            return
        server = self.server
        # A client puts its timeout in the same place each time.
        at, timeout = self._timeout_at, None
        if at >= len(fields) or fields[at][0] != b"grpc-timeout":
            at = _find_timeout(fields)
        if at:
            self._timeout_at, timeout = at, fields[at][1]
            fields = fields[:at] + fields[at + 1 :]
        if (known := server.heads.get(key := tuple(fields))) is None:
            try:
                request = heads.read_request(fields)
            except heads.MalformedError:
                self._turn_away(stream_id, Error.PROTOCOL_ERROR)
                return
            known = request, server.service.is_unary(request.path)
            if request.size <= _SMALL_HEAD_BYTES:
                if len(server.heads) >= _REMEMBERED_HEADS:
                    server.heads.clear()
                server.heads[key] = known
        request, unary = known
        stream = (
            ServedCall(server, request, unary) if request.http_status == 200 else _NotGrpc(request, fields)
        )
        self.attach(stream, stream_id)
        server.open_streams += 1
        stream.got_end = got_end
        stream.begin(timeout)

    def _turn_away(self, stream_id: int, error: Error) -> None:
        self.reset(stream_id, error)
        self.count_idle_frame()


def _find_timeout(fields: list[Field]) -> int:
    """Its place, or 0 if there is none. One among the pseudo-headers is left to be found malformed."""
    for at, field in enumerate(fields):
        if field[0] == b"grpc-timeout":
            return 0 if any(name[:1] == b":" for name, _, _ in fields[at:]) else at
    return 0


class ServedCall(MessageStream[ClientConnection]):
    """Both a `Responder` and a `ClientStream`."""

    __slots__ = (
        *("_caller", "_compressed", "_handler", "_owed_bytes", "_request", "_server"),
        *("_began_at", "_reading", "_sent_head", "_timer", "_unary", "_unread", "stalled"),
    )

    unsent = account.replies
    _caller: Caller
    _began_at: float

    def __init__(self, server: Server, request: heads.Request, unary: bool) -> None:
        MessageStream.__init__(self, limits.REQUEST_WINDOW_BYTES)
        self._server = server
        self._request = request
        self._unary = unary
        self._handler: CallHandler | None = None
        self._reading = True
        self._compressed = self._sent_head = self._unread = self.stalled = False
        self._timer: Timer | None = None
        self._owed_bytes: int | None = None
        """What is left of a message in parts."""

    def begin(self, timeout: bytes | None) -> None:
        server, request, connection = self._server, self._request, self.connection
        refusal, deadline = request.refusal, None
        self._began_at = connection.now
        if timeout is not None:
            if (seconds := heads.read_timeout(timeout)) is None:
                refusal = _BAD_TIMEOUT
            else:
                deadline = connection.now + seconds
        if server.open_streams > limits.STREAMS or (
            connection.unread_replies > limits.UNREAD_REPLIES and account.replies.bytes > limits.REPLY_BYTES
        ):
            refusal = outcomes.HOLD_FULL
        if refusal is not None:
            self.end(refusal)
            return
        self._caller = Caller(request.metadata, deadline, connection.trusted, connection.client)
        if request.size > _SMALL_HEAD_BYTES:
            self.hold(request.size)
        if not self._unary and not self.ended:
            try:
                handler = server.service.stream(request.path, self._caller, self)
            except Exception as error:
                self._crashed(error)
            else:
                self._handler = None if self.ended else handler
        elif deadline is not None:
            connection.just_begun.append(self)
        if self.got_end:
            self.on_data(b"", 0, 0)

    def await_request(self) -> None:
        """The service ends a call at its deadline, but only one that it has been given."""
        if self.lacks_request and (deadline := self._caller.deadline) is not None:
            seconds = min(deadline - self.connection.now, _LONGEST_WAIT_SECONDS)
            self._timer = self._server.loop.call_later(seconds, self._request_is_late)

    def _request_is_late(self) -> None:
        if self.lacks_request:
            self.end(outcomes.DEADLINE_PASSED)

    @property
    def lacks_request(self) -> bool:
        return self._unary and self._reading and not self.ended

    @property
    def was_served(self) -> bool:
        return self._handler is not None

    # The ports

    def reply(self, reply: bytes) -> None:
        if not self.ended and not self._sent_head:
            self._sent_head = True
            self.send_headers(heads.REPLY_HEAD)
            self.send_message(reply)
            self.end(None)

    def fail(self, failure: Failure) -> None:
        self.end(failure)

    def reply_in_parts(self, size: int, head: bytes) -> ClientStream | None:
        if self.ended or self._sent_head:
            return None
        self.send(Unfinished(head, size - len(head)))
        return self

    def send(self, message: bytes) -> None:
        if self.ended:
            return
        if self._owed_bytes is None:
            if not self._sent_head:
                self._sent_head = True
                self.send_headers(heads.REPLY_HEAD)
            if type(message) is not Unfinished:
                self.send_message(message)
                return
            self._owed_bytes = len(message) + message.missing
            self.send_data(PREFIX.pack(0, self._owed_bytes))
        if len(message) > self._owed_bytes:
            self.abort(outcomes.BUG)
        elif message:
            self._owed_bytes -= len(message)
            self.send_data(message)
            self._behind |= self.queued_bytes > limits.WRITE_BYTES
            if not self._owed_bytes and not self._unary:
                self._owed_bytes = None

    def end(self, failure: Failure | None) -> None:
        if self.ended:
            return
        self._handler = None
        self.let_go()
        if self._owed_bytes:
            # After trailers in the middle of a message, grpc-go reports INTERNAL, which nobody retries. This
            # code makes it try again. Only a read or a watch is answered in parts, so that is safe.
            self.reset(Error.REFUSED_STREAM)
            return
        if failure is None:
            trailers = heads.OK_TRAILERS
        else:
            trailers = _REFUSAL if failure is outcomes.HOLD_FULL else heads.trailers_block(failure)
        if self.queued_bytes:
            self._unread = True
            self.connection.unread_replies += 1
        self.send_end(trailers if self._sent_head else heads.REPLY_HEAD + trailers)

    def abort(self, failure: Failure) -> None:
        """End the call over its handler's head."""
        if (handler := self._handler) is not None:
            self._server.loop.call_soon(handler.on_cancel)
        self.end(failure)

    # Events of the stream

    def on_headers(self, fields: list[Field]) -> None:
        if _are_trailers(self, fields):
            self.on_data(b"", 0, 0)

    def on_data(self, data: bytes, start: int, stop: int) -> None:
        if self._reading:
            if self._grants is not None:
                self.connection.large_bytes += stop - start
            self.read_messages(data, start, stop)
            if self.got_end and self._reading and self._inbox is None:
                self.deliver_end()

    def on_reset(self, error: Error) -> None:
        self.on_broken("")
        if self.connection.now - self._began_at < limits.HASTY_RESET_SECONDS:
            self.connection.count_idle_frame()

    def on_broken(self, cause: str) -> None:
        handler, self._handler = self._handler, None
        self.let_go()
        if handler is not None:
            self._tell(handler.on_cancel)

    def on_drained(self) -> None:
        if self._behind:
            self._behind = False
            if self._handler is not None:
                self._tell(self._handler.on_writable)

    def on_closed(self) -> None:
        self._server.open_streams -= 1
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._unread:
            self.connection.unread_replies -= 1

    # Messages

    def begin_message(self, compressed: int, size: int) -> bool:
        if not self._reading:
            return False
        if size > (limit := self._server.max_request_bytes):
            words = f"grpc: received message larger than max ({size} vs. {limit})"
            self.abort(_ours(Code.RESOURCE_EXHAUSTED, words))
            return False
        if compressed and (compressed > 1 or self._request.encoding != "gzip"):
            self.abort(_BAD_FLAG)
            return False
        self._compressed = compressed == 1
        return True

    def take(self, message: bytes) -> None:
        MessageStream.take(self, Compressed(message) if self._compressed else message)

    def deliver(self, message: bytes) -> None:
        if type(message) is Compressed:
            if isinstance(inflated := inflate(message, self._server.max_request_bytes), Failure):
                self.abort(inflated)
                return
            message = inflated
        try:
            if self._unary:
                self._reading = False  # As in grpc-go, the first message is the request.
                handler = self._server.service.call(self._request.path, self._caller, message, self)
                if not self.ended:
                    self._handler = handler
            else:
                cast("StreamHandler", self._handler).on_message(message)
        except Exception as error:
            self._crashed(error)

    def deliver_end(self) -> None:
        if self.ended or self._paused or not self._reading:
            return
        self._reading = False
        if self.mid_message:
            self.abort(_CUT_SHORT)
        elif self._unary:
            self.end(outcomes.NO_REQUEST)
        else:
            self._tell(cast("StreamHandler", self._handler).on_half_close)

    def hold(self, size: int) -> None:
        arrivals, limit = account.arrivals, self._server.max_arriving_bytes
        self.held_bytes += size
        arrivals.bytes += size
        if size > 0 and arrivals.bytes > limit:
            arrivals.make_room(limit, self.connection.now)

    def is_stalled(self, now: float) -> bool:
        return self.stalled or account.has_stalled(self.connection.now, now)

    def crowd_out(self) -> None:
        """A refusal says that a call was not applied, so one that the service has seen gets other words."""
        self.abort(_CROWDED_OUT if self.was_served else outcomes.HOLD_FULL)

    def ask_for_grant(self) -> None:
        self.wait_for_grant(self.connection.grants)
        self.connection.watch_for_stalls()

    def soon(self, callback: Callable[[], None]) -> None:
        self._server.loop.call_soon(callback)

    def _tell(self, callback: Callable[[], None]) -> None:
        try:
            callback()
        except Exception as error:
            self._crashed(error)

    def _crashed(self, error: Exception) -> None:
        """The client must not hang, and its other calls must not suffer."""
        self._server.loop.call_exception_handler({"message": "a call's handler failed", "exception": error})
        self.abort(outcomes.BUG)


class _NotGrpc(Stream[ClientConnection]):
    """Any other HTTP request. Unless the connection has `open_web`, it gets an error in plain text."""

    __slots__ = ("_body_bytes", "_fields", "_request", "_web")

    unsent = account.replies

    def __init__(self, request: heads.Request, fields: list[Field]) -> None:
        super().__init__()
        self._fields = fields
        self._web: Web | None = None
        self._request = request
        self._body_bytes = 0

    def begin(self, timeout: bytes | None) -> None:
        if self.connection.server.open_streams > limits.STREAMS or self._follows_unread_replies():
            self.connection.break_stream(self, Error.REFUSED_STREAM, "")
            return
        fields, self._fields = self._fields, []
        if (open_web := self.connection.open_web) is not None:
            self._web = open_web(self, fields)
        self.on_data(b"", 0, 0)

    def _follows_unread_replies(self) -> bool:
        """A reply in JSON is made as it is read, so one that is unread may not have ended."""
        if account.replies.bytes <= limits.REPLY_BYTES:
            return False
        return (
            sum([stream.queued_bytes > 0 for stream in self.connection.streams.values()])
            > limits.UNREAD_REPLIES
        )

    def on_headers(self, fields: list[Field]) -> None:
        if _are_trailers(self, fields):
            self.on_data(b"", 0, 0)

    def on_data(self, data: bytes, start: int, stop: int) -> None:
        self._body_bytes += stop - start
        if self.got_end and self._request.content_length not in (None, b"%d" % self._body_bytes):
            self.connection.break_stream(self, Error.PROTOCOL_ERROR, "")
        elif self._web is not None:
            self._web.take(data[start:stop], self.got_end)
        elif not self.got_end:
            if self.receive_window < limits.REQUEST_WINDOW_BYTES // 2:
                self.widen(limits.REQUEST_WINDOW_BYTES)
        else:
            self.send_headers(heads.plain_reply_block(self._request.http_status))
            self.send_data(_NOT_GRPC, frames.END_STREAM)

    def on_reset(self, error: Error) -> None:
        self.connection.count_idle_frame()

    def on_broken(self, cause: str) -> None:
        pass

    def on_drained(self) -> None:
        if self._web is not None:
            self._web.drained()

    def on_closed(self) -> None:
        self.connection.server.open_streams -= 1
        web, self._web = self._web, None
        if web is not None:
            web.lost()


def _are_trailers(stream: Stream[ClientConnection], fields: list[Field]) -> bool:
    """Whether a request's second headers are valid. If not, this breaks the stream."""
    try:
        heads.check_regular(fields)
    except heads.MalformedError:
        pass
    else:
        if stream.got_end:
            return True
    stream.connection.break_stream(stream, Error.PROTOCOL_ERROR, "malformed trailers")
    return False
