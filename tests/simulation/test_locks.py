"""A lock under seeded fault schedules. `python -m tests.simulation.locks --seed N` replays one."""

from collections import Counter

import pytest

from etcd_retry_proxy._core.locks import line
from etcd_retry_proxy._core.locks.contest import Lock
from etcd_retry_proxy._core.locks.election import Observe
from tests.simulation.locks import Contest
from tests.support import delete_op

SEEDS = range(40)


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
