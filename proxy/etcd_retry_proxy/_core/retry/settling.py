"""What became of one wrapped copy of a write, and what to do next.

A copy and its fence both require the slot to hold one value, and both replace that value for good. So at most
one of the two ever applies, and the slot says which. The copy's own reply and the reply to its settle feed
one decision, which is taken once: every step but `Settle` and `ReadBack` is the copy's last.
Either of those two replaces any that is still under way.

The write goes out again (`SendAgain`, `SendBare`) only on proof that this copy did not apply and never can.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.records import Resolution
from etcd_retry_proxy._core.retry import outcomes, receipts
from etcd_retry_proxy._core.retry.outcomes import Outcome
from etcd_retry_proxy._core.retry.receipts import Fence, Skip, Slot, Write
from etcd_retry_proxy._core.rpc import Failure, Origin, Reply
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._wire import etcd_pb2 as pb

_MAX_LOST_SLOTS: Final = 3


@dataclass(frozen=True, slots=True)
class Settle:
    """Send this Txn under the proxy's own identity, after a pause. It is safe to repeat."""

    request: bytes
    pause_seconds: float = 0


@dataclass(frozen=True, slots=True)
class ReadBack:
    """Send this Txn, which changes nothing, under the caller's identity, so that its rights apply."""

    request: bytes
    pause_seconds: float = 0


@dataclass(frozen=True, slots=True)
class SendAgain:
    """Wrap the write anew, with another slot."""

    reason: str
    lost_slots: int
    """How many of this write's slots turned out to be changed or deleted by someone else."""


@dataclass(frozen=True, slots=True)
class SendBare:
    """Send the write without a receipt, under the default rules."""

    reason: Skip


class GiveBack:
    def __init__(
        self, slot: Slot, value: bytes | None, was_lost: bool, resolution: Resolution | None
    ) -> None:
        self.slot: Final = slot
        self.value: Final = value
        """The slot's value now, if another write may use it."""
        self.was_lost: Final = was_lost
        """Someone else has changed the slot, and so probably all of them."""
        self.resolution: Final = resolution
        """What to record of the copy, if it was ever in doubt."""


Step = Settle | ReadBack | SendAgain | SendBare | Reply | Failure


class _Inquiry(Enum):
    """How far the settle has come."""

    NONE = auto()
    SETTLING = auto()
    READING_BACK = auto()
    FRUITLESS = auto()


class Copy:
    """Each event returns the next step, or None to wait for another event."""

    def __init__(
        self, write: Write, slot: Slot, attempt_id: bytes, timing: Timing, lost_slots: int = 0
    ) -> None:
        self._timing = timing
        self._write = write
        self._slot = slot
        self._id = attempt_id
        self._lost_slots = lost_slots
        self._resolution = Resolution.UNRESOLVED
        self._slot_was_lost = False
        self._inquiry = _Inquiry.NONE
        self._fence = Fence.PUT
        self._failure: Failure | None = None
        """How the copy itself ended in doubt. None while it may still be answered."""
        self._denial: Failure | None = None
        """etcd denied the copy, and a trial is to show whether the receipt was the reason."""
        self._applied_at: pb.Header | None = None
        self._slot_value: bytes | None = None

    def begin(self) -> bytes:
        """The Txn to send."""
        return self._write.wrap(self._slot, self._id)

    def ended(self) -> GiveBack:
        if self._inquiry is _Inquiry.NONE:
            return GiveBack(self._slot, self._slot_value, self._slot_was_lost, None)
        # A settle could still be on its way to the slot.
        return GiveBack(self._slot, None, self._slot_was_lost, self._resolution)

    # The copy's own news

    def answered(self, raw: bytes) -> Step | None:
        reply = pb.TxnResponse.FromString(raw)
        if reply.succeeded:
            self._slot_value, self._resolution = receipts.DONE + self._id, Resolution.APPLIED
            return Reply(self._write.unwrap(reply))
        value = receipts.slot_value_in(reply)
        if value == self._slot.value:
            # The slot is as it was, so it is the client's own compare that failed.
            self._slot_value, self._resolution = value, Resolution.NOT_APPLIED
            return Reply(self._write.unwrap(reply))
        if value == receipts.DONE + self._id or self._applied_at is not None:
            # Something on the way, such as a load balancer that retries, delivered this copy twice.
            return self.failed(outcomes.OUTCOME_UNKNOWN, in_doubt=True)
        self._resolution = Resolution.NOT_APPLIED
        if self._inquiry is not _Inquiry.NONE:
            return SendAgain("fenced", self._lost_slots)
        self._slot_was_lost = True
        if self._lost_slots + 1 >= _MAX_LOST_SLOTS:
            return SendBare(Skip.NO_SLOT)
        return SendAgain("slot_changed", self._lost_slots + 1)

    def failed(self, failure: Failure, *, in_doubt: bool) -> Step | None:
        """`in_doubt` is the verdict of the copy's ledger."""
        if not in_doubt:
            self._resolution = Resolution.NOT_APPLIED
            # An error from applying the Txn may be one member's alone, and so may the slot's state.
            refused_early = outcomes.verdict_of(failure).outcome is Outcome.NOT_APPLIED
            if refused_early or failure.origin is Origin.PROXY:
                self._slot_value = self._slot.value
            skip = receipts.SKIP_BY_REFUSAL.get(failure.message)
            if skip is Skip.PERMISSION_DENIED and self._write.has_reads:
                # Only the member that answers checks the rights of a Txn's reads. If it denied one of those,
                # the others have applied this copy, and would apply a bare one too.
                self._denial, self._failure = failure, outcomes.OUTCOME_UNKNOWN
                return ReadBack(receipts.rights_trial(self._slot))
            return SendBare(skip) if skip else failure
        self._failure = failure
        if self._inquiry in (_Inquiry.SETTLING, _Inquiry.READING_BACK):
            return None
        return self._settle(Fence.NONE if failure.message == outcomes.NO_SPACE else Fence.PUT)

    def stuck(self) -> Step | None:
        """Its member was left, or a new leader serves."""
        return self._settle(Fence.PUT) if self._inquiry is _Inquiry.NONE else None

    # The settle's news

    def settled(self, raw: bytes) -> Step | None:
        reply = pb.TxnResponse.FromString(raw)
        value = None if reply.succeeded else receipts.slot_value_in(reply)
        if reply.succeeded or value == receipts.FENCED + self._id:
            return self._never_applies()
        if value != receipts.DONE + self._id:
            return self.inquiry_failed()  # The slot expired, or was deleted or restored.
        header = self._applied_at = reply.header
        header.revision = reply.responses[-1].range.kvs[0].mod_revision
        reads = self._write.reads_to_rebuild(self._slot, self._id, header.revision)
        if reads is None:
            return self.read_back(None)
        self._inquiry = _Inquiry.READING_BACK
        return ReadBack(reads)

    def settle_failed(self, failure: Failure) -> Step | None:
        if failure.message == outcomes.NO_SPACE and self._fence is Fence.PUT:
            return self._settle(Fence.DELETE)
        # A full hold queue or an empty budget ends the proxy's own calls too. This one is worth repeating.
        if outcomes.verdict_of(failure).retryable:
            return self._settle(self._fence, self._timing.inquiry_retry)
        return self.inquiry_failed()

    def read_back(self, raw: bytes | None) -> Step | None:
        if self._denial is not None:
            return self._denial
        assert self._applied_at is not None
        reply = self._write.rebuild(self._applied_at, raw)
        if reply is None:
            return self.inquiry_failed()
        self._resolution = Resolution.APPLIED
        return Reply(reply)

    def read_back_failed(self, step: ReadBack, failure: Failure) -> Step | None:
        if self._denial is not None and failure.message == outcomes.PERMISSION_DENIED:
            return SendBare(Skip.PERMISSION_DENIED)
        if outcomes.verdict_of(failure).retryable:
            return ReadBack(step.request, self._timing.inquiry_retry)
        return self.inquiry_failed()

    def inquiry_failed(self) -> Step | None:
        """The settle or the reads proved nothing, or ran out of time. The copy's reply is the last hope."""
        self._inquiry = _Inquiry.FRUITLESS
        return self._failure

    def _settle(self, fence: Fence, pause_seconds: float = 0) -> Settle:
        self._inquiry, self._fence = _Inquiry.SETTLING, fence
        return Settle(receipts.settle_request(self._slot, self._id, fence), pause_seconds)

    def _never_applies(self) -> Step:
        self._resolution, failure = Resolution.NOT_APPLIED, self._failure
        if failure is None or outcomes.verdict_of(failure).retryable:
            return SendAgain("fenced", self._lost_slots)
        # Wrapping it again would meet the same error.
        return SendBare(Skip.NO_SPACE if failure.message == outcomes.NO_SPACE else Skip.NO_SLOT)
