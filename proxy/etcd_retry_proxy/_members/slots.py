"""Keeps the receipt slots of this process in etcd, as `_core/retry/slots.py` says."""

import asyncio
import contextlib
from collections.abc import Callable
from random import Random

from etcd_retry_proxy._core.retry.receipts import Skip, Slot
from etcd_retry_proxy._core.retry.settling import GiveBack
from etcd_retry_proxy._core.retry.slots import Ask, Slots
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._members.login import Login, Send
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._waiting import wait_for_event


class SlotKeeper:
    def __init__(self, members: Members, send: Send, random: Random) -> None:
        self._loop, settings = members.loop, members.settings
        self._timing = settings.timing
        self.login = Login(members, send)
        self.prefix = settings.receipt_prefix.encode()
        self.waiting: dict[Callable[[], None], None] = {}
        """Whom to tell, once and in this order, that `borrow` has an answer."""
        own_prefix = f"{settings.receipt_prefix}{random.getrandbits(64):016x}/"
        self._slots = Slots(own_prefix, settings.max_slots, members.cluster, members.emit, self._loop.time())
        self._work = asyncio.Event()
        self._closed = False
        members.listeners.add(self._cluster_changed)

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def obstacle(self) -> Skip | None:
        return self._slots.obstacle

    def borrow(self) -> Slot | Skip | None:
        answer, upkeep_is_due = self._slots.borrow()
        if upkeep_is_due:
            self._work.set()
        return answer

    def give_back(self, step: GiveBack) -> None:
        if self._slots.give_back(step):
            self._work.set()
        if self.waiting:
            self._loop.call_soon(self._serve_waiting)

    async def run(self) -> None:
        slots, now = self._slots, self._loop.time
        while not self._closed:
            step = slots.woke(now())
            while isinstance(step, Ask):
                try:
                    step = slots.answered(await self.login.call(step.method, step.request), now())
                except RpcError as error:
                    step = slots.failed(error.failure)
            self._serve_waiting()
            if step.has_failed:
                await asyncio.sleep(step.seconds)
            elif step.seconds:
                await wait_for_event(self._work, step.seconds)
            else:
                self._work.clear()

    async def close(self) -> None:
        """Remove every slot. If etcd cannot be reached, they expire."""
        self._closed = True
        if step := self._slots.closed():
            with contextlib.suppress(RpcError, TimeoutError):
                async with asyncio.timeout(self._timing.slot_revoke):
                    await self.login.call(step.method, step.request)

    def _cluster_changed(self) -> None:
        if self._slots.cluster_changed():
            self._work.set()

    def _serve_waiting(self) -> None:
        while self.waiting and self._slots.is_worth_asking:
            tell = next(iter(self.waiting))
            del self.waiting[tell]
            tell()
