"""Carries an HTTP/2 request that is not gRPC to the HTTP/1.1 side, as if on a connection of its own."""

import asyncio
from http import HTTPStatus
from typing import Any, Final

import httptools

from etcd_retry_proxy._transport.native import limits
from etcd_retry_proxy._transport.native.frames import Error
from etcd_retry_proxy._transport.native.hpack import Field, literal
from etcd_retry_proxy._transport.native.http2 import Stream

_OF_ONE_HOP: Final = (b"connection", b"transfer-encoding", b"te", b"expect", b"content-length", b"host")


class Bridge(asyncio.Transport):
    """A socket to `protocol`, and a listener to `stream`. The `on_` methods are httptools' callbacks."""

    def __init__(
        self, socket: asyncio.Transport, protocol: asyncio.Protocol, stream: Stream[Any], fields: list[Field]
    ) -> None:
        super().__init__()
        self._socket, self._protocol, self._stream = socket, protocol, stream
        self._parser = httptools.HttpResponseParser(self)
        self._headers = b""
        self._reading = True
        self._answered = self._ended = self._behind = False

        named = {name: value for name, value, _ in fields}
        self._wants_body = named[b":method"] != b"HEAD"
        lines = [
            b"%b %b HTTP/1.1" % (named[b":method"], named[b":path"]),
            b"host: %b" % named.get(b":authority", named.get(b"host", b"")),
            *(
                b"%b: %b" % field[:2]
                for field in fields
                if field[0][:1] != b":" and field[0] not in _OF_ONE_HOP
            ),
            *(b"connection: close", b"transfer-encoding: chunked", b"", b""),
        ]
        protocol.connection_made(self)
        protocol.data_received(b"\r\n".join(lines))

    # From the stream

    def take(self, part: bytes, last: bool) -> None:
        chunk = b"%x\r\n%b\r\n" % (len(part), part) if part else b""
        self._protocol.data_received(chunk + b"0\r\n\r\n" * last)
        self._ask_for_more()
        if last and self._answered:
            self._end()

    def drained(self) -> None:
        if self._behind:
            self._behind = False
            self._protocol.resume_writing()

    def lost(self) -> None:
        self._answered = self._ended = True
        del self._parser  # It refers back to this object.
        asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    # From the protocol

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._answered:
            return
        self._parser.feed_data(data)
        if not self._behind and self._stream.queued_bytes > limits.QUEUED_BYTES and not self._answered:
            self._behind = True
            self._protocol.pause_writing()

    def close(self) -> None:
        if self._answered:
            self._end()
        else:
            self.abort()  # Half a reply must not pass for a whole one.

    def abort(self) -> None:
        self._stream.reset(Error.INTERNAL_ERROR)

    def is_closing(self) -> bool:
        return self._answered

    def can_write_eof(self) -> bool:
        return False

    def pause_reading(self) -> None:
        self._reading = False

    def resume_reading(self) -> None:
        self._reading = True
        self._ask_for_more()

    def get_write_buffer_size(self) -> int:
        return self._stream.queued_bytes

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)

    def _ask_for_more(self) -> None:
        if self._reading and self._stream.receive_window < limits.REQUEST_WINDOW_BYTES // 2:
            self._stream.widen(limits.REQUEST_WINDOW_BYTES)

    # From the parser

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in (b"connection", b"transfer-encoding"):
            self._headers += literal(name.lower(), value)

    def on_headers_complete(self) -> None:
        self._stream.send_headers(literal(b":status", b"%d" % self._parser.get_status_code()) + self._headers)
        if not self._wants_body:
            self.on_message_complete()

    def on_body(self, part: bytes) -> None:
        if part and not self._answered:
            self._stream.send_data(part)

    def on_message_complete(self) -> None:
        if not self._answered:
            self._answered = True
            # Ending before the request does resets the stream, and curl 7 then drops the refusal unread.
            if self._stream.got_end or self._parser.get_status_code() < HTTPStatus.BAD_REQUEST:
                self._end()

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._stream.send_end()
