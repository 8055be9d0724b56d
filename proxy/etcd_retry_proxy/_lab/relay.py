"""A TCP relay between a gRPC client and etcd that delays and loses bytes on demand."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._lab.ports import HOST, free_port

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEADER_BYTES = 9
_BUSIEST_SECONDS = 0.2


class Frame(NamedTuple):
    raw: bytes
    kind: int = -1
    flags: int = 0
    stream: int = 0


class Relay:
    """One port before each of `targets` or, with `balance`, one port that takes them in turn.

    It runs on the caller's event loop.
    """

    def __init__(self, targets: str | Sequence[str], *, balance: bool = False) -> None:
        self.targets = [targets] if isinstance(targets, str) else list(targets)
        groups = [self.targets] if balance else [[target] for target in self.targets]
        self._groups = {free_port(): group for group in groups}
        self.urls = [
            str(Address(parse_endpoint(group[0]).scheme, HOST, port)) for port, group in self._groups.items()
        ]
        self.url = self.urls[0]
        self.endpoints = ",".join(self.urls)
        self._servers: list[asyncio.Server] = []
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._size_limits: dict[str, int] = {}
        self._round_trips: dict[str, float] = {}

    async def __aenter__(self) -> Self:
        for port, group in self._groups.items():
            self._servers.append(
                await asyncio.start_server(self._acceptor(itertools.cycle(group)), HOST, port)
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        for server in self._servers:
            server.close()
        tasks = list(self._connections.values())
        self.reset()
        # A task group drops a cancellation that comes with an error, and its connection would wait for this.
        self.heal()
        await asyncio.gather(*tasks, return_exceptions=True)

    # Faults that start now, on the given targets or else on all

    async def silence_busiest(self) -> None:
        """The connection whose client sends most in the next moment passes no byte until `heal`."""
        before = {connection: connection.requests.bytes_passed for connection in self._connections}
        await asyncio.sleep(_BUSIEST_SECONDS)
        if self._connections:
            max(
                self._connections, key=lambda each: each.requests.bytes_passed - before.get(each, 0)
            ).silence()

    def drop_large(self, *targets: str, over_bytes: int = 1024) -> None:
        """Lose what is larger than `over_bytes`, either way, until `heal`, as a path with a wrong MTU does.

        TCP sends a lost packet again and again, so all that follows in its direction waits behind it.
        """
        self._size_limits |= dict.fromkeys(targets or self.targets, over_bytes)

    def add_distance(self, round_trip_seconds: float, *targets: str) -> None:
        """Deliver every byte half a round trip late, either way, until `heal`."""
        self._round_trips |= dict.fromkeys(targets or self.targets, round_trip_seconds)

    def reset(self, *targets: str) -> None:
        """Close the connections, and lose what they held. New ones work."""
        for connection, task in self._connections.items():
            if connection.target in (targets or self.targets):
                connection.close()
                task.cancel()

    def heal(self, *targets: str) -> None:
        """Undo every lasting fault. What waited is delivered."""
        for connection in self._connections:
            if connection.target in (targets or self.targets):
                connection.requests.passing.set()
                connection.replies.passing.set()
        for target in targets or self.targets:
            self._size_limits.pop(target, None)
            self._round_trips.pop(target, None)

    def _acceptor(self, turns: Iterator[str]) -> Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if connection := self._connect(next(turns), writer):
                task = self._connections[connection] = asyncio.create_task(connection.run(reader))
                task.add_done_callback(lambda _: self._connections.pop(connection))

        return accept

    def _connect(self, target: str, to_client: asyncio.StreamWriter) -> "Connection | None":
        return Connection(self, target, to_client)


class Frames:
    """Reads whole HTTP/2 frames or, under TLS, whatever arrives."""

    def __init__(self, reader: asyncio.StreamReader, *, plaintext: bool) -> None:
        self._reader, self._plaintext = reader, plaintext
        self._buffer = bytearray()

    async def read(self) -> list[Frame]:
        frames: list[Frame] = []
        while not frames:
            if not (data := await self._reader.read(1 << 18)):
                raise ConnectionResetError
            if not self._plaintext:
                return [Frame(data)]
            self._buffer += data
            while len(self._buffer) >= (size := FRAME_HEADER_BYTES + int.from_bytes(self._buffer[:3])):
                raw = bytes(self._buffer[:size])
                del self._buffer[:size]
                frames.append(Frame(raw, raw[3], raw[4], int.from_bytes(raw[5:9])))
        return frames


class _Direction:
    """One way of a connection."""

    def __init__(self) -> None:
        self.passing = asyncio.Event()
        self.passing.set()
        self.bytes_passed = 0
        self._under_way: deque[bytes] = deque()

    def write(self, writer: asyncio.StreamWriter, data: bytes, delay_seconds: float) -> None:
        self.bytes_passed += len(data)
        if delay_seconds or self._under_way:
            self._under_way.append(data)
            asyncio.get_running_loop().call_later(delay_seconds, self._arrive, writer)
        elif not writer.is_closing():
            writer.write(data)

    def _arrive(self, writer: asyncio.StreamWriter) -> None:
        # Whichever timer this is, the oldest bytes go first.
        data = self._under_way.popleft()
        if not writer.is_closing():
            writer.write(data)


class Connection:
    def __init__(self, relay: Relay, target: str, to_client: asyncio.StreamWriter) -> None:
        self.target = target
        self._relay = relay
        self._to_client = to_client
        self._to_etcd: asyncio.StreamWriter | None = None
        self.requests, self.replies = _Direction(), _Direction()

    def silence(self) -> None:
        self.requests.passing.clear()
        self.replies.passing.clear()

    def close(self) -> None:
        for writer in (self._to_client, self._to_etcd):
            if writer:
                writer.close()

    async def run(self, from_client: asyncio.StreamReader) -> None:
        address = parse_endpoint(self.target)
        plaintext = address.scheme == "http"
        try:
            from_etcd, to_etcd = await asyncio.open_connection(address.host, address.port)
            self._to_etcd = to_etcd
            if plaintext:
                await self._send(to_etcd, [Frame(await from_client.readexactly(len(_PREFACE)))])
            async with asyncio.TaskGroup() as pumps:
                pumps.create_task(self._requests(Frames(from_client, plaintext=plaintext), to_etcd))
                pumps.create_task(self._replies(Frames(from_etcd, plaintext=plaintext)))
        except* (OSError, EOFError):
            await self._until_passing(self.requests)  # Silence also hides that the other side has gone.
        finally:
            self.close()

    async def _send(self, writer: asyncio.StreamWriter, frames: list[Frame]) -> None:
        direction = self.replies if writer is self._to_client else self.requests
        limit = self._relay._size_limits.get(self.target)
        if limit is not None and any(len(frame.raw) > limit for frame in frames):
            direction.passing.clear()
        await self._until_passing(direction)
        data = b"".join(frame.raw for frame in frames)
        direction.write(writer, data, self._relay._round_trips.get(self.target, 0) / 2)
        await writer.drain()

    async def _until_passing(self, direction: _Direction) -> None:
        await direction.passing.wait()

    async def _requests(self, client: Frames, to_etcd: asyncio.StreamWriter) -> None:
        while True:
            await self._send(to_etcd, await client.read())

    async def _replies(self, etcd: Frames) -> None:
        while True:
            await self._send(self._to_client, await etcd.read())
