"""Eight users of a real kube-apiserver under each fault, directly and through each proxy."""

import asyncio
import time

import click

from bench.common import front, print_table
from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.faults import strike
from tests.support.kubernetes import Apiserver
from tests.support.kubernetes_load import KubernetesLoad
from tools import toolchain

FRONTS = ("direct", "grpc-proxy", "proxy", "exactly-once")
# How often each fault strikes the leader, and the seconds from one's end to the next.
FAULTS = {"move": (20, 0.4), "kill": (3, 1), "freeze": (2, 1), "restart": (2, 1), "partition": (2, 1)}


async def row(name, faults):
    cells = [name]
    async with (
        Cluster(toolchain.path("etcd"), partitionable="partition" in faults) as cluster,
        front(name, cluster) as each,
        Apiserver(each.url) as api,
    ):
        for fault in faults:
            count, pause = FAULTS[fault]
            started = time.monotonic()
            async with KubernetesLoad(api) as load:
                for _ in range(count):
                    await strike(cluster, fault)
                    await asyncio.sleep(pause)
            report = load.report
            click.echo(f"{name}, {fault}, {time.monotonic() - started:.0f} s: {report}", err=True)
            wrong = f", **{len(report.wrong_answers)} wrong**" if report.wrong_answers else ""
            cells.append(f"{len(report.errors)} / {len(report.stalls())} / {report.slowest:.1f} s{wrong}")
    return cells


@click.command(help=__doc__)
@click.option("--through", "names", type=click.Choice(FRONTS), multiple=True, default=FRONTS)
@click.option("--fault", "faults", type=click.Choice(list(FAULTS)), multiple=True, default=list(FAULTS))
def main(names, faults):
    async def rows():
        return [await row(name, faults) for name in names]

    header = ["Through", *(f"{fault} ({FAULTS[fault][0]} times)" for fault in faults)]
    print_table("Failed requests / requests over 3 s / slowest request", header, asyncio.run(rows()))


if __name__ == "__main__":
    main()
