"""What many watch streams cost: CPU for each event, memory when they stop reading, and the time to resume.

python -m bench.watch_streams [--streams 5000] [--rounds 3] [--crowd 20000] [--only-crowd] [PROXY FLAGS]

The crowd's member leads and is killed, while a bystander reads and renews a lease through the same proxy. Its
direct counterpart dials a survivor at the moment of the kill, which is as quick as any client could be.
"""

import asyncio
import contextlib
import resource
import statistics
import time

import click
import uvloop

from bench.common import Front, print_table, target
from tests.support import STEADY_LEADER, Etcd, acquainted, eventually
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.watchers import Watchers
from tools import toolchain

_STALLED_WATCHERS = 100
_STALLED_WRITES, _STALLED_VALUE_BYTES = 200, 100_000
_STREAMS_PER_CONNECTION = 4


@contextlib.asynccontextmanager
async def _watched(cluster, flags, key, streams, **options):
    """A fresh proxy, whose watches go to a follower."""
    urls = [member.url for member in (*await cluster.followers(), await cluster.leader())]
    async with Proxy(urls, *flags) as proxy:
        await acquainted(proxy)
        async with Watchers(proxy.url, key, streams, **options) as watchers:
            await _each_has(watchers, 1)
            yield Front(proxy.url, proxy.process.pid), watchers


async def _each_has(watchers, messages):
    await eventually(lambda: watchers.fewest >= messages, 120, interval=0.01)


async def _cpu_per_event(cluster, writer, flags, streams):
    writes = 20
    async with _watched(cluster, flags, "/busy", streams) as (front, watchers):
        before = front.cpu_seconds()
        for written in range(1, writes + 1):
            await writer.put("/busy", bytes(1000))
            await _each_has(watchers, 1 + written)
        return (front.cpu_seconds() - before) / (writes * streams) * 1e6


async def _stalled_megabytes(cluster, writer, flags):
    """The peak while the watchers do not read, and the peak once they have read everything."""
    async with _watched(cluster, flags, "/stalled", _STALLED_WATCHERS, reading=False) as (front, watchers):
        async with Etcd(front.url) as other:
            prompt = other.watch()
            await prompt.create("/stalled")
            for _ in range(_STALLED_WRITES):
                written = await writer.put("/stalled", bytes(_STALLED_VALUE_BYTES))
                await prompt.events_until(written.header.revision)
        stalled = front.peak_megabytes()
        watchers.read_on()
        everything = _STALLED_WATCHERS * _STALLED_WRITES * _STALLED_VALUE_BYTES
        await eventually(lambda: watchers.fewest and watchers.bytes >= everything, 120)
        return stalled, front.peak_megabytes()


async def _resume_seconds(cluster, writer, flags, streams):
    """From the death of the streams' member until every stream has a write that was made right after it."""
    member = (await cluster.followers())[0]
    async with _watched(cluster, flags, "/resumed", streams) as (_, watchers):
        began = time.monotonic()
        await member.kill()
        await writer.put("/resumed")
        await _each_has(watchers, 2)
        seconds = time.monotonic() - began
    member.start()
    await cluster.wait_healthy()
    return seconds


async def _measure(streams, rounds, flags):
    async with (
        Cluster(toolchain.path("etcd"), flags=STEADY_LEADER) as cluster,
        Etcd((await cluster.leader()).url) as writer,
    ):
        cpu = [await _cpu_per_event(cluster, writer, flags, streams) for _ in range(rounds)]
        resumes = [await _resume_seconds(cluster, writer, flags, streams) for _ in range(rounds)]
        stalled, caught_up = await _stalled_megabytes(cluster, writer, flags)
    written = _STALLED_WRITES * _STALLED_VALUE_BYTES // 10**6
    rows = [
        (f"CPU for a 1 KB event on one of {streams} streams, median", f"{statistics.median(cpu):.1f} µs", ""),
        (f"{streams} streams resume after a kill, worst", f"{max(resumes):.2f} s", "2 s"),
        (f"Memory while {_STALLED_WATCHERS} watchers ignore {written} MB", f"{stalled:.0f} MB", "200 MB"),
        ("Memory while they then catch up", f"{caught_up:.0f} MB", "200 MB"),
    ]
    print_table(f"Watch streams, {rounds} rounds", ["", "Measured", "Target"], rows)


async def _gather_crowd(stack, url, streams, start_revision):
    connections = range(max(streams // _STREAMS_PER_CONNECTION, 1))
    crowd = [
        Watchers(url, "/crowd", _STREAMS_PER_CONNECTION, start_revision=start_revision) for _ in connections
    ]
    for first in range(0, len(crowd), 100):
        await asyncio.gather(*map(stack.enter_async_context, crowd[first : first + 100]))
    return crowd


async def _all_have(crowd, messages):
    for watchers in crowd:
        if watchers.fewest < messages:
            await _each_has(watchers, messages)


async def _first_write(survivors):
    """Returns when the election ended, once the new leader has written the crowd's key."""

    async def leader():
        for member in survivors:
            if (await member.status()).leader == member.id:
                return member
        return None

    member = await eventually(leader, 60, interval=0.02)
    elected_at = time.monotonic()
    async with Etcd(member.url) as writer:
        await writer.put("/crowd", timeout=60)
    return elected_at


async def _keep_asking(ask, spans):
    while True:
        spans.append([time.monotonic(), None])
        if not await ask():
            raise click.ClickException("the bystander's lease was lost")
        spans[-1][1] = time.monotonic()
        await asyncio.sleep(0.05)


async def _crowd_directly(cluster, streams):
    leader, survivors = await cluster.leader(), await cluster.followers()
    start = (await leader.status()).header.revision + 1
    async with contextlib.AsyncExitStack() as stack:
        await _all_have(await _gather_crowd(stack, leader.url, streams, start), 1)
        began = time.monotonic()
        await leader.kill()
        writing = asyncio.create_task(_first_write(survivors))
        await _all_have(await _gather_crowd(stack, survivors[0].url, streams, start), 2)
        seconds = time.monotonic() - began
        await writing
    leader.start()
    await cluster.wait_healthy()
    return seconds


async def _crowd_through_proxy(cluster, streams, flags):
    """The seconds until all are back, the longest read and renewal past the election, and the moves."""
    leader, survivors = await cluster.leader(), await cluster.followers()
    start = (await leader.status()).header.revision + 1
    async with contextlib.AsyncExitStack() as stack:
        proxy = await stack.enter_async_context(Proxy([leader.url, *(m.url for m in survivors)], *flags))
        await acquainted(proxy)
        crowd = await _gather_crowd(stack, proxy.url, streams, start)
        await _all_have(crowd, 1)
        client = await stack.enter_async_context(Etcd(proxy.url))
        lease, renewals, reads, renewed = await client.grant(5), client.keepalive(), [], []
        asking = asyncio.gather(
            _keep_asking(lambda: client.get("/bystander"), reads),
            _keep_asking(lambda: renewals.renew(lease), renewed),
        )
        await asyncio.sleep(1)
        moved_before = await proxy.metric("stream_resumes_total", method="Watch/Watch")
        began = time.monotonic()
        await leader.kill()
        elected_at = await _first_write(survivors)
        await _all_have(crowd, 2)
        seconds = time.monotonic() - began
        await asyncio.wait([asking], timeout=2)
        moves = await proxy.metric("stream_resumes_total", method="Watch/Watch") - moved_before
        waits = [
            max((end or time.monotonic()) - max(sent, elected_at) for sent, end in spans)
            for spans in (reads, renewed)
        ]
        asking.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asking
    leader.start()
    await cluster.wait_healthy()
    return seconds, *waits, moves / (len(crowd) * _STREAMS_PER_CONNECTION)


async def _measure_crowd(streams, rounds, flags):
    rows = []
    async with Cluster(toolchain.path("etcd")) as cluster:
        for _ in range(rounds):
            direct = await _crowd_directly(cluster, streams)
            seconds, read, renewal, moves = await _crowd_through_proxy(cluster, streams, flags)
            goals = ((seconds / direct, 2), (read, 1), (renewal, 1), (moves, 1))
            rows.append([f"{direct:.2f}", f"{seconds:.2f}", *(target(*goal, at_most=True) for goal in goals)])
    header = ["All back, direct (s)", "Through the proxy (s)", "Ratio (at most 2)"]
    header += ["Read past the election (s, at most 1)", "Renewal (s, at most 1)", "Moves per stream (1)"]
    print_table(f"The leader dies under {streams} watch streams", header, rows)


@click.command(help=__doc__.splitlines()[0], context_settings={"ignore_unknown_options": True})
@click.option("--streams", type=click.IntRange(1), default=5000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--crowd", type=click.IntRange(1), default=20_000, show_default=True)
@click.option("--only-crowd", is_flag=True)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(streams, rounds, crowd, only_crowd, flags):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if not only_crowd:
        uvloop.run(_measure(streams, rounds, flags))
    uvloop.run(_measure_crowd(crowd, rounds, flags))


if __name__ == "__main__":
    main()
