"""How soon events flow again when the member behind many watches is frozen or cut off.

    python -m bench.watch_recovery [--watches 5000] [--streams 50] [--rounds 3]

The watches are on one key. Right after the fault, or after the election if the member led, that key is
written once on a surviving member. The times run from then until the first and the last watch has the event.
"""

import asyncio
import os
import statistics
import time
from functools import partial

# gRPC reads these on import. Its fork handlers can hang when a member is started.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import click
import uvloop

from bench.common import print_table
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import Etcd, Stream, eventually, reaches
from tests.support.cluster import Cluster
from tests.support.member import Member
from tests.support.proxy import Proxy
from tools import toolchain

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


@click.command(help=__doc__.splitlines()[0])
@click.option("--watches", type=click.IntRange(1), default=5000, show_default=True)
@click.option("--streams", type=click.IntRange(1), default=50, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(watches: int, streams: int, rounds: int) -> None:
    rows = []
    for case, pairs in uvloop.run(_measure(watches, streams, rounds)).items():
        first, last = zip(*pairs, strict=True)
        seconds = statistics.median(first), statistics.median(last), max(last)
        rows.append([case, *(f"{each:.2f} s" for each in seconds)])
    header = ["Member", "First watch, median", "Last watch, median", "Last watch, worst"]
    print_table(f"{watches} watches on {streams} streams, {rounds} rounds", header, rows)


if __name__ == "__main__":
    main()
