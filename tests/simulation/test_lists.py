"""Streamed lists under every fault, on a virtual clock, while another client changes their keys."""

import asyncio
from itertools import pairwise

import pytest

from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.lists import Lister
from tests.simulation.world import World

KEYS = 60
OLD, NEW = "3.6.17", "3.7.4"


class Listing(World):
    patience_seconds = 200

    def __init__(self, seed, plot, versions):
        super().__init__(seed)
        self._plot, self._versions = plot, versions

    async def story(self):
        etcd = self.etcd
        etcd.election_seconds, self.network.latency = 0.7, 0.0005
        for member, version in zip(etcd.members, self._versions, strict=True):
            member.version = version
        self.first, self.second, self.third = etcd.members
        etcd.hand_to(self.third)
        for number in range(KEYS):
            etcd.store.put(b"/k%02d" % number, b"first")
        await asyncio.sleep(1)
        writing = asyncio.create_task(self._write())
        try:
            await self._plot(self)
        finally:
            writing.cancel()

    async def _write(self):
        while True:
            key = b"/k%02d" % self.rng.randrange(KEYS)
            put = pb.Op(put={"key": key, "value": b"%d" % self.etcd.store.revision})
            if self.etcd.leads():
                self.etcd.store.apply(
                    pb.TxnRequest(success=[self.rng.choice([put] * 4 + [pb.Op(delete={"key": key})])])
                )
            await asyncio.sleep(0.1)

    def down(self, member, state="dead"):
        if state == "dead":
            self.network.hang_up(member)
        return faults.being(self.etcd, member, state)


async def tell(plot, seeds=range(3), versions=(NEW, NEW, NEW)):
    for seed in seeds:
        world = await asyncio.to_thread(Listing(seed, plot, versions).run)
        assert world.violations == [], f"seed {seed}"


async def test_every_list_is_one_range_whatever_faults_meet_it():
    resumed = 0

    async def plot(world):
        nonlocal resumed
        rng, etcd = world.rng, world.etcd
        etcd.election_seconds = 0.3
        kinds = [{}, {"limit": rng.randint(1, KEYS + 5)}, {"keys_only": True}, {"revision": KEYS - 5}]
        lists = [Lister(world, **kind) for kind in (*kinds, {"count_only": True}, {"serializable": True})]

        async def strike(member):
            await asyncio.sleep(rng.choice([0.001, 0.3, 1]) * rng.random())
            fault = rng.choice(
                [faults.kill, faults.freeze, faults.partition, faults.restart, faults.dead_connection]
            )
            victim = {} if fault is faults.dead_connection else {"member": member}
            await fault(etcd, world.network, **victim)

        await asyncio.gather(*map(strike, [world.first, None, None][: rng.randint(1, 3)]))
        for one in lists:
            await one.is_whole()
            resumed += len(one.upstreams) > 1

    await tell(plot, range(25))
    assert resumed > 25


@pytest.mark.parametrize("first_leads", [False, True])
@pytest.mark.parametrize("state", ["dead", "frozen"])
async def test_list_carries_on_within_two_seconds(state, first_leads):
    async def plot(world):
        if first_leads:
            world.etcd.hand_to(world.first)
            await asyncio.sleep(1)
        lister = await Lister(world).has(2)
        with world.down(world.first, state):
            await lister.is_whole()
        assert max(later - earlier for earlier, later in pairwise(lister.times)) < 2

    await tell(plot)


async def test_member_that_is_cut_off_finishes_its_list_when_no_other_can():
    async def plot(world):
        lister = await Lister(world).has(1)
        lister.writable = False
        with world.down(world.second), world.down(world.third):
            await asyncio.sleep(25)
            lister.read_on()
            await lister.is_whole()
        assert lister.members == [world.first]

    await tell(plot)


async def test_reader_that_stalls_gets_no_more_and_outlasts_two_failovers():
    async def plot(world):
        lister = await Lister(world).has(1)
        lister.writable = False
        for _ in range(2):
            await asyncio.sleep(12)
            await faults.kill(world.etcd, world.network, lister.members[-1], 2)
        assert (len(lister.chunks), len(lister.upstreams)) == (2, 3)
        lister.read_on()
        await lister.is_whole()

    await tell(plot, range(1))


async def test_list_that_has_all_its_chunks_does_not_wait_for_its_status():
    async def plot(world):
        lister = await Lister(world, limit=4).has(2)
        with world.down(world.first, world.rng.choice(["dead", "frozen"])):
            await lister.is_whole()
        assert lister.members == [world.first]

    await tell(plot, range(4))


@pytest.mark.parametrize("deadline_seconds", [None, 3])
async def test_list_gives_up_when_nobody_is_left(deadline_seconds):
    async def plot(world):
        began = world.loop.time()
        lister = await Lister(world, deadline_seconds and began + deadline_seconds).has(2)
        with world.down(world.first), world.down(world.second):
            failure = await lister.ended
        assert failure.code is (Code.DEADLINE_EXCEEDED if deadline_seconds else Code.UNAVAILABLE)
        assert world.loop.time() - began == pytest.approx(deadline_seconds or 10, abs=0.3)

    await tell(plot, range(1))


@pytest.mark.parametrize("stage", ["reading", "streaming", "moving"])
async def test_cancelled_list_leaves_nothing_behind(stage):
    async def plot(world):
        lister = await Lister(world).has(0 if stage == "reading" else 1)
        if stage == "moving":
            await faults.kill(world.etcd, world.network, world.first, 0.001)
        lister.handler.on_cancel()
        assert await lister.ended is outcomes.CALLER_GAVE_UP

    await tell(plot, range(1))


async def test_compaction_ends_only_a_list_that_has_begun():
    def compact(world):
        world.etcd.store.put(b"/elsewhere")
        world.etcd.store.compact()

    async def plot(world):
        lister = Lister(world)
        await world.until(lambda: lister.upstreams, 1, step=0.0001)
        compact(world)
        await lister.is_whole()
        assert len(lister.upstreams) == 2

        lister = await Lister(world).has(2)
        compact(world)
        with world.down(world.first):
            assert (await lister.ended).message.endswith("has been compacted")

    await tell(plot)


async def test_list_passes_over_an_old_member_and_never_says_unimplemented_late():
    async def plot(world):
        lister = await Lister(world).has(2)
        with world.down(world.first):
            await lister.is_whole()
            assert lister.members == [world.first, world.third]
            fresh = Lister(world)
            assert ((await fresh.ended).code, fresh.chunks) == (Code.UNIMPLEMENTED, [])

    async def with_none_left(world):
        lister = await Lister(world).has(2)
        with world.down(world.first):
            assert await lister.ended is outcomes.REOPEN
        assert world.loop.time() - lister.times[-1] < 3.5

    await tell(plot, versions=(NEW, OLD, NEW))
    await tell(with_none_left, versions=(NEW, OLD, OLD))


async def test_old_member_whose_version_is_unknown_is_passed_over_too():
    async def plot(world):
        lister = await Lister(world).has(2)
        with world.down(world.first):
            await lister.is_whole()
        assert lister.members == [world.first, world.second, world.third]

    await tell(plot, versions=(NEW, "3.6", NEW))


async def test_list_is_not_fixed_at_a_stale_revision():
    async def plot(world):
        await Lister(world, count_only=True).is_whole()  # Shows the proxy the latest revision.
        world.first.stale_reads = 1
        await Lister(world).is_whole()
        assert world.seen["retry: stale_reply"] == 1

    await tell(plot)


async def test_chunks_of_a_member_that_has_diverged_are_not_called_a_whole_list():
    async def plot(world):
        lister = await Lister(world).has(1)
        lister.writable = False
        first = world.first
        first.store, first.drift = world.etcd.store.copy(world.etcd.store.revision - 50), -50
        first.has_applied(world.etcd.index)
        assert await lister.ended is outcomes.REOPEN

    await tell(plot)


@pytest.mark.parametrize(("value_bytes", "state"), [(400_000, "serving"), (10, "slow")])
async def test_large_lists_excuse_the_delays_of_their_member(value_bytes, state):
    async def plot(world):
        for number in range(6):
            world.etcd.store.put(b"/k-%d" % number, bytes(value_bytes))
        with faults.being(world.etcd, world.first, "slow_disk"):
            until = world.loop.time() + 6
            while world.loop.time() < until:
                await asyncio.gather(*(Lister(world, limit=6).ended for _ in range(5)), asyncio.sleep(0.3))
            assert world.proxy._context.members.summary.endpoints[0].state == state

    await tell(plot, range(1))
