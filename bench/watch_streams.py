"""What many watch streams cost: CPU for each event, memory when they stop reading, and the time to resume.

python -m bench.watch_streams [--streams 5000] [--rounds 3] [PROXY FLAGS]
"""

import contextlib
import statistics
import time

import click
import uvloop

from bench.common import Front, print_table
from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.proxy import Proxy
from tests.support import STEADY_LEADER, Etcd, acquainted, eventually
from tests.support.watchers import Watchers
from tools import toolchain

_STALLED_WATCHERS = 100
_STALLED_WRITES, _STALLED_VALUE_BYTES = 200, 100_000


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


@click.command(help=__doc__.splitlines()[0], context_settings={"ignore_unknown_options": True})
@click.option("--streams", type=click.IntRange(1), default=5000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(streams, rounds, flags):
    uvloop.run(_measure(streams, rounds, flags))


if __name__ == "__main__":
    main()
