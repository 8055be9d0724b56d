"""What `top` costs the proxy while it runs, and what the proxy needs beside an earlier build."""

import asyncio
import contextlib
import sys

import click

from bench.common import front, print_table, target
from bench.throughput import LOADS, interleave, middle, ratio, seeded_cluster


@contextlib.asynccontextmanager
async def top(proxy):
    command = ("-m", "etcd_retry_proxy", "top", "--json", f"--metrics-listen={proxy.metrics_listen}")
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.PIPE)
    try:
        assert await process.stdout.readline()
        reading = asyncio.create_task(process.stdout.read())
        yield
        assert not reading.done()
    finally:
        process.terminate()
        await process.wait()


async def measure(baseline, loads, **timing):
    async with seeded_cluster() as (cluster, _, _), contextlib.AsyncExitStack() as stack:
        sources = {"alone": None, "with top": None} | ({"baseline": baseline} if baseline else {})
        fronts = {
            name: await stack.enter_async_context(front("proxy", cluster, source=source))
            for name, source in sources.items()
        }
        await stack.enter_async_context(top(fronts["with top"].proxy))
        print_table(
            "Memory at rest, MB", list(fronts), [[f"{each.megabytes():.1f}" for each in fronts.values()]]
        )
        rows = []
        for load in (LOADS[name] for name in loads):
            runs = await interleave(cluster, fronts, load.flags, **timing)
            row = [load.title, f"{middle(runs['alone'], 'cpu') * 1e6:.1f}"]
            row += [f"{ratio(runs['with top'], runs['alone'], 'cpu'):.2f}"]
            row += [target(ratio(runs["with top"], runs["alone"], "rate"), 0.9)]
            if baseline:
                row += [f"{ratio(runs['alone'], runs['baseline'], key):.2f}" for key in ("cpu", "rate")]
            rows.append(row)
    header = ["Load", "CPU a call, µs", "CPU with top", "Rate with top"]
    print_table("As ratios", header + (["CPU to baseline", "Rate to baseline"] if baseline else []), rows)


@click.command()
@click.option("--baseline", help="A folder with another build of the package.")
@click.option(
    "--load", "loads", multiple=True, default=("reads", "watched", "events"), type=click.Choice(LOADS)
)
@click.option("--rounds", default=9)
@click.option("--seconds", default=0.5)
def main(**options):
    asyncio.run(measure(**options))


if __name__ == "__main__":
    main()
