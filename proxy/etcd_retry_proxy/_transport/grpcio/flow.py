"""What both directions share: a call's queue of messages to send, and its pause."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Final

COMMON_OPTIONS: Final = (
    ("grpc.enable_channelz", 0),
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.absolute_max_metadata_size", 1 << 20),
    # Otherwise gRPC widens its windows as it sees fit, and a paused stream fills them.
    ("grpc.http2.bdp_probe", 0),
)
# grpcio wraps a deadline past the year 2262, such as Go's longest, into the past.
LONGEST_TIMEOUT_SECONDS: Final = 365 * 86_400.0

_HIGH_WATER_BYTES: Final = 64 << 10
_PREFIX_BYTES: Final = 5

# The loop holds its tasks only weakly.
_running: set[asyncio.Task[None]] = set()


def spawn(job: Coroutine[Any, Any, None]) -> None:
    """Run a job that returns when its call ends. It is not cancelled, since grpcio would leak its read."""
    task = asyncio.create_task(job)
    _running.add(task)
    task.add_done_callback(_running.discard)


class Flow:
    """grpc.aio takes one write at a time, so messages wait here for theirs."""

    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._behind = False
        self._finished_sending = False
        self._more_to_send = asyncio.Event()
        self._ended = False
        self._reading = asyncio.Event()
        self._reading.set()

    @property
    def writable(self) -> bool:
        return not self._behind

    def send(self, message: bytes) -> None:
        if not self._finished_sending:
            self._queue.append(message)
            self._queued_bytes += _PREFIX_BYTES + len(message)
            self._behind |= self._queued_bytes > _HIGH_WATER_BYTES
            self._more_to_send.set()

    def pause(self) -> None:
        if not self._ended:
            self._reading.clear()

    def resume(self) -> None:
        self._reading.set()

    def _finish_sending(self) -> None:
        self._finished_sending = True
        self._more_to_send.set()

    def _stop(self) -> None:
        """Mark the call as ended, and wake whatever waits on it."""
        self._ended = True
        self._finish_sending()
        self._reading.set()

    async def _unpaused(self) -> None:
        # A pause may follow a resume before this task has run.
        while not self._reading.is_set():
            await self._reading.wait()

    async def _drain(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Write what is queued, until nothing more can be."""
        while self._queue or not self._finished_sending:
            if self._queue:
                size = _PREFIX_BYTES + len(self._queue[0])
                await write(self._queue.popleft())
                self._queued_bytes -= size
            elif self._behind:
                self._behind = False
                self._caught_up()
            else:
                self._more_to_send.clear()
                await self._more_to_send.wait()

    def _caught_up(self) -> None:
        raise NotImplementedError
