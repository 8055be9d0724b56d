"""One call's time in the proxy: how long it may wait, and what it has been through."""

import asyncio
import math
from typing import Final

from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.records import Shed
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.outcomes import DEADLINE_PASSED, HOLD_FULL, NO_MEMBER
from etcd_retry_proxy._core.rpc import Caller, Failure, RpcError

# Lets the caller's own timer fire first, so that it sees what a direct call would show it.
_DEADLINE_SLACK_SECONDS: Final = 0.05


class Flight:
    __slots__ = (
        "_troubled_at",
        "_waiter",
        "caller",
        "context",
        "held_seconds",
        "method",
        "size",
        "trouble",
        "upstream_seconds",
    )

    def __init__(self, context: Context, method: Method, caller: Caller, size: int = 0) -> None:
        self.context = context
        self.method = method
        self.caller = caller
        self.size = size
        self.trouble = ""
        self.held_seconds = 0.0
        self.upstream_seconds = 0.0
        self._troubled_at = math.inf
        self._waiter: asyncio.Future[None] | None = None

    def timeout(self, now: float) -> float | None:
        deadline = self.caller.deadline
        return None if deadline is None else deadline + _DEADLINE_SLACK_SECONDS - now

    def abandoned(self, now: float) -> bool:
        return self.caller.deadline is not None and now >= self.caller.deadline

    def troubled(self, reason: str, now: float) -> None:
        self.trouble = self.trouble or reason
        self._troubled_at = min(self._troubled_at, now)

    def limit(self) -> tuple[float, Failure]:
        """When to stop waiting for a usable member, and with what error."""
        deadline, window = self.caller.deadline, self.context.settings.retry_window
        limit = math.inf if deadline is None else deadline + _DEADLINE_SLACK_SECONDS
        bounded = window and (deadline is None or HAS_LEADER in self.caller.metadata)
        if bounded and self._troubled_at + window < limit:
            return self._troubled_at + window, NO_MEMBER
        return limit, DEADLINE_PASSED

    def wake(self, _: object = None) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, until: float) -> None:
        loop = self.context.loop
        self._waiter = loop.create_future()
        if until == math.inf:
            await self._waiter
            return
        timer = loop.call_at(until, self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    async def hold(self, until: float) -> None:
        """Wait with no attempt open, if there is room."""
        context = self.context
        if full := context.holds.enter(self.size):
            context.emit(Shed(full))
            raise RpcError(HOLD_FULL)
        since = context.loop.time()
        try:
            await self.wait(until)
        finally:
            context.holds.leave(self.size)
            self.held_seconds += context.loop.time() - since

    async def hold_within_limit(self, reason: str) -> None:
        now = self.context.loop.time()
        self.troubled(reason, now)
        limit, failure = self.limit()
        if now >= limit:
            raise RpcError(failure)
        await self.hold(limit)
