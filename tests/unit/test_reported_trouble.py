"""When a quorum is called lost and a leader slow, on a made-up clock."""

import pytest

from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.summary import describe, why_no_leader
from etcd_retry_proxy._core.records import Quorum, Voters
from etcd_retry_proxy._core.retry import fallbacks
from etcd_retry_proxy._core.retry.receipts import Skip
from etcd_retry_proxy._core.timing import Timing
from tests.unit.test_cluster import Story


def voters(story):
    return story.cluster.view.voters


def seen_during(story, seconds):
    return {(story.run(0.1), voters(story).quorum)[1] for _ in range(round(seconds * 10))}


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_lost_quorum_is_named_within_about_a_second_though_the_leader_has_not_noticed(fault):
    story = Story()
    assert voters(story) == Voters(3, 3, Quorum.HELD)
    story.delay([2], [Probe.READ])
    for n in (1, 3):
        story.kill(n) if fault == "killed" else story.delay([n])
    story.run(1.2)
    summary = describe(story.cluster)
    assert why_no_leader(summary).startswith("quorum lost: 1 of 3 voters;")
    assert "Start the missing members" in summary.advice[0]


def test_one_missing_voter_of_three_is_a_risk_and_an_election_is_no_loss():
    story = Story()
    story.kill(2)
    story.elect(0, 5, among=[1, 3])
    assert seen_during(story, 10) == {Quorum.ELECTING}
    story.elect(1, 6, among=[1, 3])
    story.run(0.2)
    assert voters(story).trouble.startswith("quorum at risk: 2 of 3")
    story.elect(1, 6, among=[2])
    story.restart(2)
    story.run(0.2)
    assert voters(story) == Voters(3, 3, Quorum.HELD)


def test_voters_that_only_the_proxy_cannot_reach_are_no_lost_quorum():
    story = Story()
    story.kill(1)
    story.kill(3)
    assert seen_during(story, 20) == {Quorum.HELD, Quorum.AT_RISK}
    story.kill(2)
    assert voters(story) == Voters(3, 0, Quorum.OUT_OF_SIGHT)


@pytest.mark.parametrize(
    ("listed", "words"), [((1,), "1 of 3 voters"), ((1, 2, 3), "3 of 3 voters answer, but elect no leader")]
)
def test_where_enough_voters_may_be_up_the_loss_is_named_after_the_longest_election(listed, words):
    story = Story(listed)
    assert voters(story) == Voters(3, 3, Quorum.HELD)
    story.elect(0, 5, among=listed)
    assert Quorum.LOST not in seen_during(story, 11)
    story.run(1.5)
    assert voters(story).trouble == f"quorum lost: {words}"


def test_members_that_were_down_before_the_proxy_started_count_as_missing():
    story = Story((1,))
    for url in ("2", "3"):
        story.cluster.add(url, story.now)
        story.kill(url)
    story.elect(0, 5, among=[1])
    story.run(0.2)
    assert voters(story) == Voters(3, 1, Quorum.LOST)


@pytest.mark.parametrize("seconds", [2, 30])
def test_a_pause_of_the_proxy_loses_no_quorum(seconds):
    story = Story()
    story.delay([1, 2, 3], seconds=0.2)
    story.run(0.1)
    story.now += seconds
    refresh, seen = story.cluster.refresh, set()
    story.cluster.refresh = lambda now: (refresh(now), seen.add(voters(story).quorum))
    story.run(1)
    assert seen
    assert not seen & {Quorum.LOST, Quorum.AT_RISK}


def write(story, seconds, *, each, per_second=4, large=False):
    """Returns whether the leader was called slow meanwhile."""
    latency, owed, was_slow = story.members[2].latency, 0.0, False
    for _ in range(round(seconds * 10)):
        count, owed = divmod(owed + per_second / 10, 1)
        latency.writes.fresh += [each] * int(count)
        if large:
            latency.past_writes.large_write()
        story.run(0.1)
        was_slow |= story.cluster.view.leader_is_slow
    return was_slow


@pytest.mark.parametrize(("each", "per_second"), [(0.226, 4), (0.09, 2), (0.16, 150)])
def test_a_leader_far_slower_than_its_own_past_is_named_until_it_recovers(each, per_second):
    story = Story()
    assert not write(story, 3, each=0.005)
    story.delay([2], [Probe.STATUS], seconds=0.15)
    assert write(story, 5, each=each, per_second=per_second)
    write(story, 120, each=each, per_second=per_second)
    assert "move-leader" in describe(story.cluster).advice[0]
    write(story, 11, each=0.005)
    assert not story.cluster.view.leader_is_slow


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"each": 0.1}, {"each": 0.2}),
        ({"each": 0.001}, {"each": 0.05}),
        ({"each": 0.005}, {"each": 0.2, "per_second": 3000}),
        ({"each": 0.005}, {"each": 0.2, "large": True}),
    ],
    ids=["always slow", "still quick", "far more writes", "larger writes"],
)
def test_a_leader_is_not_blamed_for_its_usual_pace_or_for_more_work(before, after):
    story = Story()
    assert not write(story, 5, **before)
    assert not write(story, 20, **after)


def test_a_leader_is_not_blamed_for_a_slower_network_or_one_pause():
    story = Story()
    write(story, 5, each=0.005)
    assert not write(story, 0.5, each=0.24)
    assert not write(story, 6, each=0.005)
    story.delay([1, 2, 3], seconds=0.05)
    assert not write(story, 20, each=0.12)


def test_exactly_once_counts_as_off_for_a_fault_and_not_for_a_writes_shape():
    seen = fallbacks.Fallbacks(Timing())
    seen.applied_without_receipt(Skip.OP_LIMIT, 0)
    assert not seen.why_off(None, 1)
    assert "the proxy may not write" in seen.why_off(Skip.PERMISSION_DENIED, 1)
    seen.applied_without_receipt(Skip.PERMISSION_DENIED, 2)
    assert "their client may not write" in seen.why_off(None, 3)
    assert not seen.why_off(None, 2 + Timing().fallback_memory)
