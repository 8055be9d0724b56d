"""A TCP relay between a gRPC client and etcd that loses, delays and cuts on demand."""

import asyncio
import contextlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Self

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._lab.ports import HOST, free_port

Pattern = bytes | re.Pattern[bytes] | Callable[[bytes], bool]
"""Looked for in request messages (each HTTP/2 DATA frame, up to 16 KiB), so a key or a value will do."""

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER_BYTES = 9
_DATA, _HEADERS, _RST_STREAM = 0, 1, 3
_END_STREAM = 1
# How long the rest of a request may take to follow its first part. A two-way stream has no end to wait for.
_REST_OF_REQUEST_SECONDS = 0.2
_BUSIEST_SECONDS = 0.2


class _Action(Enum):
    COUNT = auto()
    LOSE_REPLY = auto()
    DELAY = auto()
    DROP = auto()
    BLACKHOLE = auto()
    CUT = auto()
    SILENCE = auto()


class _Frame(NamedTuple):
    raw: bytes
    kind: int = -1
    flags: int = 0
    stream: int = 0


class Trap:
    """A fault that waits for a request. It springs once, on the first match after `skip` others."""

    def __init__(self, action: _Action, pattern: Pattern, skip: int = 0, cut: bool = True) -> None:
        self.hits = 0
        """How many requests have matched, those after it sprang included."""
        self.target = ""
        """The URL that the trapped request was going to."""
        self._action, self._pattern, self._skip, self._cut = action, pattern, skip, cut
        self._sprung, self._released, self._answered = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._connection: _Connection | None = None

    @property
    def has_sprung(self) -> bool:
        return self._sprung.is_set()

    async def sprung(self, timeout: float = 15) -> None:
        """Wait until the fault has happened: the reply is lost, or the request is held or dropped."""
        await asyncio.wait_for(self._sprung.wait(), timeout)

    async def release(self, timeout: float = 15) -> None:
        """Deliver a delayed request, and wait until etcd has answered it or hung up."""
        await self.sprung(timeout)
        self._released.set()
        await asyncio.wait_for(self._answered.wait(), timeout)

    def silence(self) -> None:
        """Let the connection of the latest match die in silence, as with `Relay.silence_on`."""
        if self._connection is None:
            raise LookupError("no request has matched yet")
        self._connection.silence()

    def _matches(self, message: bytes) -> bool:
        if isinstance(self._pattern, bytes):
            return self._pattern in message
        if isinstance(self._pattern, re.Pattern):
            return self._pattern.search(message) is not None
        return self._pattern(message)


class Relay:
    """One port before each of `targets` or, with `balance`, one port that takes them in turn.

        async with Relay(cluster.urls) as relay, Proxy(relay.endpoints) as proxy:
            trap = relay.lose_reply(b"my-key")
            ...  # Put my-key through the proxy.
            await trap.sprung()

    A trap watches every port, so it finds its request whichever member leads. Traps need plaintext;
    the faults without a pattern also work under TLS. It runs on the caller's event loop.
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
        self._connections: dict[_Connection, asyncio.Task[None]] = {}
        self._traps: list[Trap] = []
        self._refused: set[str] = set()
        self._flowing = {target: asyncio.Event() for target in self.targets}
        self._size_limits: dict[str, int] = {}
        self._round_trips: dict[str, float] = {}
        self.heal()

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

    def url_of(self, target: str) -> str:
        """The relay's URL before the member at `target`."""
        return next(
            url for url, group in zip(self.urls, self._groups.values(), strict=True) if target in group
        )

    # Faults that wait for a request

    def lose_reply(self, pattern: Pattern, *, skip: int = 0, cut: bool = True) -> Trap:
        """Deliver the request. When etcd answers, cut the connection or, without `cut`, silence it."""
        return self._arm(Trap(_Action.LOSE_REPLY, pattern, skip, cut))

    def delay_request(self, pattern: Pattern, *, skip: int = 0, cut: bool = True) -> Trap:
        """Hold the request until `await trap.release()`.

        With `cut`, the client's side is cut at once, and etcd never learns of that or of a cancellation.
        Without, the client's later bytes queue behind the request, and it gets the reply.
        """
        return self._arm(Trap(_Action.DELAY, pattern, skip, cut))

    def drop_request(self, pattern: Pattern, *, skip: int = 0) -> Trap:
        """Never deliver the request, and cut its connection."""
        return self._arm(Trap(_Action.DROP, pattern, skip))

    def blackhole_on(self, pattern: Pattern, *, skip: int = 0) -> Trap:
        """`blackhole` the request's target, starting with this request."""
        return self._arm(Trap(_Action.BLACKHOLE, pattern, skip))

    def cut_on(self, pattern: Pattern, *, skip: int = 0) -> Trap:
        """`cut` the request's target, without delivering this request."""
        return self._arm(Trap(_Action.CUT, pattern, skip))

    def silence_on(self, pattern: Pattern, *, skip: int = 0) -> Trap:
        """From this request on, its connection passes no byte until `heal`. All others work, new ones too."""
        return self._arm(Trap(_Action.SILENCE, pattern, skip))

    def forget_traps(self) -> None:
        """Every request is matched against every trap, spent or not, so a long run must drop them."""
        self._traps.clear()

    def count(self, pattern: Pattern) -> Trap:
        """Change nothing. `hits` tells how many matching requests the client has sent since."""
        return self._arm(Trap(_Action.COUNT, pattern))

    # Faults that start now, on the given targets or else on all

    def blackhole(self, *targets: str) -> None:
        """Pass no byte until `heal`, which delivers what waited, as TCP would. Connections stay open."""
        for target in targets or self.targets:
            self._flowing[target].clear()

    async def silence_busiest(self) -> None:
        """As `silence_on`, for the connection whose client sends most in the next moment."""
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

    def cut(self, *targets: str) -> None:
        """Close the connections, and every new one until `heal`."""
        self._refused.update(targets or self.targets)
        self.reset(*targets)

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
            self._refused.discard(target)
            self._size_limits.pop(target, None)
            self._round_trips.pop(target, None)
            self._flowing[target].set()

    def _arm(self, trap: Trap) -> Trap:
        self._traps.append(trap)
        return trap

    def _spring(self, message: bytes, connection: "_Connection") -> Trap | None:
        """The trap that takes this message. One request springs one trap; the next waits for the next."""
        taken = None
        for trap in self._traps:
            if trap._matches(message):
                trap.hits += 1
                trap._connection = connection
                armed = trap._action is not _Action.COUNT and not trap.target and trap.hits > trap._skip
                if armed and taken is None:
                    trap.target, taken = connection.target, trap
        return taken

    def _acceptor(self, turns: Iterator[str]) -> Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            target = next(turns)
            if target in self._refused:
                writer.transport.abort()
                return
            connection = _Connection(self, target, writer)
            task = self._connections[connection] = asyncio.create_task(connection.run(reader))
            task.add_done_callback(lambda _: self._connections.pop(connection))

        return accept


class _Frames:
    """Reads whole HTTP/2 frames or, under TLS, whatever arrives."""

    def __init__(self, reader: asyncio.StreamReader, *, plaintext: bool) -> None:
        self._reader, self._plaintext = reader, plaintext
        self._buffer = bytearray()

    async def read(self) -> list[_Frame]:
        frames: list[_Frame] = []
        while not frames:
            if not (data := await self._reader.read(1 << 18)):
                raise ConnectionResetError
            if not self._plaintext:
                return [_Frame(data)]
            self._buffer += data
            while len(self._buffer) >= (size := _FRAME_HEADER_BYTES + int.from_bytes(self._buffer[:3])):
                raw = bytes(self._buffer[:size])
                del self._buffer[:size]
                frames.append(_Frame(raw, raw[3], raw[4], int.from_bytes(raw[5:9])))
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


class _Connection:
    def __init__(self, relay: Relay, target: str, to_client: asyncio.StreamWriter) -> None:
        self.target = target
        self._relay = relay
        self._flowing = relay._flowing[target]
        self._to_client = to_client
        self._to_etcd: asyncio.StreamWriter | None = None
        self._trapped: dict[int, Trap] = {}
        """By stream, the traps that wait for etcd's answer."""
        self._silenced = False
        self.requests, self.replies = _Direction(), _Direction()

    def silence(self) -> None:
        self.requests.passing.clear()
        self.replies.passing.clear()

    def close(self) -> None:
        for writer in (self._to_client, self._to_etcd):
            if writer:
                writer.close()
        for trap in self._trapped.values():
            trap._answered.set()

    async def run(self, from_client: asyncio.StreamReader) -> None:
        address = parse_endpoint(self.target)
        plaintext = address.scheme == "http"
        try:
            from_etcd, to_etcd = await asyncio.open_connection(address.host, address.port)
            self._to_etcd = to_etcd
            if plaintext:
                await self._send(to_etcd, [_Frame(await from_client.readexactly(len(_PREFACE)))])
            async with asyncio.TaskGroup() as pumps:
                pumps.create_task(self._requests(_Frames(from_client, plaintext=plaintext), to_etcd))
                pumps.create_task(self._replies(_Frames(from_etcd, plaintext=plaintext)))
        except* (OSError, EOFError):
            # A blackhole also hides that the other side has gone.
            await self._flowing.wait()
            await self.requests.passing.wait()
        finally:
            self.close()

    async def _send(self, writer: asyncio.StreamWriter, frames: list[_Frame]) -> None:
        direction = self.replies if writer is self._to_client else self.requests
        limit = self._relay._size_limits.get(self.target)
        if limit is not None and any(len(frame.raw) > limit for frame in frames):
            direction.passing.clear()
        await direction.passing.wait()
        await self._flowing.wait()
        data = b"".join(frame.raw for frame in frames)
        direction.write(writer, data, self._relay._round_trips.get(self.target, 0) / 2)
        await writer.drain()

    async def _requests(self, client: _Frames, to_etcd: asyncio.StreamWriter) -> None:
        while True:
            frames = await client.read()
            for frame in frames.copy():
                message = frame.raw[_FRAME_HEADER_BYTES:]
                if frame.kind == _DATA and message and (trap := self._relay._spring(message, self)):
                    # Other calls that came first go on. The trapped one's headers, with its deadline, do not.
                    first = next((at for at, f in enumerate(frames) if f.stream == frame.stream), 0)
                    await self._send(to_etcd, frames[:first])
                    frames = await self._apply(trap, frame.stream, frames[first:], client, to_etcd)
            await self._send(to_etcd, frames)

    async def _apply(
        self, trap: Trap, stream: int, frames: list[_Frame], client: _Frames, to_etcd: asyncio.StreamWriter
    ) -> list[_Frame]:
        """Carry out a trap on the request in `frames`. Returns what is to be delivered."""
        if trap._action in (_Action.LOSE_REPLY, _Action.DELAY):
            self._trapped[stream] = trap
        if trap._action is _Action.LOSE_REPLY:
            return frames
        if trap._action is _Action.DELAY and trap._cut:
            with contextlib.suppress(TimeoutError):
                while not any(f.stream == stream and f.flags & _END_STREAM for f in frames):
                    frames += await asyncio.wait_for(client.read(), _REST_OF_REQUEST_SECONDS)
            self._silenced = True
            self._to_client.close()
        trap._sprung.set()
        match trap._action:
            case _Action.BLACKHOLE:
                self._relay.blackhole(self.target)
            case _Action.SILENCE:
                self.silence()
            case _Action.DELAY:
                await trap._released.wait()
                if trap._cut:
                    await self._send(to_etcd, frames)
                    await trap._answered.wait()
                    raise ConnectionResetError
            case _:
                if trap._action is _Action.CUT:
                    self._relay.cut(self.target)
                raise ConnectionResetError
        return frames

    async def _replies(self, etcd: _Frames) -> None:
        while True:
            passing = []
            hang_up = False
            for frame in await etcd.read():
                ends = frame.kind == _RST_STREAM or (frame.kind == _HEADERS and frame.flags & _END_STREAM)
                if (frame.kind == _DATA or ends) and (trap := self._trapped.get(frame.stream)):
                    if trap._action is _Action.LOSE_REPLY:
                        self._silenced, hang_up = True, hang_up or trap._cut
                        trap._sprung.set()
                    elif trap._released.is_set() or ends:
                        trap._answered.set()
                if not self._silenced:
                    passing.append(frame)
            if passing:
                await self._send(self._to_client, passing)
            if hang_up:
                raise ConnectionResetError
