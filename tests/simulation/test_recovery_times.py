"""How soon a watch recovers from each fault, and when it must stay where it is.

The clock is virtual, so these times are the proxy's own waits, with no noise from the machine.
"""

import asyncio
import itertools

import pytest

from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.stream_users import Watcher
from tests.simulation.world import World

SEEDS = range(4)
_WRITE = pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=b"/a"))])


class Watching(World):
    """A watch on the first member, while another client writes to etcd directly, 20 times a second."""

    patience_seconds = 200

    def __init__(self, seed, plot, *, first_leads):
        super().__init__(seed)
        self._plot, self._first_leads = plot, first_leads

    async def story(self):
        etcd = self.etcd
        etcd.election_seconds, self.network.latency = 1, 0.0005
        self.first = etcd.members[0]
        etcd.hand_to(self.first if self._first_leads else self.rng.choice(etcd.members[1:]))
        await asyncio.sleep(1)
        self.watcher, self.written_at = Watcher(self), {}
        await self.watcher.request(create={"key": b"/a"})
        writing = asyncio.create_task(self._write())
        await asyncio.sleep(self.rng.uniform(1, 2))
        assert self.carriers == [self.first]
        await self._plot(self)
        writing.cancel()
        await self.watcher.close()

    async def _write(self):
        while True:
            if self.etcd.leads():
                self.write()
            await asyncio.sleep(0.05)

    def write(self):
        self.etcd.store.apply(_WRITE)
        self.written_at[self.etcd.store.revision] = self.loop.time()
        return self.etcd.store.revision

    @property
    def carriers(self):
        """Each member that the watch has been on."""
        return [stream.member for stream in self.watcher.upstreams]

    async def seconds_until_prompt(self, seconds):
        """Watch for that long. Returns when the last event came that had taken over 100 ms."""
        began = self.loop.time()
        await asyncio.sleep(seconds)
        now, arrived_at = self.loop.time(), self.watcher.arrived_at
        times = [(at, arrived_at.get(revision, now)) for revision, at in self.written_at.items()]
        return max(arrival for at, arrival in times if arrival - at > 0.1) - began


async def tell(plot, *, first_leads=False, seeds=SEEDS):
    for seed in seeds:
        world = await asyncio.to_thread(Watching(seed, plot, first_leads=first_leads).run)
        assert world.violations == [], f"seed {seed}"


def sick(world, fault, member):
    etcd = world.etcd
    return faults.starved(etcd, member) if fault == "starved" else faults.being(etcd, member, fault)


@pytest.mark.parametrize("fault", ["starved", "slow_disk"])
async def test_a_watch_leaves_a_slow_member_within_five_seconds(fault):
    async def plot(world):
        with sick(world, fault, world.first):
            assert await world.seconds_until_prompt(8) < 5

    await tell(plot)


async def test_a_watch_leaves_a_dead_connection_within_three_seconds():
    async def plot(world):
        world.watcher.upstreams[0].link.dead = True
        assert await world.seconds_until_prompt(5) < 3

    await tell(plot)


async def test_a_watch_leaves_a_path_that_drops_its_events():
    async def plot(world):
        world.first.path_bytes = 1024
        world.etcd.store.apply(pb.TxnRequest(success=[pb.Op(put={"key": b"/a", "value": bytes(4096)})]))
        assert await world.seconds_until_prompt(8) < 3
        assert world.carriers[-1] is not world.first

    await tell(plot)


@pytest.mark.parametrize("fault", ["dead", "frozen", "isolated"])
async def test_a_watch_has_the_first_commit_of_a_new_leader_within_150_ms(fault):
    async def plot(world):
        if fault == "dead":
            for link in world.network.links_to(world.first):
                link.cut()
        with faults.being(world.etcd, world.first, fault):
            assert await world.until(world.etcd.leads, 5, step=0.002)
            revision = world.write()
            await asyncio.sleep(0.15)
            assert revision in world.watcher.arrived_at

    await tell(plot, first_leads=True)


@pytest.mark.parametrize("fault", ["starved", "frozen"])
async def test_a_watch_does_not_flap_with_its_member(fault):
    async def plot(world):
        for _ in range(3):
            with sick(world, fault, world.first):
                await asyncio.sleep(4)
            await asyncio.sleep(7)
        assert len(world.carriers) == 2

    await tell(plot, seeds=SEEDS[:1])


async def test_a_watch_stays_when_every_member_is_slow_and_when_it_is_quiet():
    async def plot(world):
        for member in world.etcd.members:
            member.slow_disk = True
        quiet = Watcher(world)
        await quiet.request(create={"key": b"/unwritten"})
        await asyncio.sleep(10)
        assert len(world.carriers) == len(quiet.upstreams) == 1
        await quiet.close()

    await tell(plot, seeds=SEEDS[:2])


async def test_a_watch_that_nobody_can_resume_stays_on_a_frozen_member_for_half_a_minute():
    async def plot(world):
        quiet = Watcher(world)
        await quiet.request(create={"key": b"/unwritten"})
        with faults.being(world.etcd, world.first, "frozen"):
            await asyncio.sleep(0.3)
            world.etcd.store.compact()
            await asyncio.sleep(29)
            assert len(quiet.upstreams) == 1
            assert await world.until(lambda: len(quiet.upstreams) == 2, 6)
        await quiet.close()

    await tell(plot, seeds=SEEDS[:1])


async def test_a_crowd_moves_once_and_in_batches_though_its_member_still_seems_alive():
    async def plot(world):
        crowd = [Watcher(world) for _ in range(300)]
        await asyncio.gather(*(watcher.request(create={"key": b"/unwritten"}) for watcher in crowd))
        with faults.being(world.etcd, world.first, "dead"):
            for watcher in crowd:
                watcher.upstreams[0].end(RpcError(Failure(Code.UNAVAILABLE, "the connection broke")))
            await asyncio.sleep(0.1)
            assert {len(watcher.upstreams) for watcher in crowd} == {2}
            second = crowd[0].upstreams[1].member
            assert second is not world.first
        await asyncio.sleep(3)

        for link in world.network.links_to(second):
            link.cut()
        moved = [0]
        for _ in range(100):
            await asyncio.sleep(0)
            moved.append(sum(len(watcher.upstreams) == 3 for watcher in crowd))
        assert moved[-1] == len(crowd)
        assert max(after - before for before, after in itertools.pairwise(moved)) <= 64
        await asyncio.gather(*(watcher.close() for watcher in crowd))

    await tell(plot, seeds=SEEDS[:2])
