import pytest

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.retry.budget import HoldQueue, RetryBudget, backoff_seconds
from etcd_retry_proxy._core.timing import Timing


@pytest.mark.parametrize("calls_a_second", [0, 1000])
def test_budget_allows_a_fifth_of_the_calls_plus_ten_a_second(calls_a_second):
    budget, retries = RetryBudget(Timing(), 0), 0
    for millisecond in range(20_000):
        now = millisecond / 1000
        if calls_a_second:
            budget.deposit(now)
        while budget.withdraw(now):
            retries += now >= 10
    assert retries / 10 == pytest.approx(calls_a_second / 5 + 10, rel=0.02)


def test_budget_forgets_old_calls():
    budget = RetryBudget(Timing(), 0)
    for _ in range(100_000):
        budget.deposit(0)
    assert budget.tokens(0) == pytest.approx(20_100)
    assert budget.tokens(120) == pytest.approx(100, abs=1)


def test_backoff_doubles_with_jitter_up_to_a_second():
    assert [backoff_seconds(Timing(), n, failover=False, chance=1) for n in (1, 2, 3, 9999)] == [
        0.04,
        0.08,
        0.16,
        1,
    ]
    assert backoff_seconds(Timing(), 9999, failover=False, chance=0) == 0.5
    assert backoff_seconds(Timing(), 9999, failover=True, chance=1) == 0.1


def test_hold_queue_names_the_limit_and_frees_its_places():
    queue = HoldQueue(max_calls=2, max_bytes=10)
    assert [queue.enter(size) for size in (6, 5, 4, 0)] == [None, "held_bytes", None, "held_calls"]
    queue.leave(6)
    assert queue.enter(6) is None


@pytest.mark.parametrize(
    ("text", "fixed"),
    [
        ("3.3.27", False),
        ("3.4.30", False),
        ("3.4.31", True),
        ("3.5.12", False),
        ("3.7.0-rc.0", True),
        ("?", False),
    ],
)
def test_fix_belongs_to_its_release_line(text, fixed):
    assert versions.has(versions.parse_version(text), versions.SOUND_PROGRESS) is fixed
