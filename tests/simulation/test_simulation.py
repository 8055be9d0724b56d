"""The proxy under seeded fault schedules. `python -m tests.simulation --seed N` replays one."""

import asyncio
import dataclasses
import random
import sys

import pytest

from etcd_retry_proxy._calls import quorum_reads, streams
from etcd_retry_proxy._calls.call import Call
from etcd_retry_proxy._core.retry import delivery, membership, outcomes, receipts
from etcd_retry_proxy._core.retry.budget import HoldQueue
from etcd_retry_proxy._core.retry.ledger import Ledger
from etcd_retry_proxy._core.streams.base import StreamState
from etcd_retry_proxy._core.streams.keepalive import KeepAliveState
from etcd_retry_proxy._share import Share
from tests.simulation import faults
from tests.simulation.play import Play
from tests.simulation.schedule import calls, schedule
from tests.support import run

SIMULATE = (sys.executable, "-m", "tests.simulation")
COUNT = 240


async def test_no_schedule_breaks_a_promise(pytestconfig):
    output = (await run(*SIMULATE, "--count", COUNT, cwd=pytestconfig.rootpath, timeout=200)).stdout

    assert f"{COUNT} schedules" in output
    # Schedules that stopped reaching these would pass without proving anything.
    reached = {line.split(maxsplit=1)[1] for line in output.splitlines()}
    assert reached >= {
        *(faults.name_of(fault) for fault in (*faults.PASSING, *faults.GRAY, *faults.DESTROYING_PROOF)),
        *(f"retry: {reason}" for reason in ("connection_lost", "proposal_dropped", "stuck", "fenced")),
        *(f"retry: {reason}" for reason in ("learner_behind", "too_many_learners")),
        *(f"doubt: {resolution}" for resolution in ("applied", "not_applied", "unresolved")),
        *(f"doubt of a change: {resolution}" for resolution in ("applied", "unresolved")),
        *(f"resume of Watch/Watch: {reason}" for reason in ("connection_lost", "down", "no_leader")),
        "resume of Lease/LeaseKeepAlive: leader_changed",
        *("diverge", "restore", "wipe", "force-new-cluster", "restart-proxy", "change-password", "compact"),
        *("answered", "gave up", "etcdserver: no leader", "etcdserver: too many requests"),
    }


async def test_seed_replays_exactly_in_another_process(pytestconfig):
    def schedules(**options):
        return [Play(schedule(seed), **options).run() for seed in range(0, 12, 2)]

    traced = await asyncio.to_thread(schedules, traced=True)
    first = [play.trace for play in traced]
    assert [play.trace for play in await asyncio.to_thread(schedules, traced=True)] == first
    # The search runs without a trace, and the replay with one.
    assert [s.seen for s in await asyncio.to_thread(schedules)] == [s.seen for s in traced]

    longest = max(first, key=len)
    replay = await run(*SIMULATE, "--seed", 2 * first.index(longest), cwd=pytestconfig.rootpath)
    assert replay.stdout.splitlines() == longest


def lost_connection_counts_as_not_applied(patch):
    verdict = dataclasses.replace(outcomes.CONNECTION_LOST, outcome=outcomes.Outcome.NOT_APPLIED)
    patch(outcomes, "CONNECTION_LOST", verdict)


def second_copys_conflict_is_believed(patch):
    patch(Ledger, "answered", lambda ledger, reply: setattr(ledger, "answer", reply))


def unknown_is_forgotten_on_giving_up(patch):
    patch(Ledger, "give_up", lambda ledger, failure: failure)


def settling_does_not_fence(patch):
    settle = receipts.settle_request
    patch(receipts, "settle_request", lambda slot, attempt, _: settle(slot, attempt, receipts.Fence.NONE))


def reply_is_rebuilt_from_the_wrong_revision(patch):
    reads = receipts.Write.reads_to_rebuild

    def one_late(write, slot, attempt_id, revision):
        txn = receipts.pb.TxnRequest.FromString(reads(write, slot, attempt_id, revision) or b"")
        for op in txn.success:
            op.range.revision = revision
        return txn.SerializeToString() or None

    patch(receipts.Write, "reads_to_rebuild", one_late)


def deadline_is_ignored(patch):
    patch(delivery, "has_given_up", lambda caller, now: False)


def held_call_keeps_its_place(patch):
    patch(HoldQueue, "leave", lambda queue, size: None)


def attempt_outlives_its_call(patch):
    end = Call._end
    patch(Call, "_end", lambda call, now: (call._open.clear(), end(call, now)))


def watch_is_created_with_no_quorum_read(patch):
    patch(quorum_reads.SharedReads, "want", lambda reads, tell, arrival: tell(0))


def reader_that_catches_up_is_forgotten(patch):
    patch(streams._Stream, "on_writable", lambda stream: None)


def upstream_outlives_its_stream(patch):
    close = streams._Stream._close
    patch(streams._Stream, "_close", lambda stream: (setattr(stream, "_upstream", None), close(stream)))


def unanswered_renewal_is_not_sent_again(patch):
    patch(KeepAliveState, "attach", StreamState.attach)


def lost_add_is_sent_again(patch):
    patch(membership.Change, "repeatable", True)


def lost_add_is_taken_for_made(patch):
    patch(membership.Change, "reply_if_made", lambda change, before, after: after.SerializeToString())


def promotion_that_lost_its_leader_counts_as_refused(patch):
    patch(outcomes, "FORWARDED_IN_VAIN", outcomes.TRANSIENT[outcomes.NO_LEADER])


AMPLE = {"retry_window": 30, "max_held_calls": 4096}
PLAIN, RECEIPTS = {**AMPLE, "exactly_once": False}, {**AMPLE, "exactly_once": True}
WATCHING = {**PLAIN, "users": "watcher callers=1"}
JOINS = {**PLAIN, "users": "joiners=2"}
HASTY = {"exactly_once": False, "retry_window": 0.05}


@pytest.mark.interpreted
async def test_watches_keep_their_promises_when_their_events_wait_for_a_share_of_the_loop(monkeypatch):
    """Work takes no time on the virtual clock, so only a crowd otherwise finds the share spent."""
    rng, waited, pass_on = random.Random(0), [], streams._Stream.pass_on
    monkeypatch.setattr(Share, "has_time", lambda *_: rng.random() < 0.2)
    monkeypatch.setattr(streams._Stream, "pass_on", lambda it: (waited.append(len(it._events)), pass_on(it)))

    def search():
        kinds = [faults.kill, faults.partition, faults.overload]
        return [each for seed in range(20) for each in Play(calls(seed, kinds, **PLAIN)).run().violations]

    assert await asyncio.to_thread(search) == []
    assert {1, 2} <= set(waited)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("plant", "fault", "flags", "complaint"),
    [
        (lost_connection_counts_as_not_applied, faults.lost_reply, PLAIN, "applied twice"),
        (second_copys_conflict_is_believed, faults.lost_reply, PLAIN, "false result"),
        (unknown_is_forgotten_on_giving_up, faults.kill, HASTY, "false 'not applied'"),
        (settling_does_not_fence, faults.late_delivery, RECEIPTS, "applied twice"),
        (reply_is_rebuilt_from_the_wrong_revision, faults.lost_reply, RECEIPTS, "false result"),
        (deadline_is_ignored, faults.overload, PLAIN, "sent after its caller gave up"),
        (held_call_keeps_its_place, faults.kill, PLAIN, "leaked held calls"),
        (attempt_outlives_its_call, faults.lost_request, PLAIN, "leaked attempts"),
        (watch_is_created_with_no_quorum_read, faults.partition, PLAIN, "not Fresh"),
        (reader_that_catches_up_is_forgotten, faults.overload, WATCHING, "never got"),
        (upstream_outlives_its_stream, faults.overload, PLAIN, "leaked attempts"),
        (unanswered_renewal_is_not_sent_again, faults.kill, PLAIN, "out of turn"),
        (lost_add_is_sent_again, faults.late_delivery, JOINS, "(MemberAdd): applied twice"),
        (lost_add_is_taken_for_made, faults.lost_request, JOINS, "false result: the member list"),
        (
            promotion_that_lost_its_leader_counts_as_refused,
            faults.overload,
            JOINS,
            "(MemberPromote): false",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_planted_bug_is_caught_and_replays_from_its_seed(monkeypatch, plant, fault, flags, complaint):
    """Each is sought under the fault that is most likely to show it, which keeps the search short."""

    def search():
        for seed in range(1000):
            violations = Play(calls(seed, [fault], **flags)).run().violations
            if any(complaint in violation for violation in violations):
                print("caught by seed", seed)
                assert Play(calls(seed, [fault], **flags)).run().violations == violations
                return
        pytest.fail(f"no schedule said {complaint!r}")

    plant(monkeypatch.setattr)
    # A schedule runs a loop of its own.
    await asyncio.to_thread(search)
