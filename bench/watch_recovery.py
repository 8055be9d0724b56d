"""How soon events flow again when the member behind the watches fails, or is sick but not dead.

    python -m bench.watch_recovery [--watches 5000] [--streams 50] [--rounds 3] [--only many|one]

In the first table, many watches are on one key. Right after the fault, or after the election if the member
led, that key is written once on a surviving member. The times run from then until the first and the last
watch has the event.

In the second, one watch follows a key that is written directly 100 times a second. After a leader's fault,
the time runs from the acknowledgement of the new leader's first write until the watch has it. After another
fault, it runs from the fault until the last event that took over 100 ms.
"""

import asyncio
import contextlib
import os
import random
import statistics
import time
from functools import partial

# gRPC reads these on import. Its fork handlers can hang when a member is started.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import click
import grpc
import uvloop

from bench.common import print_table
from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.member import Member
from etcd_retry_proxy._lab.proxy import Proxy
from etcd_retry_proxy._lab.relay import Relay
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import Etcd, Stream, acquainted, eventually, reaches
from tools import toolchain

TARGET_SECONDS = 3.0
ELECTION_TARGET_SECONDS = 0.15
_PROMPT_SECONDS = 0.1
_SICK_SECONDS = 4.5
_KEY = b"/watched"
_WATCHERS = "etcd_debugging_mvcc_watcher_total"


class Watches:
    def __init__(self, count: int) -> None:
        self._count = count
        self._arrivals: asyncio.Queue[tuple[float, pb.WatchResponse]] = asyncio.Queue()
        self.readers: list[asyncio.Task[None]] = []

    async def open(self, client: Etcd, streams: int) -> None:
        start = (await client.get(_KEY)).header.revision + 1
        for index in range(streams):
            stream = client.watch()
            for _ in range(index, self._count, streams):
                await stream.create(_KEY, start_revision=start)
            self.readers.append(asyncio.create_task(self._read(stream)))

    async def time_a_write(self, member: Member) -> tuple[float, float]:
        began = time.monotonic()
        reply = await member.call("KV/Put", pb.PutRequest(key=_KEY))
        revision = pb.Reply.FromString(reply).header.revision
        async with asyncio.timeout(60):
            arrivals = [await self._arrivals.get() for _ in range(self._count)]
        if any([event.kv.mod_revision for event in r.events] != [revision] for _, r in arrivals):
            raise click.ClickException("a watch got something other than the one new event")
        return arrivals[0][0] - began, arrivals[-1][0] - began

    async def _read(self, stream: Stream) -> None:
        while True:
            response = pb.WatchResponse.FromString(await stream.call.read())
            self._arrivals.put_nowait((time.monotonic(), response))


async def _carrier(cluster: Cluster, count: int) -> Member:
    """The member with all the watches, once the others have none."""

    async def find() -> Member | None:
        counts = [await member.metric(_WATCHERS) for member in cluster.members]
        return cluster.members[counts.index(count)] if sum(counts) == max(counts) == count else None

    return await eventually(find)


async def _new_leader(survivors: list[Member]) -> Member | None:
    for member in survivors:
        if (await member.status()).leader == member.id:
            return member
    return None


async def _measure(count: int, streams: int, rounds: int) -> dict[str, list[tuple[float, float]]]:
    times: dict[str, list[tuple[float, float]]] = {}
    async with (
        Cluster(toolchain.path("etcd"), partitionable=True) as cluster,
        Proxy(cluster.endpoints) as proxy,
        Etcd(proxy.url) as client,
    ):
        await reaches(proxy, "usable_members", len(cluster.members))
        watches = Watches(count)
        await watches.open(client, streams)
        times["no fault"] = [await watches.time_a_write(await cluster.leader()) for _ in range(rounds)]
        cases = [(role, fault) for role in ("follower", "leader") for fault in ("frozen", "cut off")]
        for role, fault in cases * rounds:
            member = await _carrier(cluster, count)
            survivors = [other for other in cluster.members if other is not member]
            await cluster.move_leader(member if role == "leader" else survivors[0])
            await asyncio.sleep(1)  # A change of leader makes the proxy probe faster for a moment.
            if fault == "frozen":
                member.freeze()
            else:
                await cluster.partition(member)
            leader = await eventually(partial(_new_leader, survivors), interval=0.02)
            times.setdefault(f"{role} {fault}", []).append(await watches.time_a_write(leader))
            member.thaw()
            await cluster.heal()
            await reaches(proxy, "usable_members", len(cluster.members))
        for reader in watches.readers:
            reader.cancel()
    return times


class Followed:
    """When each write of a steady series was acknowledged, and when a watch had it."""

    def __init__(self) -> None:
        self.written: dict[int, tuple[float, int]] = {}
        """By revision, the time and the term."""
        self.arrived_at: dict[int, float] = {}

    @contextlib.asynccontextmanager
    async def running(self, stream: Stream, writer: Etcd):
        tasks = {asyncio.create_task(self._read(stream))}

        async def keep_writing() -> None:
            # No write waits for the one before, which an election may have lost.
            while True:
                tasks.add(asyncio.create_task(self._write(writer)))
                await asyncio.sleep(0.01)

        tasks.add(asyncio.create_task(keep_writing()))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def after_election(self, old_term: int) -> float:
        first = await eventually(
            lambda: min((rev for rev, (_, term) in self.written.items() if term > old_term), default=None)
        )
        await eventually(lambda: first in self.arrived_at)
        return max(self.arrived_at[first] - self.written[first][0], 0)

    async def until_prompt(self) -> float:
        began = time.monotonic()
        await asyncio.sleep(_SICK_SECONDS)
        now = time.monotonic()
        times = [(at, self.arrived_at.get(revision, now)) for revision, (at, _) in self.written.items()]
        return max((came for at, came in times if came - at > _PROMPT_SECONDS), default=began) - began

    async def _write(self, writer: Etcd) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            header = (await writer.put(_KEY, timeout=0.5)).header
            self.written[header.revision] = time.monotonic(), header.raft_term

    async def _read(self, stream: Stream) -> None:
        while response := await stream.receive(None):
            self.arrived_at |= {event.kv.mod_revision: time.monotonic() for event in response.events}


async def _one_watch(cluster: Cluster, case: str) -> float:
    """A fresh proxy for each fault, since a proxy remembers which member was sick."""
    leader, followers = await cluster.leader(), await cluster.followers()
    members = [leader, *followers] if case.startswith("leader") else [*followers, leader]
    victim, followed = members[0], Followed()
    async with (
        Relay([member.url for member in members]) as relay,
        Proxy(relay.endpoints) as proxy,
        Etcd(proxy.url) as client,
        Etcd(members[-1].url) as writer,
    ):
        await acquainted(proxy)
        stream, create = client.watch(), relay.count(_KEY)
        term = (await stream.create(_KEY)).header.raft_term
        async with followed.running(stream, writer):
            await asyncio.sleep(random.uniform(1, 1.5))
            with contextlib.ExitStack() as fault:
                match case:
                    case "leader killed":
                        await victim.kill()
                        fault.callback(victim.start)
                    case "leader frozen":
                        victim.freeze()
                        fault.callback(victim.thaw)
                    case "leader cut off":
                        await cluster.partition(victim)
                    case "follower starved":
                        fault.enter_context(victim.starved())
                    case "follower's disk slow":
                        fault.enter_context(victim.slow_disk())
                    case "connection dead":
                        create.silence()
                seconds = await (
                    followed.after_election(term) if victim is leader else followed.until_prompt()
                )
    await cluster.heal()
    await cluster.wait_healthy()
    return seconds


async def _measure_one_watch(rounds: int) -> list[tuple[str, ...]]:
    targets = {
        **dict.fromkeys(("leader killed", "leader frozen", "leader cut off"), ELECTION_TARGET_SECONDS),
        **dict.fromkeys(("follower starved", "follower's disk slow", "connection dead"), TARGET_SECONDS),
    }
    rows = []
    async with Cluster(toolchain.path("etcd"), partitionable=True, slowable_disks=True) as cluster:
        for case, target in targets.items():
            times = [await _one_watch(cluster, case) for _ in range(rounds)]
            rows.append((case, *(f"{each:.2f} s" for each in (statistics.median(times), max(times), target))))
    return rows


@click.command(help=__doc__.splitlines()[0])
@click.option("--watches", type=click.IntRange(1), default=5000, show_default=True)
@click.option("--streams", type=click.IntRange(1), default=50, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--only", type=click.Choice(["many", "one"]), help="Make only the table for many watches, or for one."
)
def main(watches: int, streams: int, rounds: int, only: str | None) -> None:
    uvloop.run(_report(watches, streams, rounds, only))


async def _report(watches: int, streams: int, rounds: int, only: str | None) -> None:
    if only != "one":
        _print_many(await _measure(watches, streams, rounds), watches, streams, rounds)
    if only != "many":
        rows = await _measure_one_watch(rounds)
        print_table(f"One watch, {rounds} rounds", ["Fault", "Median", "Worst", "Target"], rows)


def _print_many(times: dict[str, list[tuple[float, float]]], watches: int, streams: int, rounds: int) -> None:
    click.echo(f"{watches} watches on {streams} streams, etcd {toolchain.etcd_version()}, {rounds} rounds")
    click.echo(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}\n")
    click.echo("| Member | First watch, median | Last watch, median | Last watch, worst |\n|---|---|---|---|")
    for case, pairs in times.items():
        first, last = zip(*pairs, strict=True)
        seconds = statistics.median(first), statistics.median(last), max(last)
        click.echo(f"| {case} | {' | '.join(f'{each:.2f} s' for each in seconds)} |")
    worst = max(last for pairs in times.values() for _, last in pairs)
    click.echo(f"\nThe target of {TARGET_SECONDS:g} s is {'met' if worst <= TARGET_SECONDS else 'missed'}.")


if __name__ == "__main__":
    main()
