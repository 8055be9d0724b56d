"""gRPC's messages on a stream, in either direction, and the windows that bound what they hold.

A stream's window is small, and is kept open only while its reader takes messages. A message that is larger
than the window needs a *grant* from the connection, which lets only so many bytes of those arrive at once.
"""

import io
import struct
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol

from etcd_retry_proxy._transport.native import limits
from etcd_retry_proxy._transport.native.frames import DEFAULT_FRAME_BYTES, LARGEST
from etcd_retry_proxy._transport.native.http2 import C, Stream

PREFIX: Final = struct.Struct(">BI")
"""Whether the message is compressed, and its size."""
PREFIX_BYTES: Final = 5

_pack: Final = PREFIX.pack
_unpack: Final = PREFIX.unpack_from


class Timer(Protocol):
    def cancel(self) -> None: ...


class Loop(Protocol):
    """All that a call needs of the event loop."""

    def time(self) -> float: ...

    def call_soon(self, callback: Callable[..., object], /, *args: Any) -> object: ...

    def call_later(self, delay: float, callback: Callable[[], object], /) -> "Timer": ...

    def call_exception_handler(self, context: dict[str, Any], /) -> None: ...


class Grants:
    """Lets the large messages of one connection arrive a few at a time, in the order in which they began."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._granted: dict[MessageStream[Any], int] = {}
        self._granted_bytes = 0
        self._waiting: dict[MessageStream[Any], int] = {}

    def ask(self, stream: "MessageStream[Any]", size: int) -> None:
        if stream in self._granted:
            stream.granted()  # Padding has used up its window.
        else:
            self._waiting[stream] = size
            self._grant()

    def release(self, stream: "MessageStream[Any]") -> None:
        self._waiting.pop(stream, None)
        self._granted_bytes -= self._granted.pop(stream, 0)
        self._grant()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def lapse(self) -> "list[MessageStream[Any]]":
        """Return the streams that have grants. They keep their windows, but hold up no other any more."""
        lapsed = [stream for stream, size in self._granted.items() if size]
        self._granted, self._granted_bytes = dict.fromkeys(self._granted, 0), 0
        self._grant()
        return lapsed

    def _grant(self) -> None:
        while self._waiting:
            stream, size = next(iter(self._waiting.items()))
            if self._granted_bytes and self._granted_bytes + size > self._limit:
                return
            del self._waiting[stream]
            self._granted[stream] = size
            self._granted_bytes += size
            stream.granted()


class MessageStream(Stream[C]):
    __slots__ = (
        *("_behind", "_body", "_grants", "_inbox", "_missing", "_paused", "_prefix", "_size"),
        *("ended", "held_bytes", "window"),
    )

    def __init__(self, window: int) -> None:
        Stream.__init__(self)
        self.ended = False
        """Whether the call is over for its sink or handler."""
        self.window = window
        self.held_bytes = 0
        """Received and not yet delivered."""
        self._behind = self._paused = False
        self._prefix = b""
        self._body: io.BytesIO | None = None
        """The message that is arriving, whose `getvalue` makes no copy."""
        self._size = self._missing = 0
        self._grants: Grants | None = None
        """Set while the message that is arriving has a grant or waits for one."""
        self._inbox: deque[bytes] | None = None
        """Whole messages that wait for `resume`."""

    # What the two ends do differently

    def begin_message(self, compressed: int, size: int) -> bool:
        """Return whether to read the message. If not, the call must have ended."""
        raise NotImplementedError

    def deliver(self, message: bytes) -> None:
        raise NotImplementedError

    def deliver_end(self) -> None:
        """The peer has ended its side, and no whole message waits."""
        raise NotImplementedError

    def hold(self, size: int) -> None:
        """Count bytes that we have taken in or, if `size` is negative, given up."""
        raise NotImplementedError

    def ask_for_grant(self) -> None:
        raise NotImplementedError

    def refill_window(self) -> None:
        self.widen(self.window)

    def soon(self, callback: Callable[[], None]) -> None:
        raise NotImplementedError

    # Sending

    @property
    def writable(self) -> bool:
        return not self._behind

    def send_message(self, message: bytes, flags: int = 0) -> None:
        size = len(message)
        if size <= DEFAULT_FRAME_BYTES - PREFIX_BYTES:
            self.send_data(_pack(0, size) + message, flags)
        else:
            self.send_data(_pack(0, size))
            self.send_data(message, flags)
        if self.queued_bytes > limits.QUEUED_BYTES:
            self._behind = True

    # Receiving

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        if self._paused and not self.ended:
            self._paused = False
            # What arrives before the next turn must not overtake what waits, nor the end.
            if self._inbox is None:
                self._inbox = deque()
            self.soon(self._catch_up)

    def read_messages(self, data: bytes, start: int, stop: int) -> None:
        while start < stop and not self.ended:
            if (body := self._body) is not None:
                size = min(self._missing, stop - start)
                body.write(memoryview(data)[start : start + size])
                start += size
                self._missing -= size
                self.hold(size)
                if not self._missing and not self.ended:
                    self.end_body()
                continue
            if self._prefix or stop - start < PREFIX_BYTES:
                size = min(PREFIX_BYTES - len(self._prefix), stop - start)
                self._prefix += data[start : start + size]
                start += size
                if len(self._prefix) < PREFIX_BYTES:
                    break
                (compressed, size), self._prefix = _unpack(self._prefix), b""
            else:
                compressed = data[start]
                size = data[start + 1] << 24 | data[start + 2] << 16 | data[start + 3] << 8 | data[start + 4]
                start += PREFIX_BYTES
            if not self.begin_message(compressed, size):
                return
            if start + size <= stop:
                start += size
                self.take(data[start - size : start])
            else:
                self._body = io.BytesIO()
                self._size = self._missing = size
        if not self.got_end and not self._paused and not self.ended:
            if self._body is not None and self._size > self.window:
                if self._grants is None:
                    self.ask_for_grant()
                elif self.receive_window <= 0:
                    self._grants.ask(self, self._size)
            elif self.receive_window <= self.window >> 1:
                self.refill_window()

    def granted(self) -> None:
        self.widen(min(self._missing + self.window, LARGEST))

    def wait_for_grant(self, grants: Grants) -> None:
        self._grants = grants
        grants.ask(self, self._size)

    def end_body(self) -> None:
        self.take(self.take_body())

    def take_body(self) -> bytes:
        """As much of the message as has arrived."""
        assert self._body is not None
        body, self._body = self._body.getvalue(), None
        self.hold(-len(body))
        self._release_grant()
        return body

    def take(self, message: bytes) -> None:
        if self._inbox is None:
            if not self._paused:
                self.deliver(message)
                return
            self._inbox = deque()
        self._inbox.append(message)
        self.hold(len(message))

    @property
    def mid_message(self) -> bool:
        return self._body is not None or bool(self._prefix)

    def let_go(self) -> None:
        """End the call, and drop all that it has received."""
        self.ended = True
        self._body = self._inbox = None
        if self.held_bytes:
            self.hold(-self.held_bytes)
        if self._grants is not None:
            self._release_grant()

    def _release_grant(self) -> None:
        grants, self._grants = self._grants, None
        if grants is not None:
            grants.release(self)

    def _catch_up(self) -> None:
        while self._inbox and not self._paused:
            message = self._inbox.popleft()
            self.hold(-len(message))
            self.deliver(message)
        if self._inbox is None or self._inbox or self.ended:
            return
        self._inbox = None
        if self.got_end:
            self.deliver_end()
        else:
            self.read_messages(b"", 0, 0)
