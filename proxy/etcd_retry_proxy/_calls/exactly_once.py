"""Sends a write with a receipt, and settles it if its reply goes missing."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import Final

from etcd_retry_proxy._calls.attempts import Attempts, forward
from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._calls.slots import Slots
from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.metadata import has_token
from etcd_retry_proxy._core.records import ReceiptSkipped, Resolution, Retried, WriteDoubted
from etcd_retry_proxy._core.retry import methods, outcomes, receipts
from etcd_retry_proxy._core.retry.methods import Plan
from etcd_retry_proxy._core.retry.receipts import Fate, Fence, Skip, Slot, Write
from etcd_retry_proxy._core.rpc import Metadata, RpcError
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._waiting import discard_task

COVERED: Final = (methods.PUT, methods.DELETE_RANGE, methods.TRANSACTION)
_MAX_CHANGED_SLOTS: Final = 3
_SETTLE_AGAIN_SECONDS: Final = 0.1


async def write_once(flight: Flight, plan: Plan, request: bytes, slots: Slots) -> bytes:
    context = flight.context
    write = receipts.as_write(flight.method, request, context.settings.receipt_prefix.encode())
    result = write if isinstance(write, Skip) else await _with_receipts(flight, write, slots)
    if isinstance(result, bytes):
        return result
    context.emit(ReceiptSkipped(result))
    return await forward(flight, plan, request)


async def _with_receipts(flight: Flight, write: Write, slots: Slots) -> bytes | Skip:
    """The reply, or why to go on without receipts.

    Each new round follows proof that the last did not apply.
    """
    context, changed_slots = flight.context, 0
    while changed_slots < _MAX_CHANGED_SLOTS:
        slot = _obstacle(flight, write) or await slots.borrow(flight)
        if isinstance(slot, Skip):
            return slot
        copy = _Copy(flight, write, slot, slots)
        result = await copy.run()
        if not isinstance(result, Fate):
            return result
        now = context.loop.time()
        reason = "fenced" if copy.settling else "slot_changed"
        changed_slots += not copy.settling
        flight.troubled(reason, now)
        limit, failure = flight.limit()
        if now >= limit:
            raise RpcError(failure)
        context.emit(Retried(flight.method.name, reason, ""))
    return Skip.NO_SLOT


def _obstacle(flight: Flight, write: Write) -> Skip | None:
    members = flight.context.members.cluster.members
    for member in members:
        if member.report.no_space:
            return Skip.NO_SPACE
    if write.needs_rights_check and (flight.context.settings.cert or has_token(flight.caller.metadata)):
        checked = members and all(
            versions.has(member.report.version, versions.CHECKS_PUT_IN_TXN) for member in members
        )
        return None if checked else Skip.RIGHTS_CHECK
    return None


def _send_as_txn(
    connection: MemberLinks, _path: str, request: bytes, metadata: Metadata, timeout: float | None
) -> Awaitable[bytes]:
    return connection.calls.unary(methods.TRANSACTION.path, request, metadata, timeout)


class _Copy:
    """One wrapped copy of a write. Its own reply and its settle feed one decision."""

    def __init__(self, flight: Flight, write: Write, slot: Slot, slots: Slots) -> None:
        self._flight = flight
        self._write = write
        self._slot = slot
        self._slots = slots
        self._id = b"%016x" % flight.context.random.getrandbits(64)
        self._attempts = Attempts(flight, methods.WRITE, write.wrap(slot, self._id), _send_as_txn)
        self._slot_revision: int | None = None
        self._resolution = Resolution.UNRESOLVED
        self.settling: asyncio.Task[bytes | Fate] | None = None

    async def run(self) -> bytes | Skip | Fate:
        """The reply; or, if the copy provably did not apply, `FENCED` to wrap it again or why not to."""
        self._attempts.on_stuck = self._start_settling
        try:
            try:
                raw = await self._attempts.run()
            except RpcError as error:
                return await self._failed(error)
            return await self._answered(raw)
        finally:
            self._attempts.on_stuck = None
            if self.settling is not None:
                discard_task(self.settling)
                self._flight.context.emit(WriteDoubted(self._flight.method.name, self._resolution))
            self._slots.give_back(self._slot, None if self.settling else self._slot_revision)

    async def _answered(self, raw: bytes) -> bytes | Skip | Fate:
        unwrapped = self._write.unwrap(raw, self._slot)
        if unwrapped is None:
            if receipts.fate_of(raw, self._id)[0] is Fate.APPLIED:
                # Something on the way, such as a load balancer that retries, delivered this copy twice.
                return await self._decide(RpcError(outcomes.OUTCOME_UNKNOWN))
            if self.settling is None:
                self._slots.distrust(self._slot)
            self._resolution = Resolution.NOT_APPLIED
            return Fate.FENCED
        reply, self._slot_revision = unwrapped
        applied = self._slot_revision != self._slot.revision
        self._resolution = Resolution.APPLIED if applied else Resolution.NOT_APPLIED
        return reply

    async def _failed(self, error: RpcError) -> bytes | Skip | Fate:
        if not self._attempts.ledger.in_doubt and not self._settled:
            self._slot_revision, self._resolution = self._slot.revision, Resolution.NOT_APPLIED
            if skip := receipts.SKIP_BY_REFUSAL.get(error.failure.message):
                return skip
            raise error
        return await self._decide(error)

    async def _decide(self, error: RpcError) -> bytes | Skip | Fate:
        """Go by the slot, since the copy has no reply to give. Raises `error` if that proves nothing."""
        message = error.failure.message
        verdict = outcomes.verdict_of(error.failure, methods.Safety.WRITE)
        self._flight.troubled(verdict.reason, self._flight.context.loop.time())
        if self.settling is None or (self.settling.done() and not self._settled):
            fence = Fence.NONE if message == outcomes.NO_SPACE else Fence.PUT
            self.settling = asyncio.create_task(self._settle(fence))
        result = await self.settling
        if result is Fate.UNPROVEN:
            raise error
        self._resolution = Resolution.APPLIED if isinstance(result, bytes) else Resolution.NOT_APPLIED
        if result is Fate.FENCED and not verdict.passes:
            # Wrapping it again would meet the same error.
            return Skip.NO_SPACE if message == outcomes.NO_SPACE else Skip.NO_SLOT
        return result

    @property
    def _settled(self) -> bool:
        task = self.settling
        return (
            task is not None and task.done() and not task.cancelled() and task.result() is not Fate.UNPROVEN
        )

    def _start_settling(self) -> None:
        if self.settling is None:
            self._flight.troubled("stuck", self._flight.context.loop.time())
            self.settling = asyncio.create_task(self._settle(Fence.PUT))
            self.settling.add_done_callback(self._settle_ended)

    def _settle_ended(self, _: object) -> None:
        # A settle that proves nothing leaves the copy's own reply as the last hope.
        if self._settled:
            self._attempts.interrupt()

    async def _settle(self, fence: Fence) -> bytes | Fate:
        flight, login = self._flight, self._slots.login
        while True:
            try:
                settled = await login.call(
                    methods.TRANSACTION, receipts.settle_request(self._slot, self._id, fence)
                )
                break
            except RpcError as error:
                if error.failure.message == outcomes.NO_SPACE and fence is Fence.PUT:
                    fence = Fence.DELETE
                    continue
                # The proxy's own calls end with the retry window, a full hold queue or an empty budget.
                # A write in doubt is worth waiting for as long as its caller does.
                passes = outcomes.verdict_of(error.failure, methods.Safety.REPEATABLE).passes
                if not passes or flight.context.loop.time() >= flight.limit()[0]:
                    return Fate.UNPROVEN
                await asyncio.sleep(_SETTLE_AGAIN_SECONDS)
        fate, header = receipts.fate_of(settled, self._id)
        if fate is not Fate.APPLIED:
            return fate
        reads = self._write.reads_to_rebuild(self._slot, header.revision)
        if reads is not None:
            # Under the caller's own rights, so that it sees nothing that etcd would not have shown it.
            reader = Flight(flight.context, replace(methods.TRANSACTION, name="receipts"), flight.caller)
            try:
                reads = await forward(reader, methods.READ, reads)
            except RpcError:
                return Fate.UNPROVEN
        return self._write.rebuild(header, reads) or Fate.UNPROVEN
