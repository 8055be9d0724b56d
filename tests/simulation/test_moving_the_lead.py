"""When three proxies with --move-leader move the lead, and when they must not.

`tests/etcd/planned` shows that real members behave as `Moving.serve` has them.
"""

import asyncio
from itertools import pairwise

import pytest

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.store import refusal
from tests.simulation.world import World

_WRITE = pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=b"/a"))])


class Moving(World):
    patience_seconds = 2000

    def __init__(self, seed, plot):
        super().__init__(seed)
        self._plot, self.moves, self.reported, self.defragmenting = plot, [], 0, None

    def set_up(self):
        self._serve, self.etcd.serve = self.etcd.serve, self.serve
        for _ in range(3):
            self.add_sidecar(move_leader=True)

    def serve(self, call):
        etcd, member = self.etcd, call.member
        if call.method == "MoveLeader":
            self._move(call)
        elif member is self.defragmenting and call.method in ("Status", "Range"):
            etcd.when(lambda: member is not self.defragmenting, lambda: self._serve(call))
        elif member.slow_disk and call.method == "Status" and self.rng.random() < 0.7:
            # It waits for a commit of the database, which is two syncs.
            self.loop.call_later(self.rng.uniform(0, 0.6), self._serve, call)
        else:
            self._serve(call)

    def _move(self, call):
        if call.member is not self.etcd.leader:
            call.reply(refusal(Code.FAILED_PRECONDITION, "not leader"))
            return
        heir_id = pb.MemberRequest.FromString(call.request).id
        self.moves.append(self.loop.time())
        self.etcd.hand_to(next(member for member in self.etcd.members if member.id == heir_id))
        call.reply(b"")

    def emitted(self, sidecar, record):
        super().emitted(sidecar, record)
        self.reported += isinstance(record, records.LeaderMoved)

    async def story(self):
        self.etcd.election_seconds = 2
        await asyncio.sleep(1)
        writing = asyncio.create_task(self._write())
        await asyncio.sleep(self.rng.uniform(3, 4))
        await self._plot(self)
        writing.cancel()

    async def _write(self):
        while True:
            if self.etcd.leads():
                self.etcd.store.apply(_WRITE)
            await asyncio.sleep(0.1)

    async def defragment(self, member, seconds):
        """Returns for how long it led meanwhile."""
        began, self.defragmenting = self.loop.time(), member
        await self.until(lambda: self.etcd.leader is not member, seconds)
        led = self.loop.time() - began
        await asyncio.sleep(seconds - led)
        self.defragmenting = None
        self.etcd.changed()
        return led


async def tell(plot, seeds=range(2)):
    worlds = [await asyncio.to_thread(Moving(seed, plot).run) for seed in seeds]
    assert [world.violations for world in worlds] == [[] for _ in seeds]
    assert all(world.reported == len(world.moves) for world in worlds)
    return [world.moves for world in worlds]


async def test_a_defragmenting_leader_loses_the_lead_within_two_seconds_as_each_member_takes_its_turn():
    async def plot(world):
        for member in world.etcd.members:
            assert await world.defragment(member, 8) < 2

    assert all(1 <= len(moves) <= 3 for moves in await tell(plot))


async def test_a_leader_with_a_slow_disk_loses_the_lead_within_six_seconds_and_once():
    async def plot(world):
        leader = world.etcd.leader
        with faults.being(world.etcd, leader, "slow_disk"):
            assert await world.until(lambda: world.etcd.leader is not leader, 6)
            await asyncio.sleep(8)

    assert [len(moves) for moves in await tell(plot)] == [1, 1]


async def every_disk_is_slow(world):
    for member in world.etcd.members:
        member.slow_disk = True
    await asyncio.sleep(15)


async def a_proxy_is_starved(world):
    for _ in range(12):
        await world.sidecars[0].pause(world.rng.choice([0.2, 0.5, 2]))
        await asyncio.sleep(0.05)


async def the_leader_is_out_of_the_proxies_reach_and_then_gets_all_that_they_sent(world):
    leader, serve, held = world.etcd.leader, world.serve, []
    world.etcd.serve = lambda call: held.append(call) if call.member is leader else serve(call)
    await asyncio.sleep(6)
    world.etcd.serve = serve
    for call in held:
        serve(call)
    await asyncio.sleep(3)


async def a_follower_defragments(world):
    await world.defragment(next(it for it in world.etcd.members if it is not world.etcd.leader), 6)


@pytest.mark.parametrize(
    "trouble",
    [
        every_disk_is_slow,
        a_proxy_is_starved,
        the_leader_is_out_of_the_proxies_reach_and_then_gets_all_that_they_sent,
        a_follower_defragments,
    ],
)
async def test_the_lead_stays(trouble):
    assert await tell(trouble) == [[], []]


async def test_trouble_that_follows_the_lead_moves_it_ever_more_rarely():
    async def plot(world):
        for _ in range(900):
            world.defragmenting = world.etcd.leader
            world.etcd.changed()
            await asyncio.sleep(0.1)
        world.defragmenting = None
        world.etcd.changed()

    (moves,) = await tell(plot, seeds=[0])
    waits = [later - earlier for earlier, later in pairwise(moves)]
    assert len(waits) >= 4
    assert all(wait >= 2 ** (number + 1) for number, wait in enumerate(waits))
