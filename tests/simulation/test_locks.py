"""A lock under seeded fault schedules. `python -m tests.simulation.locks --seed N` replays one."""

import asyncio
from collections import Counter

import pytest

from etcd_retry_proxy._core.locks import line
from etcd_retry_proxy._core.locks.contest import Lock
from etcd_retry_proxy._core.locks.election import Observe
from etcd_retry_proxy._core.locks.withdrawal import Withdrawal
from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import disasters, faults
from tests.simulation.callers import Responder
from tests.simulation.locks import Contest
from tests.simulation.play import Play
from tests.simulation.story import Story
from tests.support import delete_op, put_op

SEEDS = range(30)


def test_a_lock_has_one_holder_and_everybody_gets_a_turn():
    contests = [Contest(seed).run() for seed in SEEDS]
    assert {contest.seed: contest.violations for contest in contests if contest.violations} == {}
    # Schedules that stopped reaching these would pass without proving anything.
    assert set(sum((contest.seen for contest in contests), Counter())) >= {
        *("won", "gave up", "observed", "freeze", "kill", "outage", "late_delivery", "pause_proxy"),
        *("retry: fenced", "doubt: unresolved", "resume of Watch/Watch: connection_lost"),
    }


def keys_are_deleted_by_name(patch):
    patch(line, "delete", lambda key, _, caller, behind=None: line.transaction([], [delete_op(key)], caller))


def nothing_is_withdrawn(patch):
    patch(Lock, "left", lambda lock, now: None)


def observer_hears_only_its_first_read(patch):
    patch(Observe, "watched", lambda observe, response, now: [])


@pytest.mark.parametrize(
    ("plant", "violation"),
    [
        (keys_are_deleted_by_name, "wrong holder"),
        (nothing_is_withdrawn, "left behind"),
        (observer_hears_only_its_first_read, "the Observe missed"),
    ],
)
def test_a_planted_bug_is_found(plant, violation, monkeypatch):
    plant(monkeypatch.setattr)
    assert any(violation in text for seed in SEEDS for text in Contest(seed).run().violations)


class RestoreUnderAWithdrawal(Play):
    """The client asks again elsewhere, and its key gets the same revision in the new history."""

    def __init__(self):
        super().__init__(Story.parse("seed 1\ncluster 3\nproxy\nwait 1"))

    async def story(self):
        await super().story()
        self.etcd.store.leases.add(0xB)
        self.etcd.store.apply(pb.TxnRequest(success=[put_op("lock/a")]))
        await disasters.snapshot(self)
        request = pb.ContendRequest(name=b"lock", lease=0xB).SerializeToString()
        call = self.sidecars[0].call(
            "/v3lockpb.Lock/Lock", Caller(), request, Responder(self.loop), lambda: None
        )
        await faults.handover(self.etcd, self.network)
        await asyncio.sleep(2)
        await disasters.restore(self, "same-id")
        call.cancel()
        store = self.histories[-1].store
        store.apply(pb.TxnRequest(success=[put_op("lock/b", lease=0xB)]))
        assert store.history[-1][b"lock/b"] == self.etcd.store.history[-1][b"lock/b"]
        await asyncio.sleep(20)
        if b"lock/b" not in store.history[-1]:
            self.complain("the new history lost its key")


def test_a_withdrawal_does_not_outlive_a_restore(monkeypatch):
    assert RestoreUnderAWithdrawal().run().violations == []
    monkeypatch.setattr(Withdrawal, "history_changed", lambda withdrawal, now: [])
    assert RestoreUnderAWithdrawal().run().violations == ["the new history lost its key"]
