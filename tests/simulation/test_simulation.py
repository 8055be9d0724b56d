"""The call drivers under seeded fault schedules. `python -m tests.simulation --seed N` replays one."""

import asyncio
import dataclasses
import sys

import pytest

from etcd_retry_proxy._calls.call import Call
from etcd_retry_proxy._core.retry import delivery, outcomes, receipts
from etcd_retry_proxy._core.retry.budget import HoldQueue
from etcd_retry_proxy._core.retry.ledger import Ledger
from tests.simulation import faults
from tests.simulation.schedule import Schedule
from tests.support import run

SIMULATE = (sys.executable, "-m", "tests.simulation")


async def test_no_schedule_breaks_a_promise(pytestconfig):
    output = (await run(*SIMULATE, "--count", 2000, cwd=pytestconfig.rootpath)).stdout

    assert "2000 schedules" in output
    # Schedules that stopped reaching these would pass without proving anything.
    reached = {line.split(maxsplit=1)[1] for line in output.splitlines()}
    assert reached >= {
        *(fault.__name__ for fault in (*faults.PASSING, *faults.DESTROYING_PROOF)),
        *(f"retry: {reason}" for reason in ("connection_lost", "proposal_dropped", "stuck", "fenced")),
        *(f"doubt: {resolution}" for resolution in ("applied", "not_applied", "unresolved")),
        *("answered", "gave up", "etcdserver: no leader", "etcdserver: too many requests"),
    }


async def test_seed_replays_exactly_in_another_process(pytestconfig):
    def schedules(**options):
        return [Schedule(seed, **options).run() for seed in range(20)]

    traced = await asyncio.to_thread(schedules, traced=True)
    first = [schedule.trace for schedule in traced]
    assert [schedule.trace for schedule in await asyncio.to_thread(schedules, traced=True)] == first
    # The search runs without a trace, and the replay with one.
    assert [s.seen for s in await asyncio.to_thread(schedules)] == [s.seen for s in traced]

    longest = max(first, key=len)
    replay = await run(*SIMULATE, "--seed", first.index(longest), cwd=pytestconfig.rootpath)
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


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (lost_connection_counts_as_not_applied, "applied twice"),
        (second_copys_conflict_is_believed, "false result"),
        (unknown_is_forgotten_on_giving_up, "false 'not applied'"),
        (settling_does_not_fence, "applied twice"),
        (reply_is_rebuilt_from_the_wrong_revision, "false result"),
        (deadline_is_ignored, "sent after its caller gave up"),
        (held_call_keeps_its_place, "leaked held calls"),
        (attempt_outlives_its_call, "leaked attempts"),
    ],
)
async def test_planted_bug_is_caught_and_replays_from_its_seed(monkeypatch, plant, complaint):
    def search():
        for seed in range(2000):
            violations = Schedule(seed).run().violations
            if any(complaint in violation for violation in violations):
                print("caught by seed", seed)
                assert Schedule(seed).run().violations == violations
                return
        pytest.fail(f"no schedule said {complaint!r}")

    plant(monkeypatch.setattr)
    # A schedule runs a loop of its own.
    await asyncio.to_thread(search)
