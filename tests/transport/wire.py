"""A peer that sends frames that a test gives it, right or wrong. Its codecs are `hyperframe` and `hpack`."""

import asyncio
import contextlib

import hpack
from hyperframe import frame as frames

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.transport.rig import PATIENCE

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
LARGEST_ID = 2**31 - 1
RESPONSE = ((":status", "200"), ("content-type", "application/grpc"))
OK = (("grpc-status", "0"),)


def request(path, *more):
    fixed = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "etcd"}
    return (*fixed.items(), ("content-type", "application/grpc"), ("te", "trailers"), *more)


def message(payload, *, compressed=False):
    return bytes([compressed]) + len(payload).to_bytes(4) + payload


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def block(fields):
    """It refers to no earlier block, so that it can be sent at any time."""
    return hpack.Encoder().encode([(name, value, True) for name, value in fields], huffman=False)


def headers(stream, fields, *, end=False):
    return frame(frames.HeadersFrame.type, 4 | end, stream, block(fields))


def data(stream, payload, *, end=False):
    return frame(frames.DataFrame.type, end, stream, payload)


def reset(stream, code):
    return frame(frames.RstStreamFrame.type, 0, stream, code.to_bytes(4))


def goaway(last, code=0):
    return frames.GoAwayFrame(0, last, code).serialize()


def settings(values=None):
    return frames.SettingsFrame(0, values).serialize()


def window_update(stream, increment):
    return frames.WindowUpdateFrame(stream, increment).serialize()


def ping(payload=bytes(8)):
    return frames.PingFrame(0, payload).serialize()


def call(stream, path, payload=b"", *more):
    return headers(stream, request(path, *more)) + data(stream, message(payload), end=True)


def reply(stream, payload=b""):
    return headers(stream, RESPONSE) + data(stream, message(payload)) + headers(stream, OK, end=True)


class Wire:
    """One end of a connection. While it reads, it answers pings and settings, and keeps all in `seen`."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.seen, self.settings = [], {}
        self._decoder = hpack.Decoder(1 << 24)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.hang_up()

    @classmethod
    async def to(cls, address, *, greeting=None, **options):
        wire = cls(*await asyncio.open_connection(address.host, address.port, **options))
        wire.send(PREFACE + settings() if greeting is None else greeting)
        return wire

    def send(self, *parts):
        if not self.writer.is_closing():
            self.writer.write(b"".join(parts))

    def hang_up(self):
        self.writer.transport.abort()

    async def next(self):
        """The next frame, or None once the connection is closed. Headers gain `fields`."""
        try:
            found, size = frames.Frame.parse_frame_header(memoryview(await self.reader.readexactly(9)))
            found.parse_body(memoryview(await self.reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        match found:
            case frames.HeadersFrame():
                found.fields = dict(self._decoder.decode(found.data))
            case frames.SettingsFrame() if "ACK" not in found.flags:
                self.settings |= found.settings
                self.send(frames.SettingsFrame(0, flags=["ACK"]).serialize())
            case frames.PingFrame() if "ACK" not in found.flags:
                self.send(frames.PingFrame(0, found.opaque_data, flags=["ACK"]).serialize())
        self.seen.append(found)
        return found

    async def until(self, wanted):
        """The next frame for which `wanted` is true, or None if the connection closes first."""
        async with asyncio.timeout(PATIENCE):
            while (found := await self.next()) is not None and not wanted(found):
                pass
        return found

    async def next_of(self, kind):
        return await self.until(lambda found: isinstance(found, kind))

    async def next_request(self):
        """The stream of the next request that is whole."""
        return (await self.until(lambda found: "END_STREAM" in found.flags)).stream_id

    async def end_of(self, stream):
        """The frame that ends the stream or the whole connection."""
        return await self.until(
            lambda found: (
                isinstance(found, frames.GoAwayFrame)
                or (
                    found.stream_id == stream
                    and (isinstance(found, frames.RstStreamFrame) or "END_STREAM" in found.flags)
                )
            )
        )

    async def catch_up(self):
        """Return once the peer has read all that was sent. False if it hung up instead."""
        self.send(ping(b"catch up"))
        return await self.until(lambda found: getattr(found, "opaque_data", b"") == b"catch up") is not None

    async def closed(self):
        await self.until(lambda _: False)


class ScriptedMember:
    """Accepts connections and greets them. The test takes each `Wire` from `next`."""

    def __init__(self, values=None):
        self.address = parse_endpoint(f"{HOST}:{free_port()}")
        self._settings = values
        self._wires, self._waiting = [], asyncio.Queue()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._greet, HOST, self.address.port)
        return self

    async def __aexit__(self, *_):
        self.stop_listening()
        for wire in self._wires:
            wire.hang_up()

    def stop_listening(self):
        self._server.close()

    async def next(self):
        return await asyncio.wait_for(self._waiting.get(), PATIENCE)

    async def accept(self, connecting):
        """The result of `connecting` and its `Wire`. A call that is part of connecting is turned down."""
        connecting = asyncio.ensure_future(connecting)
        wire = await self.next()
        while not connecting.done():
            await wire.catch_up()
            for found in wire.seen:
                if "END_STREAM" in found.flags:
                    wire.send(headers(found.stream_id, (*RESPONSE, ("grpc-status", "12")), end=True))
            wire.seen.clear()
        return connecting.result(), wire

    async def _greet(self, reader, writer):
        self._wires.append(wire := Wire(reader, writer))
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            assert await reader.readexactly(len(PREFACE)) == PREFACE
            wire.send(settings(self._settings))
            self._waiting.put_nowait(wire)
