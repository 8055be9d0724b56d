"""Tells open calls of what happens around them, so that none needs a timer or a subscription of its own."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._members.members import Members

Waits = dict[tuple[MemberLinks, bool], float]
"""For a member, and for writes and other calls apart: when the oldest unanswered attempt was sent."""


class OpenCall(Protocol):
    started_at: float

    def wake(self) -> None:
        """Something in the cluster has changed."""

    def sweep(self, sent_before: float, waits: Waits) -> bool:
        """Add its quick attempts from before that time to `waits`. Returns whether it could be hedged."""


class OpenCalls:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._sweep_seconds = members.settings.timing.sweep
        self._loop = asyncio.get_running_loop()
        self._calls: dict[OpenCall, None] = {}
        """Oldest first."""
        self._sweep_at: float | None = None
        self.remove = self._calls.__delitem__
        members.listeners.add(self._wake_all)

    def __len__(self) -> int:
        return len(self._calls)

    def oldest_first(self) -> Iterable[OpenCall]:
        return self._calls

    def add(self, call: OpenCall) -> None:
        self._calls[call] = None
        if self._sweep_at is None:
            self._plan_sweep(call.started_at)

    def _wake_all(self) -> None:
        for call in list(self._calls):
            call.wake()

    def _plan_sweep(self, now: float) -> None:
        self._sweep_at = now + self._sweep_seconds
        self._loop.call_at(self._sweep_at, self._sweep)

    def _sweep(self) -> None:
        assert self._sweep_at is not None
        members = self._members
        now = members.woke(self._sweep_at)
        late, self._sweep_at = now - self._sweep_at > self._sweep_seconds, None
        if not self._calls:
            return
        self._plan_sweep(now)
        if late:
            return  # It is the proxy that is slow, and the replies may be waiting to be read.
        sent_before, old = now - members.cluster.view.overdue_seconds, []
        for call in self._calls:
            if call.started_at > sent_before:
                break
            old.append(call)
        waits: Waits = {}
        hedgeable = [call for call in old if call.sweep(sent_before, waits)]
        for (links, write), sent_at in waits.items():
            members.overdue(links, links.calls, sent_at, write=write)
        if members.cluster.view.routes[Route.SECOND] is not None:
            for call in hedgeable:
                call.wake()
