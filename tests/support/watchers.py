"""Thousands of watch streams on one connection, at a cost that leaves the cores to the servers."""

import asyncio
import struct

import hpack
from hyperframe import frame

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._wire import etcd_pb2 as pb

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FIRST_WINDOW, _LARGEST_WINDOW = 65_535, 2**31 - 1
_FRAME_HEADER = struct.Struct(">IBI")
_MESSAGE_HEADER = struct.Struct(">BI")
_HEADERS = (
    (":method", "POST"),
    (":scheme", "http"),
    (":path", "/etcdserverpb.Watch/Watch"),
    (":authority", "localhost"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
)


class Watchers(asyncio.Protocol):
    """`count` streams that each watch `key` and count their messages, the first of which is `created`.

    With `reading` false they take 64 KiB each, and no more until `read_on`. Use `async with`.
    """

    def __init__(self, url, key, count, *, reading=True, start_revision=0):
        self.messages = dict.fromkeys(range(1, 2 * count, 2), 0)
        """By stream."""
        self.bytes = 0
        self.ended = set()
        self._address, self._reading = parse_endpoint(url), reading
        self._create = {"key": key.encode(), "start_revision": start_revision}
        self._buffer = b""
        self._left = dict.fromkeys(self.messages, 0)
        self._partial_header = dict.fromkeys(self.messages, b"")

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(
            lambda: self, self._address.host, self._address.port
        )
        self._transport.write(_PREFACE)
        self._send(frame.SettingsFrame(0), frame.WindowUpdateFrame(0, _LARGEST_WINDOW - _FIRST_WINDOW))
        if self._reading:
            self.read_on()
        block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*pair) for pair in _HEADERS])
        request = pb.WatchRequest(create=self._create).SerializeToString()
        for stream in self.messages:
            self._send(
                frame.HeadersFrame(stream, block, flags=["END_HEADERS"]),
                frame.DataFrame(stream, _MESSAGE_HEADER.pack(0, len(request)) + request),
            )
        return self

    async def __aexit__(self, *_):
        self._transport.abort()

    @property
    def fewest(self):
        """How many messages every stream has had. A stream that has ended is an error."""
        if self.ended:
            raise ConnectionError(f"{len(self.ended)} watch streams have ended")
        return min(self.messages.values())

    def read_on(self):
        self._send(frame.SettingsFrame(0, {frame.SettingsFrame.INITIAL_WINDOW_SIZE: _LARGEST_WINDOW}))

    def connection_lost(self, _):
        self.ended.update(self.messages)

    def data_received(self, data):
        buffer, at = self._buffer + data, 0
        while at + _FRAME_HEADER.size <= len(buffer):
            size_and_kind, flags, stream = _FRAME_HEADER.unpack_from(buffer, at)
            start = at + _FRAME_HEADER.size
            end = start + (size_and_kind >> 8)
            if end > len(buffer):
                break
            self._take(size_and_kind & 0xFF, flags, stream, buffer[start:end])
            at = end
        self._buffer = buffer[at:]

    def _take(self, kind, flags, stream, payload):
        acknowledges_or_ends = flags & 1
        if kind == frame.DataFrame.type:
            self._count(stream, payload)
        elif kind == frame.SettingsFrame.type and not acknowledges_or_ends:
            self._send(frame.SettingsFrame(0, flags=["ACK"]))
        elif kind == frame.PingFrame.type and not acknowledges_or_ends:
            self._send(frame.PingFrame(0, payload, flags=["ACK"]))
        elif kind == frame.RstStreamFrame.type or (kind == frame.HeadersFrame.type and acknowledges_or_ends):
            self.ended.add(stream)

    def _count(self, stream, data):
        self.bytes += len(data)
        data, left = self._partial_header[stream] + data, self._left[stream]
        while True:
            if left > len(data):
                self._partial_header[stream], self._left[stream] = b"", left - len(data)
                return
            self.messages[stream] += left > 0
            data = data[left:]
            if len(data) < _MESSAGE_HEADER.size:
                self._partial_header[stream], self._left[stream] = data, 0
                return
            left = _MESSAGE_HEADER.size + _MESSAGE_HEADER.unpack_from(data)[1]

    def _send(self, *frames):
        self._transport.write(b"".join(each.serialize() for each in frames))
