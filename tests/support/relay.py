"""The lab's relay, with faults that wait for a request, and with cuts."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from enum import Enum, auto

from etcd_retry_proxy._lab import relay
from etcd_retry_proxy._lab.relay import FRAME_HEADER_BYTES, Connection, Frame, Frames

Pattern = bytes | re.Pattern[bytes] | Callable[[bytes], bool]
"""Looked for in request messages (each HTTP/2 DATA frame, up to 16 KiB), so a key or a value will do."""

_DATA, _HEADERS, _RST_STREAM = 0, 1, 3
_END_STREAM = 1
# How long the rest of a request may take to follow its first part. A two-way stream has no end to wait for.
_REST_OF_REQUEST_SECONDS = 0.2


class _Action(Enum):
    COUNT = auto()
    LOSE_REPLY = auto()
    DELAY = auto()
    DROP = auto()
    BLACKHOLE = auto()
    CUT = auto()
    SILENCE = auto()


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


class Relay(relay.Relay):
    """A trap watches every port, so it finds its request whichever member leads.

        async with Relay(cluster.urls) as relay, Proxy(relay.endpoints) as proxy:
            trap = relay.lose_reply(b"my-key")
            ...  # Put my-key through the proxy.
            await trap.sprung()

    Traps need plaintext. The faults without a pattern also work under TLS.
    """

    def __init__(self, targets, *, balance=False):
        super().__init__(targets, balance=balance)
        self._traps, self._refused = [], set()
        self._flowing = {target: asyncio.Event() for target in self.targets}
        self.heal()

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

    def cut(self, *targets: str) -> None:
        """Close the connections, and every new one until `heal`."""
        self._refused.update(targets or self.targets)
        self.reset(*targets)

    def heal(self, *targets: str) -> None:
        super().heal(*targets)
        for target in targets or self.targets:
            self._refused.discard(target)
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

    def _connect(self, target, to_client):
        if target in self._refused:
            to_client.transport.abort()
            return None
        return _Connection(self, target, to_client)


class _Connection(Connection):
    def __init__(self, relay, target, to_client):
        super().__init__(relay, target, to_client)
        self._trapped = {}
        """By stream, the traps that wait for etcd's answer."""
        self._silenced = False

    def close(self):
        super().close()
        for trap in self._trapped.values():
            trap._answered.set()

    async def _until_passing(self, direction):
        await super()._until_passing(direction)
        await self._relay._flowing[self.target].wait()

    async def _requests(self, client: Frames, to_etcd: asyncio.StreamWriter) -> None:
        while True:
            frames = await client.read()
            for frame in frames.copy():
                message = frame.raw[FRAME_HEADER_BYTES:]
                if frame.kind == _DATA and message and (trap := self._relay._spring(message, self)):
                    # Other calls that came first go on. The trapped one's headers, with its deadline, do not.
                    first = next((at for at, f in enumerate(frames) if f.stream == frame.stream), 0)
                    await self._send(to_etcd, frames[:first])
                    frames = await self._apply(trap, frame.stream, frames[first:], client, to_etcd)
            await self._send(to_etcd, frames)

    async def _apply(
        self, trap: Trap, stream: int, frames: list[Frame], client: Frames, to_etcd: asyncio.StreamWriter
    ) -> list[Frame]:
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

    async def _replies(self, etcd: Frames) -> None:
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
