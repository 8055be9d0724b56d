"""The part of each turn of the loop that goes to one kind of bulk work, so that calls are served in between.

There are two kinds: the streams' events and moves, whichever protocol their clients speak, and long
conversions of JSON. In one line, every event would wait for a slice of each list that is being converted.
"""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from typing import Final

# A call takes four turns.
_SLICE_SECONDS: Final = 0.001
_TAKERS_PER_TURN: Final = 64
"""Much of what each costs comes after the slice: a write to its socket, or the replies to a move."""


class Share:
    """Tasks take it in the order in which they asked, each until the slice of that turn is over."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until: float | None = None
        """The end of this turn's slice, once it has begun."""
        self._holder: object = None
        self._takers = 0
        self._tickets = itertools.count()
        self._line: list[tuple[int, asyncio.Future[None]]] = []
        self._waiting = 0
        """Those in line, and those that were woken and have yet to run."""
        self._renewing = False
        self._first: Callable[[], None] | None = None
        self.one_at_a_time = asyncio.Lock()
        """For work that holds much memory between its steps."""

    async def turn(self) -> None:
        """Await this before each step of work, which should take about a millisecond at most."""
        task = asyncio.current_task()
        if (not self._waiting or task is self._holder) and self.has_time(task):
            return
        ticket = next(self._tickets)
        self._waiting += 1
        try:
            while True:
                woken = self._loop.create_future()
                heapq.heappush(self._line, (ticket, woken))
                self._renew_soon()
                await woken
                if self.has_time(task):
                    return
        finally:
            self._waiting -= 1
            self._renew_soon()

    def has_time(self, taker: object) -> bool:
        """Work with a line of its own asks this before each step, and otherwise goes on `in_next_slice`."""
        now = self._loop.time()
        if self._until is None:
            self._until = now + _SLICE_SECONDS
            self._renew_soon()
        is_new = taker is not self._holder
        if now >= self._until or (is_new and self._takers >= _TAKERS_PER_TURN):
            return False
        self._holder, self._takers = taker, self._takers + is_new
        return True

    def in_next_slice(self, work: Callable[[], None]) -> None:
        """It comes first there. As a callback of its own, it could run just before each renewal, for ever."""
        self._first = work
        self._renew_soon()

    def _renew_soon(self) -> None:
        if not self._renewing:
            self._renewing = True
            self._loop.call_soon(self._renew)

    def _renew(self) -> None:
        self._renewing, self._until, self._holder, self._takers = False, None, None, 0
        for _ in range(min(len(self._line), _TAKERS_PER_TURN)):
            if (woken := heapq.heappop(self._line)[1]).cancelled():
                self._renew_soon()
            else:
                woken.set_result(None)
        work, self._first = self._first, None
        if work is not None:
            work()
