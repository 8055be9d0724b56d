"""Rate, latency and CPU on a healthy cluster, beside the peers. Rounds are interleaved."""

import asyncio
import contextlib
import functools
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from bench.common import OURS, PEERS, Front, front, holding, installed, loadgen, print_table, target
from tests.support import STEADY_LEADER, Authority
from tests.support.cluster import Cluster
from tools import toolchain


class Load(NamedTuple):
    title: str
    flags: dict


_WRITES = {"load": "write", "concurrency": 64}
LOADS = {
    "reads": Load("64 reads", {"load": "read", "concurrency": 64}),
    "watched": Load("64 watched writes", _WRITES | {"watched": True}),
    "writes": Load("64 writes", _WRITES),
    "read": Load("Serial read", {"load": "read"}),
    "write": Load("Serial write", {"load": "write"}),
    "list": Load("2 MB list", {"load": "list"}),
    "events": Load("Events to 16 watches", {"load": "watch"}),
}
# The recommended set-up has a unix socket toward the client, and mutual TLS toward etcd. Each load's targets
# are the least share of the faster peer's rate, by default and with --exactly-once.
SET_UPS = {
    "recommended": {
        "reads": (1.5, 1.5),
        "watched": (1.25, 1.1),
        **dict.fromkeys(("read", "write", "list", "events"), ()),
    },
    "plaintext": {
        **dict.fromkeys(("reads", "watched", "writes"), (1.2, 1)),
        **dict.fromkeys(("read", "write", "list"), (1, 1)),
        "events": (),
    },
}
# The most CPU for one call, as a share of a peer's.
CPU_TARGETS = (
    ("recommended", "watched", "exactly-once", "envoy", 0.7),
    ("plaintext", "reads", "proxy", "grpc-proxy", 0.5),
)
MODES = ("proxy", "exactly-once")
# Connections and quiet watches: what one kube-apiserver keeps open, and ten times that.
CROWDS = {"usual": (70, 200), "tenfold": (700, 2000)}
_WARM_UP_SECONDS = 0.15


async def interleave(cluster, fronts, flags, rounds, seconds, tls=None):
    """For each front, the figures of each round. `tls` is what a client of etcd itself needs."""

    def members_cpu():
        return sum(Front(member.url, member.process.pid).cpu_seconds() for member in cluster.members)

    async def once(name, duration):
        each, before = fronts[name], {}

        def cpu():
            return {"cpu": each.cpu_seconds(), "etcd_cpu": members_cpu()}

        # Each caller first makes one call by itself, which is neither counted nor charged.
        figures = await loadgen(
            each.url,
            **flags,
            **(tls or {}) if name == "direct" else {},
            duration=duration,
            on_start=lambda: before.update(cpu()),
        )
        assert not figures["errors"], (name, flags, figures)
        return figures | {key: (seconds - before[key]) / figures["calls"] for key, seconds in cpu().items()}

    for name in fronts:
        await once(name, f"{_WARM_UP_SECONDS}s")
    runs = defaultdict(list)
    for round_ in range(rounds):
        # Back and forth, so that none always inherits the same neighbour's wake.
        for name in list(fronts)[:: -1 if round_ % 2 else 1]:
            runs[name].append(await once(name, f"{seconds}s"))
    return runs


@contextlib.asynccontextmanager
async def seeded_cluster(mtls=False):
    """Three members, of which the first leads, and the identity and loadgen flags that reach them."""
    with tempfile.TemporaryDirectory() as folder:
        authority = Authority(folder)
        # grpc-proxy refuses a certificate that has a common name.
        identity = authority.issue("") if mtls else None
        tls = {"cacert": identity.ca, "cert": identity.cert, "key": identity.key} if mtls else {}
        options = {"tls": authority.cluster_tls()} if mtls else {}
        async with Cluster(toolchain.path("etcd"), flags=STEADY_LEADER, **options) as cluster:
            await cluster.move_leader(cluster.members[0])
            await loadgen(cluster.urls[0], "seed", **tls)
            yield cluster, identity, tls


async def measure(names, set_ups, loads, baseline, peers_on_leader, **timing):
    results, crowded = {}, {}
    for set_up in set_ups:
        recommended = set_up == "recommended"
        chosen = [key for key in SET_UPS[set_up] if key in loads]
        crowds = "crowd" in loads and not recommended
        if not (chosen or crowds):
            continue
        async with seeded_cluster(mtls=recommended) as (cluster, identity, tls):
            start = functools.partial(front, cluster=cluster, identity=identity, unix=recommended)
            async with contextlib.AsyncExitStack() as stack:
                fronts = {}
                for name in names if chosen else ():
                    urls = cluster.urls[:1] if peers_on_leader and name in PEERS else None
                    fronts[name] = await stack.enter_async_context(start(name, urls=urls))
                    if baseline and name in MODES:
                        starting = start(name, source=baseline)
                        fronts[f"baseline {name}"] = await stack.enter_async_context(starting)
                for key in chosen:
                    click.echo(title_of(set_up, key), err=True)
                    flags = LOADS[key].flags
                    results[set_up, key] = await interleave(cluster, fronts, flags, **timing, tls=tls)
            if crowds:
                crowded = await measure_crowds(cluster, timing)
    return results, crowded


async def measure_crowds(cluster, timing):
    async with contextlib.AsyncExitStack() as stack:
        fronts = {}
        for name, size in CROWDS.items():
            fronts[name] = await stack.enter_async_context(front("proxy", cluster))
            await stack.enter_async_context(holding(fronts[name].url, *size))
        return {
            LOADS[key].title: await interleave(cluster, fronts, LOADS[key].flags, **timing)
            for key in ("reads", "watched")
        }


def title_of(set_up, key):
    return LOADS[key].title if set_up == "recommended" else f"{LOADS[key].title}, {set_up}"


def middle(figures, key):
    return median(each[key] for each in figures)


def ratio(ours, theirs, key):
    """The median of the rounds' own ratios, which a slow minute of the machine leaves alone."""
    return median(a[key] / b[key] for a, b in zip(ours, theirs, strict=True))


def print_figures(results):
    names = list(next(iter(results.values())))

    def table(title, cell, columns):
        rows = [[title_of(*row), *(cell(runs[name]) for name in columns)] for row, runs in results.items()]
        print_table(title, ["Load", *columns], rows)

    table("Calls a second", lambda figures: f"{middle(figures, 'rate'):,.0f}", names)
    table(
        "Latency in ms, p50 / p99",
        lambda figures: f"{middle(figures, 'p50') * 1e3:.2f} / {middle(figures, 'p99') * 1e3:.1f}",
        names,
    )
    table(
        "CPU for one call in µs, of the proxy + of etcd's members",
        lambda figures: f"{middle(figures, 'cpu') * 1e6:,.0f} + {middle(figures, 'etcd_cpu') * 1e6:,.0f}",
        names,
    )


def print_ratios(results):
    names = list(next(iter(results.values())))
    peers = [name for name in names if name in PEERS]
    ours = [name for name in names if name not in PEERS]
    rows = []
    for (set_up, key), runs in results.items() if peers else ():
        peer = max(peers, key=lambda name, runs=runs: middle(runs[name], "rate"))
        goals = dict(zip(MODES, SET_UPS[set_up][key], strict=False))
        shares = {name: ratio(runs[name], runs[peer], "rate") for name in ours}
        cells = [target(share, goals.get(name, 0)) for name, share in shares.items()]
        rows.append(
            [title_of(set_up, key), peer, *cells, " / ".join(f"{goal:.2f}" for goal in goals.values())]
        )
    if rows:
        header = ["Load", "Faster peer", *ours, "Target, proxy / exactly-once"]
        print_table("Rate as a multiple of the faster peer's", header, rows)


def print_against_baseline(results):
    names = next(iter(results.values()))
    modes = [name for name in MODES if f"baseline {name}" in names]

    def cell(ours, theirs):
        return f"{ratio(ours, theirs, 'rate'):.2f} / {ratio(ours, theirs, 'cpu'):.2f}"

    rows = [
        [title_of(*row), *(cell(runs[name], runs[f"baseline {name}"]) for name in modes)]
        for row, runs in results.items()
    ]
    if modes:
        print_table("Rate / CPU for one call, as multiples of the baseline's", ["Load", *modes], rows)


def print_costs(results, crowded):
    rows = []
    for set_up, key, ours, peer, goal in CPU_TARGETS:
        runs = results.get((set_up, key), {})
        if ours in runs and peer in runs:
            share = target(ratio(runs[ours], runs[peer], "cpu"), goal, at_most=True)
            rows.append([f"{title_of(set_up, key)}: {ours} against {peer}", share, f"{goal:.2f}"])
    sizes = "{:,} connections and {:,} watches open, against {} and {}".format(
        *CROWDS["tenfold"], *CROWDS["usual"]
    )
    for title, runs in crowded.items():
        share = ratio(runs["tenfold"], runs["usual"], "cpu")
        rows.append([f"{title} with {sizes}", target(share, 1.3, at_most=True), "1.30"])
    if rows:
        print_table("The proxy's CPU for one call, as a ratio", ["Comparison", "Ratio", "At most"], rows)


def _package_folder(ctx, param, folder):
    if folder is None:
        return None
    for candidate in (folder / "proxy", folder):
        if (candidate / "etcd_retry_proxy").is_dir():
            return candidate
    raise click.BadParameter(f"{str(folder)!r} has neither proxy/etcd_retry_proxy nor etcd_retry_proxy")


@click.command(help=__doc__)
@click.option(
    "--through",
    "names",
    type=click.Choice(installed(["direct", *PEERS, *OURS])),
    multiple=True,
    default=installed(["direct", *PEERS, *MODES, "interpreted"]),
    help="Repeatable. interpreted is the proxy with nothing compiled. grpcio, left out by default, is the "
    "proxy with --transport grpcio.",
)
@click.option(
    "--set-up",
    "set_ups",
    type=click.Choice(SET_UPS),
    multiple=True,
    default=list(SET_UPS),
    help="Repeatable. recommended has a unix socket toward the client, and mutual TLS toward etcd.",
)
@click.option(
    "--load",
    "loads",
    type=click.Choice([*LOADS, "crowd"]),
    multiple=True,
    default=[*LOADS, "crowd"],
    help="Repeatable. crowd is the cost of a call at ten times the usual connections and watches.",
)
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    callback=_package_folder,
    help="Also run the proxy of this other checkout, in each chosen mode.",
)
@click.option("--peers-on-leader", is_flag=True, help="Give the peers only the leader: their best case.")
@click.option("--rounds", type=click.IntRange(1), help="[default: 9]")
@click.option("--seconds", type=click.FloatRange(0.05), help="The length of a round.  [default: 0.5]")
@click.option("--short", is_flag=True, help="Three rounds of 0.25 s.")
def main(short, rounds, seconds, **options):
    timing = {"rounds": rounds or (3 if short else 9), "seconds": seconds or (0.25 if short else 0.5)}
    results, crowded = asyncio.run(measure(**options, **timing))
    if results:
        print_figures(results)
        print_ratios(results)
        print_against_baseline(results)
    print_costs(results, crowded)


if __name__ == "__main__":
    main()
