"""How soon the proxy judges a sick member, and that delays which are no member's fault move nothing.

The clock is virtual, so the bounds are strict. `tests/etcd/gray` shows that real members behave like these.
"""

import asyncio
import math

import pytest

from etcd_retry_proxy._core import records
from tests.simulation.play import Play
from tests.simulation.story import Story

SEEDS = range(3)
START = "cluster 3 election=2; lead m3; proxy; traffic 1; watch; traffic 1"
"""Reads and the watch go to m1, and writes to m3."""


class Observed(Play):
    """Its times count from the end of `START`."""

    def __init__(self, seed, steps):
        super().__init__(Story(seed, tuple(f"{START}; {steps}".split("; "))))
        self.summaries, self.hedges, self.reads, self.failures, self.moves = [], 0, 0, [], 0

    def set_up(self):
        super().set_up()
        self.etcd.disk_seconds, self.etcd.request_seconds = [0.01], 7

    def emitted(self, sidecar, record):
        super().emitted(sidecar, record)
        match record:
            case records.ClusterSummary() if (at := self.loop.now - self.started_at - 2) > 0:
                self.summaries.append((at, record))
            case records.Hedged():
                self.hedges += 1
            case records.StreamResumed():
                self.moves += 1
            case records.CallEnded(seconds=float()):
                self.reads += record.method == "KV/Range"
                self.failures += [record.failure] * bool(record.failure)

    def first(self, condition, after=0):
        return next((at for at, it in self.summaries if at > after and condition(it)), math.inf)


async def plays(steps):
    found = [await asyncio.to_thread(Observed(seed, steps).run) for seed in SEEDS]
    assert [play.violations for play in found] == [[] for _ in SEEDS]
    return found


def everyone(fault):
    return "; ".join(f"{fault} m{number} 6" for number in (1, 2, 3))


TROUBLES = {
    "slow_disks": everyone("slow-disk"),
    "starved_members": everyone("starvation"),
    "starved_proxy": "starve-proxy 6",
    "paused_proxy": "pause-proxy 2.5",
    "distances": "distance m1 0.04; distance m2 0.02",
}


@pytest.mark.parametrize("trouble", TROUBLES)
async def test_nothing_moves(trouble):
    """The trouble lasts twice as long as it takes to call a member slow."""
    for play in await plays(f"{TROUBLES[trouble]}; traffic 7 count=350"):
        assert {endpoint.state for _, summary in play.summaries for endpoint in summary.endpoints} <= {
            "serving"
        }
        assert (play.failures, play.moves) == ([], 0)
        assert play.reads > 200
        assert play.hedges < 0.01 * play.reads
        assert any(summary.leader_is_slow for _, summary in play.summaries) == (trouble == "slow_disks")


def reads_go_to_m1(summary):
    return "reads" in summary.endpoints[0].serves


@pytest.mark.parametrize("fault", ["starvation", "slow-disk"])
async def test_slow_follower_loses_its_reads_within_four_seconds_and_gets_them_back_after_its_penalty(fault):
    for play in await plays(f"{fault} m1 6; traffic 13 count=260"):
        left_at = play.first(lambda summary: summary.endpoints[0].state == "slow")
        assert 2 <= left_at < 4
        assert 6 + 4 < play.first(reads_go_to_m1, after=left_at) < 6 + 6.5
        assert (play.failures, play.moves) == ([], 1)


@pytest.mark.parametrize("fault", ["freeze", "partition"])
async def test_follower_that_cannot_serve_is_left_within_two_seconds_and_used_within_one(fault):
    for play in await plays(f"{fault} m1 6; traffic 8 count=100"):
        left_at = play.first(lambda summary: summary.endpoints[0].state != "serving")
        assert left_at < 2
        assert 6 < play.first(reads_go_to_m1, after=left_at) < 6 + 1
        assert (play.failures, play.moves) == ([], 1)


async def test_slow_leader_is_named_within_four_seconds_and_cleared_within_nine():
    for play in await plays("slow-disk m3 6; traffic 15 count=260"):
        named_at = play.first(lambda summary: summary.leader_is_slow)
        assert 2 <= named_at < 4
        assert 6 < play.first(lambda summary: not summary.leader_is_slow, after=named_at) < 6 + 9
        assert (play.failures, play.moves) == ([], 0)
