"""Users of a real kube-apiserver under each fault, directly and through each proxy.

Each set-up has a kube-apiserver of its own, and all share one etcd, so that the very same strikes meet them.
"""

import asyncio
import contextlib
import random
from statistics import quantiles

import click

from bench.common import PEERS, front, installed, print_table
from etcd_retry_proxy._lab.faults import GRAY_FAULTS, PATH_FAULTS, add_ballast, strike
from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.kubernetes import Apiserver
from tests.support.kubernetes_load import KubernetesLoad
from tests.support.relay import Relay
from tools import toolchain

FRONTS = installed(["direct", *PEERS, "proxy", "exactly-once"])
# fault: the row's title, how often it strikes
FAULTS = {
    "none": ("No fault", 10),
    "move": ("Leader moved", 20),
    "kill": ("Leader killed", 10),
    "freeze": ("Leader frozen", 10),
    "restart": ("Leader restarted", 5),
    "partition": ("Leader cut off", 10),
    "defrag": ("Leader defragments for 5 s", 3),
    "starve": ("Follower starved of CPU", 3),
    "slow-disk": ("Follower's disk slow", 3),
    "slow-leader": ("Leader's disk slow", 3),
    "dead-connection": ("A connection dies in silence", 3),
    "mtu": ("Path to the leader drops large packets", 3),
}
# Two cores carry about this much for five kube-apiservers at once.
_USERS, _PAUSE_SECONDS = 12, 0.8


async def _trusts_all(proxy):
    """A proxy that still avoided the last strike's victim would be spared the next."""

    async def serving():
        return await proxy.metric("endpoint_state", state="serving") == 3

    await eventually(serving, 120, interval=0.2)


async def _row(cluster, fault, fronts, apis, relays):
    title, times = FAULTS[fault]
    if fault == "defrag":
        await add_ballast(cluster)
    async with contextlib.AsyncExitStack() as stack:
        loads = [KubernetesLoad(api, _USERS, _PAUSE_SECONDS) for api in apis]
        await asyncio.gather(*map(stack.enter_async_context, loads))
        spans = []
        for _ in range(times):
            if fault in ("starve", "slow-disk") and await cluster.leader() is cluster.members[0]:
                await cluster.move_leader()  # The victim must be the member that the proxy reads from.
            await asyncio.gather(*(_trusts_all(each.proxy) for each in fronts if each.proxy))
            await asyncio.sleep(random.uniform(1, 2))
            if fault != "none":
                spans.append(await strike(cluster, fault, relays=relays))
    cells = [title if fault == "none" else f"{title}, {times} times"]
    for load in loads:
        report = load.report
        click.echo(f"{fault}, {len(cells)}: {report}", err=True)
        struck = [
            request.latency
            for request in report.requests
            if not spans or any(request.start < span.end and request.end > span.start for span in spans)
        ]
        p99 = quantiles(struck, n=100, method="inclusive")[-1]
        wrong = f", **{len(report.wrong_answers)} wrong**" if report.wrong_answers else ""
        cells.append(f"{len(report.errors)} / {len(report.stalls())} / {p99:.2f} s{wrong}")
    return cells


async def _rows(names, faults, *, relayed):
    cluster = Cluster(toolchain.path("etcd"), partitionable=not relayed, slowable_disks=not relayed)
    async with cluster, contextlib.AsyncExitStack() as stack:
        enter, fronts, apis, relays = stack.enter_async_context, [], [], []
        for name in names:
            if relayed:
                relays.append(await enter(Relay(cluster.urls)))
            fronts.append(await enter(front(name, cluster, urls=relays[-1].urls if relayed else None)))
            apis.append(await enter(Apiserver(fronts[-1].url, f"--etcd-prefix=/{name}")))
        rows = []
        for fault in faults:
            rows.append(await _row(cluster, fault, fronts, apis, relays))
            click.echo(rows[-1], err=True)
        return rows


@click.command(help=__doc__)
@click.option("--through", "names", type=click.Choice(FRONTS), multiple=True, default=FRONTS)
@click.option("--fault", "faults", type=click.Choice(list(FAULTS)), multiple=True, default=list(FAULTS))
def main(names, faults):
    async def measure():
        sudden = [fault for fault in faults if fault not in GRAY_FAULTS]
        rows = await _rows(names, sudden, relayed=False) if sudden else []
        # Each meets fresh proxies, because a member that keeps falling sick is avoided for minutes.
        for fault in faults:
            if fault in GRAY_FAULTS:
                rows += await _rows(names, [fault], relayed=fault in PATH_FAULTS)
        return rows

    title = "Failed requests / requests over 3 s / p99 latency of the requests that met a strike"
    print_table(title, ["Fault", *names], asyncio.run(measure()))


if __name__ == "__main__":
    main()
