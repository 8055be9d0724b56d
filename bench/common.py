"""What the benchmarks share: the peers, the load generator, and tables."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import socket
from asyncio.subprocess import PIPE
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import psutil

from bench import envoy
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from tests.support.proxy import Proxy
from tools import toolchain

PEERS = ("grpc-proxy", "envoy")
OURS = {
    "proxy": (),
    "exactly-once": ("--exactly-once",),
    "interpreted": (),
    "grpcio": ("--transport=grpcio",),
}
_SOURCE = Path(__file__).parents[1] / "proxy"


class Front(NamedTuple):
    """What stands in front of etcd. `pid` is None for a direct connection."""

    url: str
    pid: int | None = None
    proxy: Proxy | None = None

    def cpu_seconds(self):
        # The scheduler's own count, since the usual one moves in steps of 10 ms.
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat") if self.pid else ()
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def megabytes(self):
        return psutil.Process(self.pid).memory_info().rss / 1e6 if self.pid else 0

    def peak_megabytes(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024 / 1e6


def installed(names):
    """Envoy takes part only where it is on PATH."""
    return [name for name in names if name != "envoy" or shutil.which("envoy")]


@contextlib.asynccontextmanager
async def front(name, cluster, *, urls=None, identity=None, source=None, unix=False):
    """`direct`, one of `PEERS` or one of `OURS`, before a cluster. All but `direct` listen in plaintext.

    `urls` replaces the members' own, in their order. `identity` is the client certificate to show etcd.
    `source` is a folder with another version of the package `etcd_retry_proxy`, to run in place of this one.
    With `unix`, it listens on a unix socket, but for grpc-proxy, which cannot.
    """
    urls = urls or cluster.urls
    if name == "direct":
        yield Front(",".join(urls))
    elif name in OURS:
        source = source or (_SOURCE if name == "interpreted" else None)
        tls = [*identity.client_flags, "--allow-unauthenticated-clients"] if identity else []
        env = source and {"PYTHONPATH": str(source)}
        async with Proxy(urls, *OURS[name], *tls, listen="unix" if unix else "http", env=env) as proxy:
            yield Front(proxy.url, proxy.process.pid, proxy)
    else:
        port = free_port()
        path = cluster.folder / f"{port}.sock" if unix and name == "envoy" else None
        if name == "envoy":
            health_ports = [member.port for member in cluster.members[: len(urls)]]
            command = envoy.command(
                path or port, urls, health_ports, identity, cluster.folder / f"{port}.json"
            )
        else:
            command = [toolchain.path("etcd"), "grpc-proxy", "start", f"--endpoints={','.join(urls)}"]
            command += [f"--listen-addr={HOST}:{port}", f"--advertise-client-url={HOST}:{port}"]
            command += [f"--data-dir={cluster.folder}", *(identity.client_flags if identity else ())]
        process = Process(command, cluster.folder / f"{name}.log")

        async def listens():
            with socket.socket(socket.AF_UNIX if path else socket.AF_INET) as trial:
                return trial.connect_ex(str(path) if path else (HOST, port)) == 0

        try:
            await process.wait_until(listens, f"{name} listens", 30)
            yield Front(f"unix://{path}" if path else f"http://{HOST}:{port}", process.pid)
        finally:
            await process.kill()


def authority(url):
    return re.sub("^https?://", "", url.split(",")[0])


def loadgen_command(url, load, **flags):
    options = [f"-{name}={value}" for name, value in flags.items()]
    return [toolchain.path("loadgen"), f"-target={authority(url)}", f"-load={load}", *options]


async def loadgen(url, load, on_start=None, **flags):
    """Its figures. It fails on a wrong answer. `on_start` is called just before the timed calls."""
    process = await asyncio.create_subprocess_exec(
        *loadgen_command(url, load, **flags), "-on-cue", stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        async with asyncio.timeout(300):
            await process.stdout.readline()
            if on_start:
                on_start()
            process.stdin.close()
            output, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, errors.decode()
    figures = json.loads(output)
    return figures | {"rate": figures["calls"] / figures["seconds"], "errors": figures["errors"] or {}}


@contextlib.asynccontextmanager
async def holding(url, connections, watches):
    """Keep connections and quiet watches open."""
    command = loadgen_command(url, "hold", connections=connections, watches=watches)
    holder = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    try:
        assert await holder.stdout.readline() == b"holding\n"
        yield
    finally:
        await holder.communicate(b"")


def target(value, goal, *, at_most=False):
    """A figure beside its target, for a table."""
    met = value <= goal if at_most else value >= goal
    return f"{value:.2f}" if met else f"**{value:.2f}, missed**"


def print_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
