"""In every order of loss, delay and duplication, a write applies at most once and is told the truth."""

import copy

import pytest

from etcd_retry_proxy._core.retry import methods, outcomes, receipts, settling, txn
from etcd_retry_proxy._core.retry.ledger import Ledger
from etcd_retry_proxy._core.retry.methods import Safety
from etcd_retry_proxy._core.rpc import Code, Failure, Reply
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import compare_mod, delete_op, get_op, put_op
from tests.unit.orders.world import KEY, NO_LEADER, OURS, World, explore

pytestmark = pytest.mark.interpreted

# In a world that has the key, it is at revision 2.
WRITES = {
    "put": pb.TxnRequest(success=[put_op(KEY, OURS, prev_kv=True)]),
    "create": pb.TxnRequest(compare=[compare_mod(KEY, 0)], success=[put_op(KEY, OURS)]),
    "update": pb.TxnRequest(
        compare=[compare_mod(KEY, 2)], success=[put_op(KEY, OURS)], failure=[get_op(KEY)]
    ),
    "delete": pb.TxnRequest(compare=[compare_mod(KEY, 2)], success=[delete_op(KEY)], failure=[get_op(KEY)]),
}
DENIED = Failure(Code.PERMISSION_DENIED, "etcdserver: permission denied")
SLOTS = b"/slots/"
TIMING = Timing()


def report(ledger, result):
    if isinstance(result, Reply):
        ledger.answered(result)
    else:
        ledger.failed(result, outcomes.verdict_of(result))


class DefaultMode(World):
    """It may send at any moment that the ledger allows, and may give up at any moment."""

    def __init__(self, name, attempts=3):
        super().__init__(WRITES[name], key_exists=name != "create", meddles=2)
        self.ledger = Ledger(Safety.TXN, self.txn.SerializeToString())
        self.attempts = attempts

    def clone(self):
        twin = super().clone()
        twin.ledger = copy.copy(self.ledger)
        return twin

    def state(self):
        return super().state(), self.answer is None and repr(
            (self.attempts, sorted(vars(self.ledger).items()))
        )

    def events(self):
        yield from super().events()
        if self.answer is None:
            yield ("give_up",)
            if self.attempts and self.ledger.may_send:
                yield ("attempt",)

    def attempt(self):
        self.attempts -= 1
        self.ledger.sent()
        self.send("write", self.txn.SerializeToString())

    def give_up(self):
        self.tell(self.ledger.give_up(NO_LEADER))

    def on_result(self, packet, result):
        report(self.ledger, result)
        if self.ledger.answer is not None:
            self.tell(self.ledger.answer)


class WithReceipts(World):
    """It does what each `Copy` says, until it has sent so many messages. Then it runs out of time."""

    refusals = (NO_LEADER, DENIED)

    def __init__(self, name):
        # A fourth message takes the search ten times as long, so only the most delicate write gets one.
        messages = 4 if name == "create" else 3
        super().__init__(WRITES[name], key_exists=name != "create", meddles=1)
        self.messages, self.copies, self.duplicates = messages, 0, 1
        self.write = receipts.as_write(methods.TRANSACTION, self.txn.SerializeToString(), SLOTS)
        self.copy = self.asked = None
        for number in range(messages):
            self.change(put_op(SLOTS + b"%d" % number, receipts.FREE))
        self.take(settling.SendAgain("first", 0))

    def clone(self):
        twin = super().clone()
        twin.copy = copy.copy(self.copy)
        return twin

    def state(self):
        machine = sorted(pair for pair in vars(self.copy).items() if pair[0] not in ("_write", "_timing"))
        return super().state(), self.duplicates, self.answer is None and repr((self.messages, machine))

    def events(self):
        yield from super().events()
        for at, packet in enumerate(self.packets):
            # A copy that changed nothing is as the caller's own request: repeated later, it may apply.
            if self.duplicates and packet.replies and (packet.kind == "inquiry" or self.applied):
                yield "duplicate", at
        if self.answer is None and self.is_awaiting("write"):
            yield ("stuck",)
        if self.answer is None and self.is_awaiting("inquiry"):
            yield ("time_out",)

    def is_awaiting(self, kind):
        return any(packet.awaited and packet.kind == kind for packet in self.packets)

    def meddlings(self):
        # A copy that finds no slot has not applied, unless something on the way has delivered it before.
        # No receipt can tell those two apart, so the slots never expire in a story with a duplicate.
        return *super().meddlings(), "compact", *(["expire_slots"] if self.duplicates else [])

    def expire_slots(self):
        self.proof_may_be_gone, self.duplicates = True, 0
        self.change(delete_op(SLOTS, prefix=True))

    def compact(self):
        self.proof_may_be_gone = True
        self.store.compacted = self.store.revision

    def duplicate(self, at):
        self.duplicates -= 1
        self.update(at, may_arrive=True)

    def stuck(self):
        self.take(self.copy.stuck())

    def time_out(self):
        self.proof_may_be_gone = True
        self.stop_waiting("inquiry")
        self.take(self.copy.inquiry_failed())

    def on_result(self, packet, result):
        machine, answered = self.copy, isinstance(result, Reply)
        if packet.kind == "write" and answered:
            self.take(machine.answered(result.body))
        elif packet.kind == "write":
            ledger = Ledger(Safety.WRITE, packet.request)
            ledger.sent()
            report(ledger, result)
            self.take(machine.failed(ledger.answer or ledger.give_up(result), in_doubt=ledger.in_doubt))
        else:
            self.proof_may_be_gone |= result is DENIED
            if isinstance(self.asked, settling.Settle):
                self.take(machine.settled(result.body) if answered else machine.settle_failed(result))
            else:
                self.take(
                    machine.read_back(result.body)
                    if answered
                    else machine.read_back_failed(self.asked, result)
                )

    def take(self, step):
        if isinstance(step, (Reply, Failure)):
            self.tell(step)
        elif isinstance(step, (settling.Settle, settling.ReadBack)):
            self.inquire(step)
        elif isinstance(step, settling.SendAgain) and self.messages:
            self.stop_waiting()
            self.messages, self.copies = self.messages - 1, self.copies + 1
            slot = receipts.Slot(SLOTS + b"%d" % (self.copies - 1), receipts.FREE, 0)
            self.copy = settling.Copy(self.write, slot, b"%016x" % self.copies, TIMING, step.lost_slots)
            self.send("write", self.copy.begin())
        elif step is not None:
            # Sending it bare, or again, claims that no copy so far has applied or ever will. So does this.
            self.tell(NO_LEADER)

    def inquire(self, step):
        self.stop_waiting("inquiry")
        if not self.messages:
            self.time_out()
            return
        self.messages -= 1
        self.asked = step
        self.send("inquiry", step.request)

    def ending(self):
        ending = super().ending()
        assert ending != "unknown" or self.proof_may_be_gone, "it is unknown, though its receipt could tell"
        return ending


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mode", [DefaultMode, WithReceipts])
def test_it_applies_at_most_once_and_every_answer_is_true(mode, name):
    endings = explore(mode(name))
    assert set(endings) >= {"applied", "refused", "unknown"}
    assert ("declined" in endings) is (name != "put")


def test_search_finds_a_create_that_is_sent_again(monkeypatch):
    monkeypatch.setattr(txn, "is_guarded", lambda _: True)
    with pytest.raises(AssertionError, match="applied twice"):
        explore(DefaultMode("create"))


def test_search_finds_an_unknown_outcome_that_is_not_sticky(monkeypatch):
    monkeypatch.setattr(Ledger, "_conclude", lambda ledger: setattr(ledger, "answer", ledger._refusal))
    with pytest.raises(AssertionError, match="the caller was told"):
        explore(DefaultMode("update"))


def test_search_finds_a_settle_that_does_not_fence(monkeypatch):
    real = receipts.settle_request
    monkeypatch.setattr(receipts, "settle_request", lambda slot, id, _: real(slot, id, receipts.Fence.NONE))
    with pytest.raises(AssertionError, match=r"applied twice|did not apply|not the one"):
        explore(WithReceipts("put"))


def test_search_finds_a_missing_slot_that_is_taken_for_a_fence(monkeypatch):
    real = settling.Copy.settled
    monkeypatch.setattr(settling.Copy, "settled", lambda it, raw: real(it, raw) or it._never_applies())
    with pytest.raises(AssertionError, match=r"applied twice|did not apply"):
        explore(WithReceipts("put"))
