"""Waiting on events and tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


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
