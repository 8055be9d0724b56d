"""When a call may be sent again, and what its client is told."""

import itertools

import pytest

from etcd_retry_proxy._core.retry import methods, outcomes, txn
from etcd_retry_proxy._core.retry.ledger import Ledger
from etcd_retry_proxy._core.retry.methods import Safety
from etcd_retry_proxy._core.rpc import Code, Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import compare_mod, delete_op, get_op, put_op
from tests.unit.clients import REFUSALS, taken_for_not_applied

UPDATE = pb.TxnRequest(compare=[compare_mod("k", 7)], success=[put_op("k")], failure=[get_op("k")])
CREATE = pb.TxnRequest(compare=[compare_mod("k", 0)], success=[put_op("k")])
TRUE, FALSE = (Reply(pb.TxnResponse(succeeded=value).SerializeToString()) for value in (True, False))
NO_LEADER = Failure(Code.UNAVAILABLE, outcomes.NO_LEADER)
BAD_TOKEN = Failure(Code.UNAUTHENTICATED, "etcdserver: invalid auth token")
LOST = Failure(Code.UNAVAILABLE, "Socket closed")
EXPIRED = Failure(Code.DEADLINE_EXCEEDED, "context deadline exceeded")
NO_SPACE = Failure(Code.RESOURCE_EXHAUSTED, outcomes.NO_SPACE)


def end(ledger, result):
    if isinstance(result, Reply):
        ledger.answered(result)
    else:
        ledger.failed(result, outcomes.verdict_of(result))


@pytest.mark.parametrize(
    ("compare", "success", "failure", "guarded"),
    [
        ([compare_mod("k", 7)], [put_op("k")], [get_op("k")], True),
        ([compare_mod("k", 7)], [delete_op("k")], [], True),
        ([compare_mod("j", 0), compare_mod("k1", 7)], [get_op("x"), delete_op("k", prefix=True)], [], True),
        ([compare_mod("k", 0)], [put_op("k")], [], False),
        ([compare_mod("k", 7)], [put_op("other")], [], False),
        ([compare_mod("k", 7)], [delete_op("a", range_end=b"k")], [], False),
        ([compare_mod("k", 7)], [put_op("k")], [put_op("other")], False),
        ([compare_mod("k", 7)], [put_op("k")], [pb.Op(txn=pb.TxnRequest())], False),
        ([compare_mod("k", 7)], [pb.Op(txn=pb.TxnRequest(success=[put_op("k")]))], [], False),
        ([pb.Compare(target="MOD", key=b"k", mod_revision=7, range_end=b"l")], [put_op("k")], [], False),
        ([pb.Compare(target="MOD", key=b"k", mod_revision=7, result="GREATER")], [put_op("k")], [], False),
        # A version comes round again after a delete.
        ([pb.Compare(target="VERSION", key=b"k", version=7)], [put_op("k")], [], False),
        ([pb.Compare(target="CREATE", key=b"k", mod_revision=7)], [put_op("k")], [], False),
        ([], [put_op("k")], [], False),
    ],
)
def test_only_a_txn_that_can_apply_once_is_guarded(compare, success, failure, guarded):
    assert txn.is_guarded(pb.TxnRequest(compare=compare, success=success, failure=failure)) is guarded


@pytest.mark.parametrize("overlap", [False, True])
def test_guarded_write_is_told_the_truth_after_any_three_results(overlap):
    results = (TRUE, FALSE, NO_LEADER, BAD_TOKEN, LOST, EXPIRED, NO_SPACE)
    for story in itertools.product(results, repeat=3):
        ledger, seen, still_open = Ledger(Safety.TXN, UPDATE.SerializeToString()), [], 0
        for _ in range(3 if overlap else 0):
            assert ledger.may_send
            ledger.sent()
            still_open += 1
        for result in story:
            if not overlap:
                assert ledger.may_send
                ledger.sent()
                still_open += 1
            end(ledger, result)
            seen.append(result)
            still_open -= 1
            if ledger.answer is not None:
                break
        answer = ledger.give_up(NO_LEADER) if ledger.answer is None else ledger.answer
        if TRUE in seen:
            assert answer == TRUE, story
        elif any(result in seen for result in (LOST, EXPIRED, NO_SPACE)):
            assert isinstance(answer, Failure), story
            assert not taken_for_not_applied(answer), story
        else:
            assert answer in (*seen, NO_LEADER), story
            assert not still_open, story


@pytest.mark.parametrize("failure", [LOST, EXPIRED, NO_SPACE, Failure(Code.UNKNOWN, "something new")])
def test_create_is_never_sent_again_after_an_unknown_outcome(failure):
    ledger = Ledger(Safety.TXN, CREATE.SerializeToString())
    ledger.sent()
    assert not ledger.may_send
    end(ledger, NO_LEADER)
    assert ledger.may_send
    ledger.sent()
    end(ledger, failure)
    assert not ledger.may_send
    assert not taken_for_not_applied(ledger.answer)


def test_giving_up_with_a_write_open_is_an_unknown_outcome():
    ledger = Ledger(Safety.WRITE, b"")
    assert ledger.give_up(outcomes.HOLD_FULL) is outcomes.HOLD_FULL
    ledger.sent()
    for failure in (outcomes.HOLD_FULL, outcomes.NO_MEMBER, outcomes.DEADLINE_PASSED):
        assert ledger.give_up(failure) is outcomes.OUTCOME_UNKNOWN


def test_no_unknown_outcome_is_worded_so_that_a_client_resends():
    messages = (*outcomes.TRANSIENT, *outcomes.TOKEN_ERRORS, *REFUSALS, "")
    for message, code in itertools.product(messages, list(Code)[1:]):
        if code is Code.UNAVAILABLE or not message.startswith("there is no"):
            assert not taken_for_not_applied(outcomes.as_unknown(Failure(code, message))), (code, message)


def test_error_from_inside_an_unlisted_method_proves_nothing():
    refusal, inner = (Failure(code, outcomes.NO_LEADER) for code in (Code.UNAVAILABLE, Code.UNKNOWN))
    assert outcomes.of_unlisted_method(refusal) is refusal
    assert outcomes.of_unlisted_method(inner) is outcomes.OUTCOME_UNKNOWN


def test_messages_are_matched_whole():
    longer = Failure(Code.UNAVAILABLE, outcomes.NO_LEADER + " yet")
    assert outcomes.verdict_of(longer).outcome is outcomes.Outcome.UNKNOWN


@pytest.mark.parametrize(
    ("name", "message", "plan"),
    [
        ("KV/Range", pb.RangeRequest(), methods.READ),
        ("KV/Range", pb.RangeRequest(serializable=True), methods.LOCAL_READ),
        ("KV/Txn", pb.TxnRequest(success=[get_op("k")]), methods.READ),
        ("KV/Txn", pb.TxnRequest(compare=[compare_mod("k", 1)]), methods.LOCAL_READ),
        ("KV/Txn", pb.TxnRequest(success=[get_op("k")], failure=[put_op("k")]), methods.TXN),
        ("KV/Txn", pb.TxnRequest(success=[pb.Op(txn=pb.TxnRequest())]), methods.TXN),
        ("Lease/LeaseGrant", pb.LeaseGrantRequest(ttl=5), methods.REPEATABLE),
        ("Lease/LeaseGrant", pb.LeaseGrantRequest(ttl=5, id=9), methods.WRITE),
        ("Maintenance/Alarm", pb.AlarmRequest(alarm=1), methods.REPEATABLE),
        ("Maintenance/Alarm", pb.AlarmRequest(action=2), methods.WRITE),
    ],
)
def test_plan_follows_the_request(name, message, plan):
    method = methods.method_at(f"/etcdserverpb.{name}")
    assert method.plan_for(message.SerializeToString()) == plan
    assert method.plan_for(b"\xff") == method.plan
