"""`make soak`: rounds of mixed faults, each with a history of its own, for as long as asked."""

import os

# gRPC reads these on import. Its fork handlers would run, and can hang, whenever a process is started.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import asyncio
import json
import shutil
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import click

from etcd_retry_proxy._cli.params import DURATION
from tests.etcd.linearizability import footprint
from tests.etcd.linearizability.history import check
from tests.etcd.linearizability.locks import Contest
from tests.etcd.linearizability.rig import MODES, Rig
from tests.support.cluster import Cluster
from tools import toolchain


@click.command()
@click.option(
    "--duration", type=DURATION, default="30m", show_default=True, help="At least three rounds run."
)
def main(duration):
    """Exit with 1 at the first history that fails its check, or if a proxy's footprint grows."""
    toolchain.path("histories")
    toolchain.path("take-turns")
    folder = Path(tempfile.mkdtemp(prefix="etcd-retry-proxy-soak-"))
    click.echo(f"If this fails, or --exactly-once leaves a call unknown, the evidence stays in {folder}")
    if problems := asyncio.run(_soak(duration, folder)):
        raise click.ClickException("\n  ".join(["the soak failed:", *problems]))
    if kept := sorted(folder.glob("unknown-*.json")):
        click.echo(f"Rounds with an unknown outcome, and the logs, are in {folder}: {len(kept)}")
    else:
        shutil.rmtree(folder)
    click.echo("0 violations; memory, tasks and descriptors are flat")


async def _soak(seconds, folder):
    cluster = Cluster(toolchain.path("etcd"), partitionable=True, slowable_disks=True)
    async with cluster, Rig(cluster) as rig:
        try:
            return await _rounds(rig, seconds, folder / "history.json")
        finally:
            for name, group in (("steady", rig.steady), ("killed", rig.mortal)):
                for mode, proxy in group.items():
                    shutil.copy(proxy.process.log, folder / f"{name}-{mode}.log")
            for member in cluster.members:
                shutil.copy(member.log, folder)


async def _rounds(rig, seconds, file):
    start, rounds = time.monotonic(), 0
    samples = {mode: [] for mode in MODES}
    calls = {proxy: Counter() for proxy in rig.proxies}
    turns = Counter()
    while time.monotonic() - start < seconds or rounds < footprint.MIN_SAMPLES:
        async with Contest(rig.cluster, rig.proxies, rig.steady["exactly-once"]) as contest:
            await rig.round(file)
        violations, counts = await check(file)
        violations += contest.violations
        turns.update(contest.counts)
        for proxy in rig.proxies:
            calls[proxy].update(counts[proxy.url])
            if not counts[proxy.url]["answered"]:
                violations.append(f"{proxy.url} answered no call")
        if violations:
            return violations
        rounds += 1
        _keep_unknown(file, rig.steady["exactly-once"], rounds)
        await rig.cluster.compact()
        total = sum(outcomes.total() for outcomes in calls.values())
        line = f"round {rounds:3} {time.monotonic() - start:5.0f} s {total:8} calls"
        for mode, now in zip(
            MODES, await asyncio.gather(*map(footprint.measure, rig.steady.values())), strict=True
        ):
            samples[mode].append(now)
            line += f" | {mode}: {now.mebibytes:.1f} MiB, {now.tasks:.0f} tasks, {now.descriptors:.0f} fds"
        click.echo(line)

    click.echo("faults: " + ", ".join(f"{count} {name}" for name, count in sorted(rig.faults.items())))
    click.echo("the lock: " + "; ".join(f"{name} {count}" for name, count in sorted(turns.items())))
    for name, group in (("steady", rig.steady), ("killed", rig.mortal)):
        for mode, proxy in group.items():
            click.echo(
                f"{name} {mode}: " + ", ".join(f"{n} {outcome}" for outcome, n in calls[proxy].items())
            )
    return [f"{mode}: {grown}" for mode in MODES for grown in footprint.growth(samples[mode])]


def _keep_unknown(file, proxy, round_):
    """This proxy lives throughout and has receipts, so each call that it leaves unknown needs a reason."""
    for op in json.loads(file.read_text())["Ops"]:
        if op["Endpoint"] == proxy.url and op["Outcome"] == "unknown" and not op["GaveUp"]:
            shutil.copy(file, file.with_name(f"unknown-{round_}.json"))
            seconds = (op["Return"] - op["Call"]) / 1e9
            click.echo(
                f"unknown in round {round_}, which ended at {datetime.now(UTC):%T}: a {op['Kind']} of client "
                f"{op['Client']}, {op['Call'] / 1e9:.2f} s into it, after {seconds:.2f} s: {op['Error']}"
            )


if __name__ == "__main__":
    main()
