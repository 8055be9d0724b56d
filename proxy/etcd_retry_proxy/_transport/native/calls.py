"""The client's end: a connection to a member, and each call on it.

This is where a request is declared *never sent*, which lets the proxy send a write again. There are two
proofs, and each is void once any of the reply has come:

- None of the call's bytes were given to the socket.
- The member's GOAWAY named a lower stream as the last that it may have processed.

REFUSED_STREAM is no proof, whatever RFC 9113 says. HAProxy sends it for a request that it has forwarded, when
its own connection to etcd breaks.
"""

import io
from collections.abc import Callable
from typing import Final, Protocol, cast

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.rpc import Code, Failure, Origin
from etcd_retry_proxy._ports import Cutter, ReplySink, StreamSink
from etcd_retry_proxy._transport.native import frames, heads, limits
from etcd_retry_proxy._transport.native.frames import LARGEST, Error, Setting
from etcd_retry_proxy._transport.native.hpack import Field
from etcd_retry_proxy._transport.native.http2 import Connection
from etcd_retry_proxy._transport.native.messages import Grants, Loop, MessageStream

# A window that is used up sooner than this is what holds its stream back.
_BRISK_SECONDS: Final = 0.1
_LONG_REPLY_START_BYTES: Final = limits.REPLY_WINDOW_BYTES // 2


def unavailable(cause: str, *, never_sent: bool = False) -> Failure:
    return Failure(Code.UNAVAILABLE, cause, Origin.PROXY, never_sent=never_sent)


def timed_out(*, never_sent: bool = False) -> Failure:
    return Failure(Code.DEADLINE_EXCEEDED, "context deadline exceeded", Origin.PROXY, never_sent=never_sent)


_NOT_ONE_REPLY: Final = unavailable("the call ended without exactly one reply")
_HALF_A_MESSAGE: Final = unavailable("the call ended in the middle of a message")


class Owner(Protocol):
    """The link that a call or a connection belongs to."""

    @property
    def loop(self) -> Loop: ...

    def on_room(self) -> None:
        """A connection may be able to take another call."""

    def on_call_ended(self, call: "MemberCall") -> None: ...

    def on_going_away(self, connection: "MemberConnection", politely: bool) -> None:
        """The member will take no new call on this connection. If `politely`, it may on another."""


class MemberConnection(Connection):
    is_server = False
    first_window = limits.REPLY_WINDOW_BYTES

    def __init__(self, owner: Owner, on_output: Callable[[], None]) -> None:
        super().__init__(on_output, {Setting.ENABLE_PUSH: 0})
        self.owner = owner
        self.grants = Grants(limits.LARGE_REPLY_BYTES)
        self.last_id = -1
        self.last_taken_id = -1
        """No byte of a later stream has left this object."""
        self.going_away = False
        self.grpc_head: list[Field] | None = None
        self.ok_trailers: list[Field] | None = None
        """The last that were found to begin a gRPC reply, and to say OK. The decoder repeats its lists."""

    @property
    def is_spent(self) -> bool:
        """Whether it will never take another call."""
        return self.going_away or self.last_id >= LARGEST

    @property
    def full(self) -> bool:
        return len(self.streams) >= self.max_streams or self.is_spent

    def poke(self) -> None:
        """Ask for a sign of life, which needs no stream. etcd hangs up on a client that pings this often."""
        if self.closed_because is None:
            self.write(frames.settings({}))

    def open(self, call: "MemberCall", block: bytes) -> None:
        self.last_id += 2
        self.attach(call, self.last_id)
        call.send_headers(block)

    def take_output(self) -> bytes:
        was_short = self.room <= 0
        output = super().take_output()
        self.last_taken_id = self.last_id
        if was_short:
            self.owner.on_room()
        return output

    def lose(self, cause: str) -> None:
        # The owner must know first, or it would start the retries of these calls on this connection.
        self._go_away(politely=False)
        super().lose(cause)

    def on_settings(self) -> None:
        self.owner.on_room()

    def on_goaway(self, last_id: int, error: Error, cause: bytes) -> None:
        self._go_away(politely=error is Error.NO_ERROR)
        for call in [cast("MemberCall", stream) for stream in self.streams.values() if stream.id > last_id]:
            call.fail(unavailable("the member is closing the connection", never_sent=not call.answered))

    def _go_away(self, *, politely: bool) -> None:
        if not self.going_away:
            self.going_away = True
            self.owner.on_going_away(self, politely)


class MemberCall(MessageStream[MemberConnection]):
    """An `UpstreamStream`. It may wait for a connection before it is opened."""

    __slots__ = (
        *("_after_part", "_owner", "_refilled_at", "_reply", "_reply_sink", "_sending", "_sink", "_status"),
        *("_cutter", "_growth", "_has_head", "_may_offer", "answered", "deadline", "kept_open"),
    )

    unsent = account.Tally()
    _status: Failure | None
    _growth: account.Tally
    """Set once the window has grown."""

    def __init__(
        self, owner: Owner, deadline: float | None, reply_sink: ReplySink | None, sink: StreamSink | None
    ) -> None:
        """It has one sink or the other."""
        MessageStream.__init__(self, limits.REPLY_WINDOW_BYTES)
        self.deadline = deadline
        self.answered = self.kept_open = self._has_head = False
        self._owner = owner
        self._reply_sink = reply_sink
        self._sink = sink
        self._sending = sink is not None
        self._may_offer = sink is None
        self._reply: bytes | None = None
        self._after_part: int | None = None
        """For a message in parts, the bytes that follow the part that is arriving."""
        self._cutter: Cutter | None = None
        self._refilled_at = 0.0

    # The ports

    def send(self, message: bytes) -> None:
        if self._sending and not self.sent_end:
            self.send_message(message)

    def half_close(self) -> None:
        if self._sending and not self.sent_end:
            self._sending = False
            self.send_end()

    def cut_with(self, cutter: Cutter) -> None:
        self._cutter = cutter

    def keep_open(self) -> None:
        self.kept_open = True

    def cancel(self) -> None:
        self._reply_sink = self._sink = None
        self._stop()

    # Ending

    def fail(self, failure: Failure) -> None:
        self._stop()
        self._tell(failure)

    def fail_soon(self, failure: Failure) -> None:
        self._stop()
        self._owner.loop.call_soon(self._tell, failure)

    def _stop(self) -> None:
        if not self.ended:
            self.let_go()
            self._reply = None
            if not (self.sent_end and self.got_end):
                self.reset(Error.CANCEL)
            if self.window > limits.REPLY_WINDOW_BYTES:
                self._growth.bytes -= self.window - limits.REPLY_WINDOW_BYTES
            self._owner.on_call_ended(self)

    def _tell(self, failure: Failure | None, reply: bytes | None = None) -> None:
        reply_sink, sink = self._reply_sink, self._sink
        self._reply_sink = self._sink = None
        try:
            if sink is not None:
                sink.on_end(failure)
            elif reply_sink is not None:
                if failure is None and reply is not None:
                    reply_sink.on_reply(reply)
                else:
                    reply_sink.on_failure(failure or _NOT_ONE_REPLY)
        except Exception as error:
            self._crashed(error)

    def _crashed(self, error: Exception) -> None:
        """The other calls on the connection must not suffer."""
        self._owner.loop.call_exception_handler({"message": "a call's sink failed", "exception": error})
        self.fail_soon(unavailable("the proxy failed while it handled the reply"))

    def _is_late(self) -> bool:
        return self.deadline is not None and self.connection.now >= self.deadline

    # Events of the stream

    def on_headers(self, fields: list[Field]) -> None:
        connection = self.connection
        if not self._has_head:
            self.answered = True
            if fields is not connection.grpc_head:
                if heads.is_interim(fields) and not self.got_end:
                    return
                if cause := heads.why_not_grpc(fields):
                    self.fail(unavailable(cause))
                    return
                connection.grpc_head = fields
            self._has_head = True
        elif not self.got_end:
            self.fail(unavailable("the member sent headers in the middle of its reply"))
            return
        if self.got_end:
            status = None if fields is connection.ok_trailers else heads.read_status(fields)
            if status is None:
                connection.ok_trailers = fields
            elif status.code is Code.DEADLINE_EXCEEDED and self._is_late():
                status = timed_out()
            self._status = status
            if not self.sent_end:
                self.reset(Error.CANCEL)
            if not self._inbox:
                self.deliver_end()

    def on_data(self, data: bytes, start: int, stop: int) -> None:
        if not self._has_head:
            self.fail(unavailable("the member sent data before its headers"))
            return
        self.read_messages(data, start, stop)
        if self.got_end and not self.ended:
            self.reset(Error.CANCEL)
            self.fail(unavailable("the call ended without a status"))

    def on_reset(self, error: Error) -> None:
        self.fail(
            timed_out() if self._is_late() else unavailable(f"the member reset the call with {error.name}")
        )

    def on_broken(self, cause: str) -> None:
        connection = self.connection
        # On a connection that still takes output, the call's bytes will yet be sent.
        unsent = connection.closed_because is not None and self.id > connection.last_taken_id
        if unsent:
            connection.output.clear()
        self.fail(unavailable(cause, never_sent=unsent and not self.answered))

    def on_drained(self) -> None:
        if self._behind:
            self._behind = False
            try:
                if self._sink is not None:
                    self._sink.on_writable()
            except Exception as error:
                self._crashed(error)

    def on_closed(self) -> None:
        connection = self.connection
        if len(connection.streams) + 1 >= connection.max_streams or connection.is_spent:
            self._owner.on_room()

    # Messages

    def begin_message(self, compressed: int, size: int) -> bool:
        if compressed:
            self.fail(unavailable("the member compressed its reply, which we had not offered"))
        elif self._reply is not None or self._after_part is not None:
            self.fail(_NOT_ONE_REPLY)
        elif self._cutter is not None:
            self._may_offer = True
        return not self.ended

    def deliver(self, message: bytes) -> None:
        if self._sink is None:
            self._reply = message
            return
        try:
            self._sink.on_message(message)
        except Exception as error:
            self._crashed(error)

    def deliver_end(self) -> None:
        if not self.ended:
            status, reply = self._status, self._reply
            if status is None and (self._body is not None or self._prefix):
                status = _HALF_A_MESSAGE
            self._stop()
            self._tell(status, reply)

    def hold(self, size: int) -> None:
        self.held_bytes += size
        account.replies.bytes += size

    def soon(self, callback: Callable[[], None]) -> None:
        self._owner.loop.call_soon(callback)

    def refill_window(self) -> None:
        now, window = self.connection.now, self.window
        if now - self._refilled_at < _BRISK_SECONDS:
            if window == limits.REPLY_WINDOW_BYTES:
                is_reply = self._after_part is not None and self._cutter is None
                self._growth = limits.reply_growth if is_reply else limits.stream_growth
            spare = limits.WINDOW_GROWTH_BYTES - self._growth.bytes
            self.window = min(2 * window, window + spare, limits.WIDEST_WINDOW_BYTES)
            self._growth.bytes += self.window - window
        self._refilled_at = now
        self.widen(self.window)

    # Long messages

    def _is_better_in_parts(self) -> bool:
        if not self._may_offer:
            return False
        if self._cutter is not None:
            return account.replies.bytes + self._missing > limits.REPLY_BYTES
        return self._size > limits.LONG_REPLY_BYTES or account.replies.bytes > limits.REPLY_BYTES

    def ask_for_grant(self) -> None:
        if not self._is_better_in_parts():
            self.wait_for_grant(self.connection.grants)
        elif self._size - self._missing < _LONG_REPLY_START_BYTES:
            # The start must hold the message's own header.
            if self.receive_window <= 0:
                self.widen(self.window)
        elif self._cutter is None:
            self._offer_parts()
        else:
            self._may_offer = False
            self._cut(self._cutter, self._missing)
            self.read_messages(b"", 0, 0)

    def granted(self) -> None:
        if self._is_better_in_parts():
            self.soon(self._reconsider)  # Memory has become short while it waited.
        else:
            self._may_offer = False
            super().granted()

    def _reconsider(self) -> None:
        if not self.got_end:
            self._release_grant()
            self.read_messages(b"", 0, 0)

    def _offer_parts(self) -> None:
        assert self._reply_sink is not None
        assert self._body is not None
        self._may_offer = False
        try:
            sink = self._reply_sink.on_long_reply(self._size, self._body.getvalue(), self)
        except Exception as error:
            self._crashed(error)
            return
        if self.ended:
            if sink is not None and self._reply_sink is not None:  # Its failure is on the way.
                self._reply_sink, self._sink = None, sink
        elif sink is None:
            self.wait_for_grant(self.connection.grants)
        else:
            self._reply_sink, self._sink = None, sink
            self.take_body()
            self._begin_part(self._missing)
            self.read_messages(b"", 0, 0)

    def end_body(self) -> None:
        left = self._after_part
        if self._cutter is not None:
            if left:
                self._cut(self._cutter, left)
                return
            self._after_part = None
        body = self.take_body()
        if left:
            self._begin_part(left)
        self.take(body)

    def _cut(self, cutter: Cutter, left: int) -> None:
        """What is not cut off is gathered, counted and granted like any other message."""
        piece, rest, wanted = cutter(self.take_body(), left)
        self._begin_part(left, rest, left if wanted is None else wanted)
        if piece is not None:
            self.take(piece)

    def _begin_part(self, left: int, start: bytes = b"", wanted: int = 0) -> None:
        self._body = io.BytesIO()
        self.hold(self._body.write(start))
        self._missing = min(left, wanted + min(self.window // 2, limits.WRITE_BYTES))
        self._size = len(start) + self._missing
        self._after_part = left - self._missing
