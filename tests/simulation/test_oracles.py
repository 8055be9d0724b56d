"""Each check on histories, rights and watches can fail: a scenario shows it once a safeguard is taken out."""

import asyncio
import dataclasses
from pathlib import Path

import pytest

from etcd_retry_proxy._core.cluster import history, revisions, succession
from etcd_retry_proxy._core.order import StartLimit
from etcd_retry_proxy._core.retry import delivery, outcomes
from etcd_retry_proxy._core.streams.watch import WatchState
from tests.simulation.play import Play
from tests.simulation.schedule import schedule
from tests.simulation.shrink import kind_of, shrink
from tests.simulation.story import Story

pytestmark = pytest.mark.interpreted


def changed_claim(patch, **fields):
    def refusal_of(claim, timing):
        return succession.refusal_of(dataclasses.replace(claim, **fields), timing)

    patch(history, "refusal_of", refusal_of)


def any_history_is_followed(patch):
    patch(history, "refusal_of", lambda claim, timing: None)


def no_history_is_followed(patch):
    patch(history, "refusal_of", lambda claim, timing: succession.Refusal.TOO_SOON)


def empty_cluster_is_followed(patch):
    changed_claim(patch, is_empty=False)


def only_the_revision_shows_a_restore(patch):
    seen = revisions.Seen
    patch(history, "Seen", lambda epoch, revision, term, index, others: seen(epoch, revision, 0, 0, others))


def every_member_is_trusted(patch):
    patch(history.History, "verdict", lambda tracker, member: history.Belonging.OURS)


def the_leader_is_always_right(patch):
    def verdict(tracker, member):
        if member.report.leader_id == member.id:
            return history.Belonging.OURS
        tracker.diverged[member.id] = True
        return history.Belonging.DIVERGED

    patch(history.History, "verdict", verdict)


def old_serializable_reply_is_passed_on(patch):
    patch(outcomes, "BEHIND", None)


def refused_token_is_tried_on_a_lagging_member(patch):
    patch(delivery.Delivery, "_token_was_refused", False)


def watch_is_created_on_a_lagging_member(patch):
    patch(WatchState, "awaits_quorum_read", False)


def write_overtakes_a_watch(patch):
    patch(StartLimit, "write_sent", lambda limit, revision: None)


def watch_moves_without_a_trial(patch):
    patch(WatchState, "trial_read", lambda state: b"")


def first_failing(stories, kind):
    for story in stories:
        if kind in map(kind_of, Play(story).run().violations):
            return story
    pytest.fail(f"no story said {kind!r}")


@pytest.mark.parametrize(
    ("plant", "scenario", "kind"),
    [
        (any_history_is_followed, "wiped-node", "left a live quorum"),
        (any_history_is_followed, "old-side-returns", "went back to a history that it had left"),
        (no_history_is_followed, "restore-that-caught-up", "never served again"),
        (empty_cluster_is_followed, "wiped-cluster", "served an empty cluster"),
        (only_the_revision_shows_a_restore, "restore-that-caught-up", "missed a restore"),
        (every_member_is_trusted, "leader-runs-ahead", "served a diverged member"),
        (the_leader_is_always_right, "leader-runs-ahead", "blamed a healthy majority"),
        (old_serializable_reply_is_passed_on, "serializable-read-on-a-lagging-leader", "went back in time"),
        (refused_token_is_tried_on_a_lagging_member, "revoked-token", "more rights than a direct client"),
        (watch_is_created_on_a_lagging_member, "anonymous-watch", "more rights than a direct client"),
        (write_overtakes_a_watch, "write-after-a-watch", "missed a later write"),
        (watch_moves_without_a_trial, "watch-older-than-its-token", "ended a watch that direct clients kept"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_scenario_fails_without_the_safeguard(monkeypatch, plant, scenario, kind):
    lines = Story.parse(Path(__file__).with_name("scenarios").joinpath(f"{scenario}.txt").read_text()).lines
    plant(monkeypatch.setattr)
    await asyncio.to_thread(first_failing, (Story(seed, lines) for seed in range(20)), kind)


async def test_failing_schedule_is_found_and_shrunk_to_a_short_story(monkeypatch):
    def find_and_shrink():
        stories = (schedule(seed, "watches") for seed in range(100))
        long = first_failing((story for story in stories if len(story.lines) > 12), kind)
        return first_failing([Story.parse(str(shrink(long, kind)))], kind)

    kind = "missed a later write"
    write_overtakes_a_watch(monkeypatch.setattr)
    short = await asyncio.to_thread(find_and_shrink)
    assert len(short.lines) <= 7
    assert any(line.startswith("watch from-now") for line in short.lines)
