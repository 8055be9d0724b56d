"""The receipt slots of this process: keys on one lease, each lent to one write at a time."""

import asyncio
import contextlib
import itertools
from typing import Final

from etcd_retry_proxy._calls.attempts import forward
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._core.records import Problem
from etcd_retry_proxy._core.retry import methods, outcomes, receipts
from etcd_retry_proxy._core.retry.methods import Method, Route, Safety
from etcd_retry_proxy._core.retry.outcomes import Outcome
from etcd_retry_proxy._core.retry.receipts import Skip, Slot
from etcd_retry_proxy._core.rpc import Caller, Failure, Metadata, RpcError
from etcd_retry_proxy._members.login import Login
from etcd_retry_proxy._waiting import wait_for_event
from etcd_retry_proxy._wire import etcd_pb2 as pb

MAX_SLOTS: Final = 1024
_BATCH: Final = 32
_SPARE: Final = 4
_LEASE_SECONDS: Final = 60
_RENEW_SECONDS: Final = 5.0
_AFTER_ERROR_SECONDS: Final = 0.2
_REVOKE_SECONDS: Final = 2.0


class Slots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.login = Login(context.members, self._send)
        """Every call made through it is sent again until it is answered, so it must be safe to repeat."""
        process = f"{context.random.getrandbits(64):016x}"
        self._names = (f"{context.settings.receipt_prefix}{process}/{n}".encode() for n in itertools.count())
        self._free: list[Slot] = []
        self._lent = 0
        self._retired: list[bytes] = []
        self._generation = 0
        self._epoch = context.members.cluster.epoch
        self._lease_id = 0
        self._renewed_at = 0.0
        self._batch = _BATCH
        self._obstacle: Skip | None = None
        """Why etcd will not let us create slots."""
        self._waiting: dict[Flight, None] = {}
        self._work = asyncio.Event()
        self._closed = False

    def __len__(self) -> int:
        return len(self._free) + self._lent + len(self._retired)

    async def borrow(self, flight: Flight) -> Slot | Skip:
        self._notice_restore()
        try:
            while not self._free:
                if self._obstacle is not None:
                    return self._obstacle
                self._waiting[flight] = None
                self._work.set()
                await flight.hold_within_limit("no_slot")
        except RpcError:
            # On a healthy cluster, the want of a slot must not fail a write.
            if self._context.members.route(Route.LEADER) is None:
                raise
            return Skip.NO_SLOT
        else:
            self._lent += 1
            if len(self._free) <= _SPARE:
                self._work.set()
            return self._free.pop()
        finally:
            self._waiting.pop(flight, None)
            if self._free:
                self._wake(1)

    def give_back(self, slot: Slot, revision: int | None) -> None:
        """`revision` is the slot's own now. It is None unless its write and all its settles have ended."""
        self._lent -= 1
        if revision is not None and slot.generation == self._generation:
            self._free.append(Slot(slot.key, revision, slot.generation))
            self._wake(1)
        else:
            self._retired.append(slot.key)
            self._work.set()

    def distrust(self, slot: Slot) -> None:
        """Someone else has changed this slot, and so probably all of them."""
        if slot.generation == self._generation:
            self._retire_all()

    async def run(self) -> None:
        while not self._closed:
            try:
                await self._upkeep()
            except RpcError as error:
                await asyncio.sleep(self._adapt_to(error.failure))
            else:
                self._obstacle = None
                await wait_for_event(self._work, _RENEW_SECONDS)

    async def close(self) -> None:
        """Remove every slot. If etcd cannot be reached, they expire."""
        self._closed = True
        if self._lease_id:
            with contextlib.suppress(RpcError, TimeoutError):
                async with asyncio.timeout(_REVOKE_SECONDS):
                    await self.login.call(methods.LEASE_REVOKE, self._lease_request())

    async def _upkeep(self) -> None:
        now = self._context.loop.time
        self._notice_restore()
        if self._lease_id and now() - self._renewed_at >= _RENEW_SECONDS:
            # One request and a half-close make a unary call of it.
            renewed = await self.login.call(methods.KEEP_ALIVE, self._lease_request())
            if pb.LeaseResponse.FromString(renewed).ttl <= 0:
                self._lose_lease()
            self._renewed_at = now()
        # One batch a round, so that a long queue of either kind cannot starve the other, or the lease.
        # Deletes come first because a full database still takes them.
        if keys := self._retired[: self._batch]:
            deletes = [pb.Op(delete=pb.DeleteRangeRequest(key=key)) for key in keys]
            await self.login.call(methods.TRANSACTION, pb.TxnRequest(success=deletes).SerializeToString())
            del self._retired[: len(keys)]
            self._work.set()
        if not self._lease_id:
            grant = pb.LeaseGrantRequest(ttl=_LEASE_SECONDS).SerializeToString()
            self._lease_id = pb.LeaseResponse.FromString(await self.login.call(methods.LEASE_GRANT, grant)).id
            self._renewed_at = now()
        if len(self._free) <= _SPARE and len(self) < MAX_SLOTS and not self._closed:
            await self._create(min(self._batch, MAX_SLOTS - len(self)))
            self._work.set()

    async def _create(self, count: int) -> None:
        keys, generation = list(itertools.islice(self._names, count)), self._generation
        try:
            raw = await self.login.call(methods.TRANSACTION, receipts.create_slots(keys, self._lease_id))
        except RpcError as error:
            if outcomes.verdict_of(error.failure, Safety.WRITE).outcome is not Outcome.FINAL:
                self._retired += keys
            raise
        reply = pb.TxnResponse.FromString(raw)
        if reply.succeeded and generation == self._generation:
            self._free += (Slot(key, reply.header.revision, generation) for key in keys)
            self._wake(count)
        else:
            self._retired += keys  # An earlier copy made them, at a revision that we were not told.

    def _adapt_to(self, failure: Failure) -> float:
        """Returns how long to pause. Writes may be waiting, so there is no pause when we have a remedy."""
        if failure.message == outcomes.LEASE_NOT_FOUND:
            self._lose_lease()
            return 0
        if failure.message in (outcomes.TOO_MANY_OPS, outcomes.TOO_LARGE) and self._batch > 1:
            self._batch //= 2
            return 0
        if outcomes.verdict_of(failure, Safety.REPEATABLE).passes:
            return _AFTER_ERROR_SECONDS
        denied = failure.message == outcomes.PERMISSION_DENIED or failure.message in outcomes.TOKEN_ERRORS
        full = failure.message == outcomes.NO_SPACE
        self._obstacle = Skip.PERMISSION_DENIED if denied else Skip.NO_SPACE if full else Skip.NO_SLOT
        self._context.emit(
            Problem("cannot create receipt slots; writes follow the default rules", failure.message)
        )
        self._wake(len(self._waiting))
        return _RENEW_SECONDS

    def _notice_restore(self) -> None:
        if self._epoch is not self._context.members.cluster.epoch:
            self._epoch = self._context.members.cluster.epoch
            self._lose_lease()

    def _lose_lease(self) -> None:
        self._lease_id = 0
        self._retire_all()

    def _retire_all(self) -> None:
        self._generation += 1
        self._retired += (slot.key for slot in self._free)
        self._free.clear()
        self._work.set()

    def _wake(self, count: int) -> None:
        if not self._waiting:
            return  # Every write comes here twice, and nearly always for nothing.
        for flight in list(itertools.islice(self._waiting, count)):
            del self._waiting[flight]
            flight.wake()

    def _lease_request(self) -> bytes:
        return pb.LeaseRequest(id=self._lease_id).SerializeToString()

    async def _send(self, method: Method, request: bytes, metadata: Metadata) -> bytes:
        own = Method(method.path, "receipts", methods.REPEATABLE)
        return await forward(Flight(self._context, own, Caller(metadata)), own.plan, request)
