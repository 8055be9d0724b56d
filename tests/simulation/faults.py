"""Faults that pass. Each undoes itself, and they may overlap. Chance picks any argument left out."""

import asyncio
import contextlib
import math

from etcd_retry_proxy._core.rpc import Code
from tests.simulation.network import Trap
from tests.simulation.store import refusal


def name_of(fault):
    return fault.__name__.replace("_", "-")


def _victim(etcd):
    return etcd.leader if etcd.leader and etcd.rng.random() < 0.75 else etcd.rng.choice(etcd.members)


def a_while(rng):
    return round(rng.choice([0.1, 0.1, 0.3, 0.3, 1, 3]) * rng.uniform(0.5, 1), 2)


def a_long_while(rng):
    """The proxy takes some seconds to judge a gray fault."""
    return round(rng.uniform(0.5, 5), 1)


@contextlib.contextmanager
def being(etcd, member, state):
    etcd.log("{} is {}", member, state)
    setattr(member, state, True)
    etcd.changed()
    yield
    etcd.log("{} is no longer {}", member, state)
    setattr(member, state, False)
    etcd.changed()


async def _be(etcd, state, member, seconds):
    with being(etcd, member or _victim(etcd), state):
        await asyncio.sleep(seconds or a_while(etcd.rng))


async def _die(etcd, network, member, seconds, error=None):
    network.hang_up(member, error)
    await _be(etcd, "dead", member, seconds)


async def handover(etcd, network):
    etcd.handing_over = True
    await asyncio.sleep(etcd.rng.uniform(0, 0.1))
    etcd.handing_over = False
    heirs = [member for member in etcd.members if member is not etcd.leader and etcd.in_touch(member)]
    if heirs:
        etcd.hand_to(etcd.rng.choice(heirs))


async def freeze(etcd, network, member=None, seconds=None):
    await _be(etcd, "frozen", member, seconds)


async def partition(etcd, network, member=None, seconds=None):
    await _be(etcd, "isolated", member, seconds)


async def overload(etcd, network, member=None, seconds=None):
    await _be(etcd, "overloaded", member, seconds)


async def lag(etcd, network, member=None, seconds=None):
    await _be(etcd, "lagging", member, seconds)


async def kill(etcd, network, member=None, seconds=None):
    await _die(etcd, network, member or _victim(etcd), seconds)


async def outage(etcd, network, seconds=None):
    victims = etcd.rng.sample(etcd.members, len(etcd.members) // 2 + 1)
    seconds = seconds or a_while(etcd.rng)
    await asyncio.gather(*(_die(etcd, network, m, seconds * etcd.rng.uniform(0.5, 1)) for m in victims))


async def restart(etcd, network, member=None, seconds=None):
    member = member or _victim(etcd)
    with being(etcd, member, "closing"):
        for link in network.links_to(member):
            link.go_away()
        await asyncio.sleep(etcd.rng.uniform(0, 0.1))
        if member is etcd.leader:
            await handover(etcd, network)
    await _die(etcd, network, member, seconds, refusal(Code.UNAVAILABLE, "server stopped"))


async def lost_reply(etcd, network, seconds=None):
    network.traps.append(Trap(seconds or a_while(etcd.rng), lose_reply=True, cut=etcd.rng.random() < 0.7))


async def lost_request(etcd, network, seconds=None):
    network.traps.append(Trap(seconds or a_while(etcd.rng), drop_request=True, cut=etcd.rng.random() < 0.7))


async def late_delivery(etcd, network, seconds=None):
    # A short delay lands the request among the proxy's first steps to settle it.
    delay = etcd.rng.choice([seconds or a_while(etcd.rng), etcd.rng.uniform(0, 0.1)])
    network.traps.append(Trap(delay, cut=etcd.rng.random() < 0.7))


@contextlib.contextmanager
def starved(etcd, member):
    """It runs for 30 ms and stops for 400 ms, over and over."""

    def turn(frozen):
        nonlocal timer
        member.frozen = frozen
        etcd.changed()
        timer = etcd.loop.call_later(0.4 if frozen else 0.03, turn, not frozen)

    etcd.log("{} is starved", member)
    timer = None
    turn(True)
    yield
    timer.cancel()
    member.frozen = False
    etcd.changed()


async def starvation(etcd, network, member=None, seconds=None):
    with starved(etcd, member or etcd.rng.choice(etcd.members)):
        await asyncio.sleep(seconds or a_long_while(etcd.rng))


async def slow_disk(etcd, network, member=None, seconds=None):
    await _be(etcd, "slow_disk", member or etcd.rng.choice(etcd.members), seconds or a_long_while(etcd.rng))


async def dead_connection(etcd, network, seconds=None):
    links = [link for link in network.links if not link.closed]
    if links := [link for link in links if any(call.tag for call in link.calls)] or links:
        link = etcd.rng.choice(links)
        etcd.log("a connection to {} dies", link.member)
        link.dead = True
        await asyncio.sleep(seconds or a_long_while(etcd.rng))
        link.cut()


async def narrow_path(etcd, network, member=None, seconds=None):
    member = member or _victim(etcd)
    etcd.log("the path to {} drops large messages", member)
    member.path_bytes = 1024
    await asyncio.sleep(seconds or a_long_while(etcd.rng))
    member.path_bytes = math.inf
    for link in network.links_to(member):
        if link.dead:
            link.cut()


async def compaction(etcd, network):
    for _ in range(10):
        etcd.store.compact()
        await asyncio.sleep(0.05)


async def lease_expiry(etcd, network):
    for lease in sorted(etcd.store.leases):
        etcd.store.revoke(lease)


async def no_space(etcd, network):
    etcd.full = True


PASSING = (
    handover,
    freeze,
    partition,
    overload,
    lag,
    kill,
    outage,
    restart,
    lost_reply,
    lost_request,
    late_delivery,
)
GRAY = (starvation, slow_disk, dead_connection, narrow_path)
DESTROYING_PROOF = (compaction, lease_expiry, no_space)
"""After these, even a write with a receipt may end as unknown."""
