"""What every driver shares."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from random import Random
from typing import Any, Final, TypeVar

from etcd_retry_proxy._calls.pool import Pool
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.limits import HoldQueue, RetryBudget
from etcd_retry_proxy._core.records import Emit

T = TypeVar("T")

_LONGEST_ELECTION_SECONDS: Final = 10.0
_BETWEEN_PROBES_SECONDS: Final = 2.0


@dataclass(slots=True)
class Context:
    settings: Settings
    pool: Pool
    emit: Emit
    budget: RetryBudget
    holds: HoldQueue
    loop: asyncio.AbstractEventLoop
    random: Random

    @property
    def has_leader(self) -> bool:
        """Whether a leader has been proven within the retry window."""
        window = max(self.settings.retry_window or _LONGEST_ELECTION_SECONDS, _BETWEEN_PROBES_SECONDS)
        return self.pool.cluster.has_leader(self.loop.time(), window)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Return when the event is set or the time is up, and leave the event clear."""
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        if timer is not None:
            timer.cancel()
    event.clear()


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        # Left in the list, a failed task would form a cycle with this frame, which keeps sockets open.
        while tasks:
            discard_task(tasks.pop())


def discard_task(task: asyncio.Future[Any]) -> None:
    """Cancel a task whose result, or error, is no longer of use."""
    if task.cancel():
        task.add_done_callback(discard_task)
    elif not task.cancelled():
        task.exception()
