"""A relay that cuts a connection at an exact byte of one call's request or reply."""

import asyncio
import contextlib
from dataclasses import dataclass

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.transport.wire import PREFACE

_DATA, _HEADERS, _END_STREAM = 0, 1, 1


@dataclass
class Cut:
    """Of the first call whose request holds `marker`, `offset` bytes of the `request` or `reply` pass."""

    marker: bytes
    part: str
    offset: int
    made: bool = False
    whole: bool = False
    """Whether all of the part passed before the cut."""
    stream: int = 0


class Cutter:
    def __init__(self, target):
        self._target, self._port = parse_endpoint(target), free_port()
        self.url = self.endpoints = f"http://{HOST}:{self._port}"
        self._armed, self._tasks = None, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, HOST, self._port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self, marker, part, offset):
        self._armed = Cut(marker, part, offset)
        return self._armed

    def _accept(self, reader, writer):
        self._tasks.add(task := asyncio.create_task(self._relay(reader, writer)))
        task.add_done_callback(self._tasks.discard)

    async def _relay(self, from_proxy, to_proxy):
        cut, passed = None, 0

        def pass_on(frame, writer):
            nonlocal passed
            writer.write(frame[: cut.offset - passed])
            passed += len(frame)
            ends = frame[3] in (_DATA, _HEADERS) and frame[4] & _END_STREAM
            if passed > cut.offset or ends:
                cut.made, cut.whole = True, passed <= cut.offset
                raise EOFError

        async def requests():
            nonlocal cut
            to_etcd.write(await from_proxy.readexactly(len(PREFACE)))
            async for frames in _batches(from_proxy):
                marked = [f for f in frames if self._armed and self._armed.marker in f]
                if marked:
                    cut, self._armed = self._armed, None
                    cut.stream = _stream_of(marked[0])
                for frame in frames:
                    if cut and cut.part == "request" and _stream_of(frame) == cut.stream:
                        pass_on(frame, to_etcd)
                    else:
                        to_etcd.write(frame)

        async def replies():
            async for frames in _batches(from_etcd):
                for frame in frames:
                    if cut and cut.part == "reply" and _stream_of(frame) == cut.stream:
                        pass_on(frame, to_proxy)
                    else:
                        to_proxy.write(frame)

        from_etcd, to_etcd = await asyncio.open_connection(self._target.host, self._target.port)
        with contextlib.closing(to_etcd), contextlib.closing(to_proxy):
            try:
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(requests())
                    pumps.create_task(replies())
            except* (OSError, EOFError):
                pass


def _stream_of(frame):
    return int.from_bytes(frame[5:9])


async def _batches(reader):
    """The whole frames of each read. The proxy sends a small request in one write."""
    buffer = b""
    while data := await reader.read(1 << 18):
        buffer, frames = buffer + data, []
        while len(buffer) >= (size := 9 + int.from_bytes(buffer[:3])):
            frames.append(buffer[:size])
            buffer = buffer[size:]
        yield frames
    raise EOFError
