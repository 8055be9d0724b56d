"""The recipes' rules for time, errors and compaction, one story each."""

import pytest

from etcd_retry_proxy._core.locks.contest import NOT_LEADER, Campaign, Lock
from etcd_retry_proxy._core.locks.election import Observe
from etcd_retry_proxy._core.locks.recipe import Ask, Done, Pause, Tell, Watch
from etcd_retry_proxy._core.locks.release import Unlock
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.store import Store
from tests.support import delete_op, put_op
from tests.unit.locks.test_orders import KEY, RIVAL, TIMING, serve

PROMPT_SECONDS = TIMING.prompt_withdrawal
REQUEST = pb.ContendRequest(name=b"lock", lease=0xB).SerializeToString()
UNLOCK = pb.UnlockRequest(key=KEY).SerializeToString()
DELETED = pb.WatchResponse(events=[pb.Event(type=pb.Event.DELETE, kv=pb.KeyValue(mod_revision=99))])


class Etcd(Store):
    def do(self, op):
        self.apply(pb.TxnRequest(success=[op]))

    def follow(self, recipe, steps, now=0):
        """Answer each call, and return the first steps that are none."""
        while steps and isinstance(steps[0], Ask):
            steps = recipe.answered(serve(self, steps[0]), now)
        return steps

    def waiter(self, kind=Lock, **caller):
        recipe = kind(REQUEST, Caller(**caller), TIMING)
        assert isinstance(self.follow(recipe, recipe.begin(0))[0], Watch)
        return recipe


@pytest.fixture
def etcd():
    store = Etcd()
    store.leases.add(0xB)
    store.do(put_op(RIVAL))
    return store


@pytest.mark.parametrize(
    ("seconds", "is_first", "stays"),
    [(1, False, False), (1, True, False), (PROMPT_SECONDS, False, False), (PROMPT_SECONDS, True, True)],
)
def test_a_late_withdrawal_spares_a_key_that_a_direct_caller_may_hold(etcd, seconds, is_first, stays):
    withdrawal = etcd.waiter().left(0)
    (prompt,) = withdrawal.begin(0)
    assert prompt.caller.deadline == PROMPT_SECONDS
    assert withdrawal.failed(outcomes.NO_MEMBER, 0) == [Pause()]
    if is_first:
        etcd.do(delete_op(RIVAL))

    (done,) = etcd.follow(withdrawal, withdrawal.woke(seconds), seconds)

    assert (KEY in etcd.history[-1], bool(done.problem)) == (stays, stays)


def test_a_late_withdrawal_misses_a_key_that_reaches_first_place_under_it(etcd):
    withdrawal = etcd.waiter(deadline=1).left(60)  # The proxy was paused.
    (look,) = withdrawal.begin(60)
    delete = withdrawal.answered(serve(etcd, look), 60)
    etcd.do(delete_op(RIVAL))
    assert etcd.follow(withdrawal, delete, 60)[0].problem
    assert KEY in etcd.history[-1]


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_call_that_never_waited_withdraws_its_key_only_from_behind_another(etcd, has_rival):
    """A member deletes nothing then, so the client may go on to win with the key through a Mutex."""
    if not has_rival:
        etcd.do(delete_op(RIVAL))
    lock = Lock(REQUEST, Caller(), TIMING)
    (creation,) = lock.answered(serve(etcd, lock.begin(0)[0]), 0)
    withdrawal = lock.left(0)
    assert withdrawal.begin(0) == []
    (done,) = etcd.follow(withdrawal, [creation])
    assert (KEY in etcd.history[-1], bool(done.problem)) == (not has_rival, not has_rival)


def test_an_unlock_does_not_follow_its_key_into_the_next_turn(etcd):
    etcd.do(put_op(KEY))
    unlock = Unlock(UNLOCK, Caller())
    deletion = unlock.answered(serve(etcd, unlock.begin(0)[0]), 0)
    etcd.do(put_op(KEY))
    assert etcd.follow(unlock, deletion) == [outcomes.OUTCOME_UNKNOWN]
    assert KEY in etcd.history[-1]


def test_no_revision_from_before_a_restore_is_used_after_it(etcd):
    assert [type(step) for step in etcd.waiter().left(0).history_changed(0)] == [Done]
    lock = etcd.waiter()
    lock.history_changed(0)
    assert lock.left(0).begin(0) == [Done()]


def test_a_win_after_the_deadline_is_withdrawn(etcd):
    lock = etcd.waiter(deadline=1)
    etcd.do(delete_op(RIVAL))
    assert etcd.follow(lock, lock.watched(DELETED, 1), 1) == [outcomes.DEADLINE_PASSED]
    withdrawal = lock.left(1)
    assert etcd.follow(withdrawal, withdrawal.begin(1), 1) == [Done()]
    assert not etcd.history[-1]


def test_only_a_call_that_has_its_place_outlasts_the_retry_window(etcd):
    newcomer = Lock(REQUEST, Caller(), TIMING)
    newcomer.begin(0)
    assert newcomer.failed(outcomes.NO_MEMBER, 10) == [outcomes.NO_MEMBER]

    lock = etcd.waiter(metadata=(HAS_LEADER,))
    lock.watched(pb.WatchResponse(canceled=True, compact_revision=9), 0)
    assert lock.failed(outcomes.NO_MEMBER, 10) == [Pause()]
    (watch,) = etcd.follow(lock, lock.woke(11))
    assert HAS_LEADER not in watch.caller.metadata


def test_a_creation_that_is_lost_is_not_sent_again(etcd):
    lock = Lock(REQUEST, Caller(), TIMING)
    lock.answered(serve(etcd, lock.begin(0)[0]), 0)
    lock.failed(outcomes.OUTCOME_UNKNOWN, 0)
    assert etcd.follow(lock, lock.woke(1)) == [outcomes.OUTCOME_UNKNOWN]
    assert KEY not in etcd.history[-1]
    assert "unknown" in lock.left(1).begin(1)[0].problem


def test_a_campaign_whose_lease_has_ended_does_not_win(etcd):
    campaign = etcd.waiter(Campaign)
    etcd.revoke(0xB)
    etcd.do(delete_op(RIVAL))
    assert etcd.follow(campaign, campaign.watched(DELETED, 0)) == [NOT_LEADER]


def test_an_unlock_in_doubt_reports_no_error_that_means_not_applied(etcd):
    unlock = Unlock(UNLOCK, Caller())
    unlock.answered(serve(etcd, unlock.begin(0)[0]), 0)
    unlock.failed(outcomes.OUTCOME_UNKNOWN, 0)
    assert unlock.failed(outcomes.NO_MEMBER, 0) == [outcomes.OUTCOME_UNKNOWN]


def test_an_unlock_works_on_a_full_database(etcd):
    etcd.do(put_op(KEY))
    unlock = Unlock(UNLOCK, Caller())
    unlock.answered(serve(etcd, unlock.begin(0)[0]), 0)
    steps = unlock.failed(Failure(Code.RESOURCE_EXHAUSTED, outcomes.NO_SPACE), 0)
    assert steps[0].method is methods.DELETE_RANGE
    assert isinstance(etcd.follow(unlock, steps)[0], Reply)
    assert KEY not in etcd.history[-1]


def test_an_observer_hears_nothing_twice_across_a_compaction(etcd):
    observe = Observe(pb.LeaderRequest(name=b"lock").SerializeToString(), Caller())
    compacted = pb.WatchResponse(canceled=True, compact_revision=9)

    def kinds(steps):
        return [type(step) for step in etcd.follow(observe, steps)]

    assert kinds(observe.begin(0)) == [Tell, Watch]
    assert observe.watched(pb.WatchResponse(events=[pb.Event(kv=etcd.history[-1][RIVAL])]), 0) == []
    assert kinds(observe.watched(compacted, 0)) == [Watch]
    etcd.do(put_op(RIVAL, "proclaimed"))
    assert kinds(observe.watched(compacted, 0)) == [Tell, Watch]


@pytest.mark.parametrize(("metadata", "step"), [((), Pause()), ((HAS_LEADER,), outcomes.NO_MEMBER)])
def test_an_observer_ends_for_want_of_a_leader_only_if_it_asked_to(metadata, step):
    observe = Observe(b"", Caller(metadata))
    assert observe.failed(outcomes.NO_MEMBER, 0) == observe.watch_ended(outcomes.NO_MEMBER, 0) == [step]
