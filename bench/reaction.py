"""How soon the proxy gets past each fault, and what it adds to the wait for an election.

50 reads and 50 creates a second go through the proxy, whatever stalls, and one watch follows the creates.
The member that suffers is the first in `--endpoints`. Each strike comes at a random moment, and meets a fresh
proxy, since a proxy remembers who was sick.
"""

import asyncio
import contextlib
import random
import secrets
import time
from statistics import median

import click
import uvloop
from grpc.aio import AioRpcError

from bench.common import print_table
from etcd_retry_proxy._lab.faults import sickness
from tests.support import Etcd, acquainted
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tests.support.traffic import Traffic
from tools import toolchain

_PROMPT_SECONDS = 0.1
_SICK_SECONDS = 8


@contextlib.asynccontextmanager
async def _traffic(members, flags, **options):
    async with (
        Relay([member.url for member in members]) as relay,
        Proxy(relay.endpoints, *flags) as proxy,
        Etcd(proxy.url) as client,
    ):
        await acquainted(proxy)
        async with Traffic(client, f"/{secrets.token_hex(4)}/", rate=50, **options) as traffic:
            await asyncio.sleep(random.uniform(1, 1.5))
            yield traffic, relay


async def _first_commit(member, old_term):
    """When a write, of those sent straight to this member every 5 ms, is first acknowledged in a new term."""
    acknowledged = []

    async def write(client):
        with contextlib.suppress(AioRpcError):
            if (await client.put("/commit", timeout=0.3)).header.raft_term > old_term:
                acknowledged.append(time.monotonic())

    async with Etcd(member.url) as client, asyncio.timeout(30), asyncio.TaskGroup() as writes:
        while not acknowledged:
            writes.create_task(write(client))
            await asyncio.sleep(0.005)
    return acknowledged[0]


async def _election(cluster, fault, flags):
    """The traffic, the moment of the fault, and the moment of the next leader's first commit."""
    leader, followers = await cluster.leader(), await cluster.followers()
    term = (await leader.status()).raft_term
    async with _traffic([leader, *followers], flags) as (traffic, _):
        struck_at = time.monotonic()
        if fault == "freeze":
            leader.freeze()
        else:
            await (leader.kill() if fault == "kill" else cluster.partition(leader))
        committed_at = await _first_commit(followers[0], term)
        await traffic.goes_on()
        await asyncio.sleep(1)
        leader.start() if fault == "kill" else leader.thaw()
        await cluster.heal()
    return traffic, struck_at, committed_at


async def added_to_election(cluster, fault):
    """From the first commit until every call that had begun before it has ended, and its event has come."""
    traffic, _, committed_at = await _election(cluster, fault, ["--exactly-once"])
    return max(s.end for s in traffic.samples if s.start < committed_at) - committed_at, traffic


async def failing_creates(cluster, fault):
    """From the fault until the start of the last create that failed."""
    traffic, struck_at, _ = await _election(cluster, fault, [])
    return max((s.start for s in traffic.errors), default=struck_at) - struck_at, traffic


async def until_prompt(cluster, fault):
    """From the fault until the end of the last call or event that took over 100 ms."""
    leader, followers = await cluster.leader(), await cluster.followers()
    members = [leader, *followers] if fault in ("mtu", "dead-connection") else [*followers, leader]
    size = 4096 if fault == "mtu" else 1
    async with _traffic(members, ["--exactly-once"], value_bytes=size) as (traffic, relay):
        struck_at = time.monotonic()
        async with sickness(fault, members[0], [relay]):
            await asyncio.sleep(_SICK_SECONDS)
    late = [s.end for s in traffic.samples if s.end - s.start > _PROMPT_SECONDS]
    return max(late, default=struck_at) - struck_at, traffic


# name: the row's title, how it is measured, the fault, the target in seconds
CASES = {
    "kill": ("Leader killed: added to the election", added_to_election, "kill", 0.15),
    "freeze": ("Leader frozen: added to the election", added_to_election, "freeze", 0.15),
    "partition": ("Leader cut off: added to the election", added_to_election, "partition", 0.15),
    "creates": ("Leader cut off, default mode: creates fail for", failing_creates, "partition", 0.3),
    "starve": ("Follower starved of CPU: quick again after", until_prompt, "starve", 5),
    "slow-disk": ("Follower's disk slow: quick again after", until_prompt, "slow-disk", 5),
    "dead-connection": (
        "A connection dies in silence: quick again after",
        until_prompt,
        "dead-connection",
        3,
    ),
    "mtu": ("The path to the leader drops large packets: quick again after", until_prompt, "mtu", 5),
}


async def _measure(cases, strikes):
    rows = []
    async with Cluster(toolchain.path("etcd"), partitionable=True, slowable_disks=True) as cluster:
        for title, measure, fault, goal in map(CASES.get, cases):
            times, errors = [], 0
            for _ in range(strikes):
                seconds, traffic = await measure(cluster, fault)
                times.append(max(seconds, 0))
                errors += len(traffic.errors)
                await cluster.wait_healthy()
            click.echo(f"{title}: {' '.join(f'{each:.2f}' for each in times)}", err=True)
            rows.append([title, *(f"{each:.2f} s" for each in (median(times), max(times), goal)), errors])
    print_table(f"{strikes} strikes of each", ["Fault", "Median", "Worst", "Target", "Failed calls"], rows)


@click.command(help=__doc__)
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--strikes", type=click.IntRange(1), default=5, show_default=True)
def main(cases, strikes):
    uvloop.run(_measure(cases, strikes))


if __name__ == "__main__":
    main()
