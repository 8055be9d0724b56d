"""Keeps the receipt slots of this process in etcd: creates them on one lease, renews it, and deletes them."""

import asyncio
import contextlib
from collections.abc import Callable
from random import Random
from typing import Final

from etcd_retry_proxy._core.records import Problem
from etcd_retry_proxy._core.retry import methods, outcomes, receipts
from etcd_retry_proxy._core.retry.outcomes import Outcome
from etcd_retry_proxy._core.retry.receipts import Skip, Slot
from etcd_retry_proxy._core.retry.slots import CREATE, OWN_TXN, Slots, own_call
from etcd_retry_proxy._core.rpc import Failure, RpcError
from etcd_retry_proxy._members.login import Login, Send
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._waiting import wait_for_event
from etcd_retry_proxy._wire import etcd_pb2 as pb

_BATCH: Final = 32
_SPARE: Final = 4


class SlotKeeper:
    def __init__(self, members: Members, send: Send, random: Random) -> None:
        self._members = members
        self._now = members.loop.time
        self._timing, self._max_slots = members.settings.timing, members.settings.max_slots
        self.login = Login(members, send)
        self.prefix = members.settings.receipt_prefix.encode()
        self.waiting: dict[Callable[[], None], None] = {}
        """Whom to tell, once and in this order, that `borrow` has an answer."""
        self._slots = Slots(
            f"{members.settings.receipt_prefix}{random.getrandbits(64):016x}/", members.cluster
        )
        self._renewed_at = self._shrunk_at = self._now()
        self._batch = _BATCH
        self._work = asyncio.Event()
        self._closed = False
        members.listeners.add(self._cluster_changed)

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def obstacle(self) -> Skip | None:
        """Why no slot can be created."""
        return self._slots.obstacle

    def borrow(self) -> Slot | Skip | None:
        """A slot, or why there will be none. None means that one is worth waiting for."""
        slots = self._slots
        slot = slots.borrow()
        if len(slots.free) <= _SPARE and slots.obstacle is None:
            self._work.set()
        return slot or slots.obstacle

    def give_back(self, slot: Slot, value: bytes | None, *, was_lost: bool) -> None:
        slots = self._slots
        if was_lost and slot.generation == slots.generation:
            slots.retire_all()
        slots.give_back(slot, value)
        if slots.retired:
            self._work.set()
        if self.waiting:
            self._members.loop.call_soon(self._serve_waiting)

    async def run(self) -> None:
        while not self._closed:
            try:
                await self._upkeep()
            except RpcError as error:
                await asyncio.sleep(self._adapt_to(error.failure))
            else:
                self._slots.obstacle = None
                await wait_for_event(self._work, self._timing.slot_renewal)

    async def close(self) -> None:
        """Remove every slot. If etcd cannot be reached, they expire."""
        self._closed = True
        if self._slots.lease_id:
            with contextlib.suppress(RpcError, TimeoutError):
                async with asyncio.timeout(self._timing.slot_revoke):
                    await self.login.call(own_call(methods.LEASE_REVOKE), self._lease_request())

    def _cluster_changed(self) -> None:
        generation = self._slots.generation
        self._slots.cluster_changed()
        if generation != self._slots.generation:
            self._work.set()

    def _serve_waiting(self) -> None:
        while self.waiting and (self._slots.free or self._slots.obstacle):
            tell = next(iter(self.waiting))
            del self.waiting[tell]
            tell()

    async def _upkeep(self) -> None:
        slots = self._slots
        if slots.lease_id and self._now() - self._renewed_at >= self._timing.slot_renewal:
            # One request and a half-close make a unary call of it.
            renewed = await self.login.call(own_call(methods.KEEP_ALIVE), self._lease_request())
            if pb.LeaseResponse.FromString(renewed).ttl <= 0:
                slots.lose_lease()
            self._renewed_at = self._now()
        if self._now() - self._shrunk_at >= self._timing.slot_shrink:
            slots.shrink(keep=_BATCH)
            self._shrunk_at = self._now()
        # One batch a round, so that a long queue of either kind cannot starve the other, or the lease.
        # Deletes come first because a full database still takes them.
        if keys := slots.retired[: self._batch]:
            deletes = [pb.Op(delete=pb.DeleteRangeRequest(key=key)) for key in keys]
            await self.login.call(OWN_TXN, pb.TxnRequest(success=deletes).SerializeToString())
            del slots.retired[: len(keys)]
            self._work.set()
        if not slots.lease_id:
            grant = pb.LeaseGrantRequest(ttl=self._timing.slot_lease).SerializeToString()
            slots.lease_id = pb.LeaseResponse.FromString(
                await self.login.call(own_call(methods.LEASE_GRANT), grant)
            ).id
            self._renewed_at = self._now()
        if len(slots.free) <= _SPARE and len(slots) < self._max_slots and not self._closed:
            await self._create(min(self._batch, self._max_slots - len(slots)))
            self._work.set()

    async def _create(self, count: int) -> None:
        slots = self._slots
        keys, generation = slots.new_names(count), slots.generation
        try:
            reply = await self.login.call(CREATE, receipts.create_slots(keys, slots.lease_id))
        except RpcError as error:
            if outcomes.verdict_of(error.failure).outcome is Outcome.UNKNOWN:
                slots.retired += keys
            raise
        if pb.TxnResponse.FromString(reply).succeeded:
            slots.created(keys, generation)
            self._serve_waiting()
        else:
            slots.retired += keys

    def _adapt_to(self, failure: Failure) -> float:
        """Returns how long to pause. Writes may be waiting, so there is no pause when we have a remedy."""
        if failure.message == outcomes.LEASE_NOT_FOUND:
            self._slots.lose_lease()
            return 0
        if failure.message in (outcomes.TOO_MANY_OPS, outcomes.TOO_LARGE) and self._batch > 1:
            self._batch //= 2
            return 0
        if outcomes.verdict_of(failure).retryable:
            return 0 if failure is outcomes.OUTCOME_UNKNOWN else self._timing.slot_retry
        denied = failure.message in outcomes.RIGHTS_ERRORS
        full = failure.message == outcomes.NO_SPACE
        self._slots.obstacle = Skip.PERMISSION_DENIED if denied else Skip.NO_SPACE if full else Skip.NO_SLOT
        self._members.emit(
            Problem("cannot create receipt slots; writes follow the default rules", failure.message)
        )
        self._serve_waiting()
        return self._timing.slot_renewal

    def _lease_request(self) -> bytes:
        return pb.LeaseRequest(id=self._slots.lease_id).SerializeToString()
