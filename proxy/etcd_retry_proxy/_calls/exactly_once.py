"""Sends a write with a receipt. `_core/retry/settling.py` decides what becomes of each copy."""

import asyncio
import math
from dataclasses import replace
from functools import partial
from typing import Final

from etcd_retry_proxy._calls.awaiting import ask
from etcd_retry_proxy._calls.call import Asker, Call
from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.metadata import has_token
from etcd_retry_proxy._core.records import CallEnded, Emit, ReceiptSkipped, Record, Retried, WriteDoubted
from etcd_retry_proxy._core.retry import methods, outcomes, receipts
from etcd_retry_proxy._core.retry.delivery import Hold
from etcd_retry_proxy._core.retry.receipts import Skip, Slot, Write
from etcd_retry_proxy._core.retry.settling import Copy, ReadBack, SendAgain, SendBare, Settle, Step
from etcd_retry_proxy._core.retry.slots import OWN_TXN, without_a_slot
from etcd_retry_proxy._core.retry.steps import Fail, Request
from etcd_retry_proxy._core.rpc import Failure, Reply, RpcError
from etcd_retry_proxy._members.slots import SlotKeeper

_AS_TXN: Final = {method: replace(method, path=methods.TRANSACTION.path) for method in receipts.COVERED}
_READ_BACK: Final = replace(OWN_TXN, plan=methods.LIST)


def write_once(keeper: SlotKeeper, client: ClientCall, now: float) -> None:
    request = client.take_request()
    write = receipts.as_write(client.method, request, keeper.prefix)
    if isinstance(write, Write):
        work = client.work = _ReceiptedWrite(client, keeper, write)
        work.send(now)
        return
    if write is not None:
        client.context.emit(ReceiptSkipped(write))
    client.forward(request, now)


def _bare_write_ended(context: Context, reason: Skip, emit: Emit, record: Record) -> None:
    if isinstance(record, CallEnded) and record.failure is None:
        context.fallbacks.applied_without_receipt(reason, context.now())
    emit(record)


class _ReceiptedWrite(Asker):
    """It waits for a slot, or has one copy out. Beside that copy, an inquiry may ask what became of it."""

    def __init__(self, client: ClientCall, keeper: SlotKeeper, write: Write) -> None:
        self._client = client
        self._context = client.context
        self._keeper = keeper
        self._write = write
        self._copy: Copy | None = None
        self._call: Call | None = None
        self._inquiry: asyncio.Task[None] | None = None
        self._waiting: tuple[Hold, asyncio.TimerHandle | None] | None = None
        self._lost_slots = 0

    def send(self, now: float) -> None:
        context, write = self._context, self._write
        has_identity = write.needs_rights_check and bool(
            context.settings.cert or has_token(self._client.caller.metadata)
        )
        obstacle = receipts.obstacle_in(context.world.cluster.view.members, write, has_identity=has_identity)
        slot = obstacle or self._keeper.borrow()
        if isinstance(slot, Slot):
            self._send_copy(slot, now)
        elif slot is None:
            self._wait_for_slot(now)
        else:
            self._send_bare(slot)

    def cancel(self) -> None:
        self._stop_waiting()
        self._close_copy()

    # Waiting for a slot

    def _wait_for_slot(self, now: float) -> None:
        context, client = self._context, self._client
        step = without_a_slot(
            context.world, client.caller, client.arrived_at, self._write.size, client.stats, now
        )
        if isinstance(step, Skip):
            self._send_bare(step)
        elif isinstance(step, Failure):
            client.answer(step)
        else:
            hold, until = step
            self._waiting = hold, context.loop.call_at(until, self._look_again) if until < math.inf else None
            self._keeper.waiting[self._look_again] = None

    def _look_again(self) -> None:
        self._stop_waiting()
        self.send(self._context.now())

    def _stop_waiting(self) -> None:
        if self._waiting is not None:
            (hold, timer), self._waiting = self._waiting, None
            if timer is not None:
                timer.cancel()
            self._keeper.waiting.pop(self._look_again, None)
            hold.release(self._context.now())

    # One copy

    def _send_copy(self, slot: Slot, now: float) -> None:
        context, client = self._context, self._client
        attempt_id = b"%016x" % context.random.getrandbits(64)
        copy = self._copy = Copy(self._write, slot, attempt_id, context.settings.timing, self._lost_slots)
        method, plan = _AS_TXN[client.method], methods.WRAPPED_WRITE
        request = Request(method, plan, copy.begin(), client.caller, client.arrived_at, client.stats)
        call = self._call = Call(context, request, self)
        call.start(now)

    def answer(self, result: Reply | Failure) -> None:
        """Only a bug's failure comes here, and not to `fail`."""
        copy = self._copy
        self._take(copy.answered(result.body) if copy and isinstance(result, Reply) else outcomes.BUG)

    def fail(self, step: Fail) -> None:
        assert self._copy is not None
        self._take(self._copy.failed(step.failure, in_doubt=step.in_doubt))

    def stuck(self) -> None:
        assert self._copy is not None
        self._take(self._copy.stuck())

    def _take(self, step: Step | None) -> None:
        client = self._client
        if isinstance(step, (Reply, Failure)):
            self._close_copy()
            client.answer(step)
        elif isinstance(step, (Settle, ReadBack)):
            assert self._copy is not None
            client.stats.trouble = client.stats.trouble or "stuck"
            if self._inquiry is not None:
                self._inquiry.cancel()
            self._inquiry = self._context.loop.create_task(self._inquire(self._copy, step))
        elif isinstance(step, SendAgain):
            self._close_copy()
            self._send_again(step)
        elif isinstance(step, SendBare):
            self._close_copy()
            self._send_bare(step.reason)

    def _close_copy(self) -> None:
        copy, call, inquiry = self._copy, self._call, self._inquiry
        if copy is None or call is None:
            return
        self._copy = self._call = None
        call.cancel()
        if inquiry is not None:
            self._inquiry = None
            inquiry.cancel()
        step = copy.ended()
        if step.resolution is not None:
            self._context.emit(WriteDoubted(self._client.method.name, step.resolution))
        self._keeper.give_back(step)

    def _send_again(self, step: SendAgain) -> None:
        context, client, now = self._context, self._client, self._context.now()
        self._lost_slots = step.lost_slots
        client.stats.trouble = client.stats.trouble or step.reason
        limit, failure = context.patience.limit_of(client.caller, client.arrived_at)
        if now >= limit:
            client.answer(failure)
            return
        context.emit(Retried(client.method.name, step.reason, ""))
        self.send(now)

    def _send_bare(self, reason: Skip) -> None:
        self._context.emit(ReceiptSkipped(reason))
        if self._keeper.obstacle is None:
            self._client.emit = partial(_bare_write_ended, self._context, reason, self._client.emit)
        self._client.forward(self._write.request, self._context.now())

    # Asking what became of it

    async def _inquire(self, copy: Copy, step: Step | None) -> None:
        context, client = self._context, self._client
        limit = context.patience.inquiry_limit(client.caller, client.arrived_at, context.now())
        try:
            async with asyncio.timeout_at(limit if limit < math.inf else None):
                while isinstance(step, (Settle, ReadBack)):
                    if step.pause_seconds:
                        await asyncio.sleep(step.pause_seconds)
                    step = await self._ask(copy, step)
        except TimeoutError:
            step = copy.inquiry_failed()
        except Exception as error:
            step = context.report_bug(error, client.method.name)
        if copy is self._copy:
            self._inquiry = None
            self._take(step)

    async def _ask(self, copy: Copy, step: Settle | ReadBack) -> Step | None:
        if isinstance(step, Settle):
            try:
                return copy.settled(await self._keeper.login.call(OWN_TXN, step.request))
            except RpcError as error:
                return copy.settle_failed(error.failure)
        try:
            return copy.read_back(await ask(self._context, _READ_BACK, step.request, self._client.caller))
        except RpcError as error:
            return copy.read_back_failed(step, error.failure)
