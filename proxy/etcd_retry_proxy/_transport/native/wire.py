"""Joins a `Connection` to a socket."""

import asyncio
import contextlib
from typing import Final, Generic, cast

from etcd_retry_proxy._transport.native import limits
from etcd_retry_proxy._transport.native.frames import Error
from etcd_retry_proxy._transport.native.http2 import C

# The loop reads from one socket for as long as it has data. After this many frames, the others get a turn.
_FRAMES_PER_TURN: Final = 2_048
_LINGER_SECONDS: Final = 1.0
_HELD_PING_SECONDS: Final = 0.02


class Wire(asyncio.Protocol, Generic[C]):
    """Writes once for each turn of the loop, whatever the number of calls."""

    connection: C
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self._now = self.loop.time
        self._closing = False
        self._linger: asyncio.TimerHandle | None = None
        self._ping_is_due = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self.transport.set_write_buffer_limits(limits.WRITE_BYTES)
        self.flush_soon()

    def data_received(self, data: bytes) -> None:
        connection = self.connection
        try:
            count = connection.receive(data, self._now())
        except Exception as error:
            self._crashed(error)
            count = 0
        if connection.closed_because is not None:
            self.close()
        elif count > _FRAMES_PER_TURN:
            self.transport.pause_reading()
            self.loop.call_soon(self._resume_reading)
        if connection.holds_ping and not self._ping_is_due:
            self._ping_is_due = True
            self.loop.call_later(_HELD_PING_SECONDS, self._answer_held_ping)

    def eof_received(self) -> None:
        # Left to the loop, the calls would stay open until a peer that may never read had read all.
        self.connection.lose("the connection was closed")
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._closing = True
        if self._linger is not None:
            self._linger.cancel()
        cause = getattr(error, "strerror", None) or error
        self.connection.lose(f"the connection broke: {cause}" if error else "the connection was closed")
        self.connection.output.clear()
        if not self.closed.done():
            self.closed.set_result(None)

    def pause_writing(self) -> None:
        self.connection.blocked = True

    def resume_writing(self) -> None:
        self.connection.blocked = False
        self.flush_soon()

    def flush_soon(self) -> None:
        self.loop.call_soon(self.flush)

    def flush(self) -> None:
        if not self.connection.blocked and not self._closing and not self.transport.is_closing():
            try:
                output = self.connection.take_output()
            except Exception as error:
                self._crashed(error)
                self.close()
                return
            if output and not self._closing:
                self.transport.write(output)

    def close(self) -> None:
        """Send what has been framed, and close once the peer has read it or has had a second to."""
        if self._closing:
            return
        self.flush()
        self._closing = True
        self.connection.lose("the connection was closed")
        self._linger = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
        if self.transport.is_closing():
            return
        if self.transport.can_write_eof():
            # Closing with input unread would reset the connection, and the peer could lose our last words.
            with contextlib.suppress(OSError):
                self.transport.write_eof()
        else:
            self.transport.close()

    def abort(self) -> None:
        self._closing = True
        self.transport.abort()

    def _answer_held_ping(self) -> None:
        self._ping_is_due = False
        self.connection.answer_held_ping()

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _crashed(self, error: Exception) -> None:
        self.loop.call_exception_handler({"message": "an HTTP/2 connection failed", "exception": error})
        self.connection.fail(Error.INTERNAL_ERROR, "the proxy failed; see its log")
