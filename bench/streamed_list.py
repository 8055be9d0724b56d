"""RangeStream on etcd 3.7: its rate and memory, and how long it pauses when its member fails.

python -m bench.streamed_list [rates] [pauses] [--against FOLDER]

`--against` names a folder with another version of the package `etcd_retry_proxy`, to compare rates with.
"""

import argparse
import asyncio
import contextlib
import time
from itertools import pairwise
from statistics import median

from bench.common import front, print_table, target
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.retry.methods import RANGE_STREAM
from etcd_retry_proxy._transport.native import dial
from tests.support import Etcd, get_op, put_op, reaches
from tests.support.cluster import Cluster
from tools import toolchain

# prefix: (keys, bytes in a value, lists in a round)
SHAPES = {
    "/large/": (600, 100_000, 1),
    "/usual/": (30_000, 2_000, 1),
    "/tiny/": (100_000, 20, 1),
    "/few/": (5, 2_000, 100),
}
ROUNDS = 20
STALL_SECONDS = 2


class Reader:
    """Keeps no chunk. `after_two_chunks` is given the stream."""

    def __init__(self, link, prefix, after_two_chunks=None):
        self.size, self.times = 0, []
        self.ended = asyncio.get_running_loop().create_future()
        self._after_two_chunks = after_two_chunks
        self._stream = link.stream(RANGE_STREAM.path, (), None, self)
        self._stream.send(get_op(prefix, prefix=True).range.SerializeToString())
        self._stream.half_close()

    def on_message(self, chunk):
        self.size += len(chunk)
        self.times.append(time.perf_counter())
        if len(self.times) == 2 and self._after_two_chunks:
            self._after_two_chunks(self._stream)

    def on_writable(self):
        pass

    def on_end(self, failure):
        self.ended.set_result(failure)


@contextlib.asynccontextmanager
async def linked(url):
    link = dial(parse_endpoint(url))
    await link.connect(10)
    try:
        yield link
    finally:
        await link.close()


async def read(link, prefix, after_two_chunks=None):
    reader = Reader(link, prefix, after_two_chunks)
    failure = await asyncio.wait_for(asyncio.shield(reader.ended), 60)
    keys, value_bytes, _ = SHAPES[prefix]
    assert failure is None, failure
    assert reader.size > keys * value_bytes
    return reader


async def fill(cluster, prefixes):
    async with Etcd(cluster.urls[0]) as direct:
        for prefix in prefixes:
            keys, value_bytes, _ = SHAPES[prefix]
            step = min(128, 1_000_000 // value_bytes)
            for first in range(0, keys, step):
                numbers = range(first, min(first + step, keys))
                await direct.txn(success=[put_op(f"{prefix}{n:06}", bytes(value_bytes)) for n in numbers])


def stall(stream):
    stream.pause()
    asyncio.get_running_loop().call_later(STALL_SECONDS, stream.resume)


async def rates(against):
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(Cluster(toolchain.path("etcd-3.7"), 1))
        await fill(cluster, SHAPES)
        ours = await stack.enter_async_context(front("proxy", cluster))
        other = await stack.enter_async_context(
            front("proxy" if against else "direct", cluster, source=against)
        )
        links = {side: await stack.enter_async_context(linked(side.url)) for side in (ours, other)}
        at_rest, rows = {side: side.megabytes() for side in links}, []
        for prefix, (keys, value_bytes, lists) in SHAPES.items():
            seconds = {side: [] for side in links}
            cpu = {side: side.cpu_seconds() for side in links}
            for turn in range(ROUNDS):
                for side in (ours, other) if turn % 2 else (other, ours):
                    began = time.perf_counter()
                    for _ in range(lists):
                        await read(links[side], prefix)
                    seconds[side].append((time.perf_counter() - began) / lists)
            ratio = median(theirs / mine for mine, theirs in zip(*seconds.values(), strict=True))
            times = [f"{1000 * median(seconds[side]):.1f}" for side in links]
            times += [f"{1000 * (side.cpu_seconds() - cpu[side]) / ROUNDS / lists:.2f}" for side in links]
            rows.append([keys, value_bytes, *times, target(ratio, 0.95) if against else f"{ratio:.2f}"])
        name = "Other version" if against else "Direct"
        print_table(
            "A list, in ms",
            ["Keys", "Bytes in a value", "Proxy", name, "Proxy's CPU", "The other's", "Rate, relative"],
            rows,
        )

        rows = []
        for label, side in [("Proxy", ours), (name, other)][: 2 if against else 1]:
            alone = side.peak_megabytes()
            await asyncio.gather(*(read(links[side], "/large/", stall) for _ in range(10)))
            rows.append([label, *(f"{mb:.0f}" for mb in (at_rest[side], alone, side.peak_megabytes()))])
        print_table(
            "Peak MB", ["", "At rest", "One list at a time", "Ten of 60 MB, whose readers stall"], rows
        )


async def pause_under(cluster, fault, victim):
    urls = sorted(cluster.urls, key=lambda url: url != victim.url)
    async with front("proxy", cluster, urls=urls) as proxy, linked(proxy.url) as link:
        await reaches(proxy.proxy, "usable_members", 3)
        killing = []
        strike = (
            victim.freeze if fault == "freeze" else lambda: killing.append(asyncio.create_task(victim.kill()))
        )
        reader = await read(link, "/large/", lambda _: strike())
        assert await proxy.proxy.metric("stream_resumes_total")
    await asyncio.gather(*killing)
    victim.thaw() if fault == "freeze" else victim.start()
    await cluster.wait_healthy()
    return max(later - earlier for earlier, later in pairwise(reader.times))


async def pauses(_):
    rows = []
    async with Cluster(toolchain.path("etcd-3.7")) as cluster:
        await fill(cluster, ["/large/"])
        for fault in ("kill", "freeze"):
            for role in ("follower", "leader"):
                seconds = []
                for _ in range(3):
                    victim = await cluster.leader() if role == "leader" else (await cluster.followers())[0]
                    seconds.append(await pause_under(cluster, fault, victim))
                rows.append([fault, role, f"{median(seconds):.2f}", target(max(seconds), 2, at_most=True)])
    print_table("The pause in a list of 60 MB, in s", ["Fault", "Its member", "Median", "Longest"], rows)


async def main():
    parts = {part.__name__: part for part in (rates, pauses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--against")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is called {', '.join(unknown)}; there are {', '.join(parts)}")
    for name in arguments.parts or parts:
        await parts[name](arguments.against)


if __name__ == "__main__":
    asyncio.run(main())
