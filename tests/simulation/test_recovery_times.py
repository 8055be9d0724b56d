"""How soon a watch recovers from each fault, and when it must stay where it is.

The clock is virtual, so these times are the proxy's own waits, with no noise from the machine.
"""

import asyncio

import pytest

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
