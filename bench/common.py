"""What the benchmarks share: the peers, the load generator, and tables."""

import asyncio
import contextlib
import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import psutil

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._lab.proxy import Proxy
from tests.support import run
from tools import toolchain


class Front(NamedTuple):
    """What stands in front of etcd. `pid` is None for a direct connection."""

    url: str
    pid: int | None = None

    def cpu_seconds(self):
        # The scheduler's own count, since the usual one moves in steps of 10 ms.
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat") if self.pid else ()
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def megabytes(self):
        return psutil.Process(self.pid).memory_info().rss / 1e6 if self.pid else 0

    def peak_megabytes(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024 / 1e6


@contextlib.asynccontextmanager
async def front(name, cluster):
    """`direct`, `grpc-proxy`, `bare relay`, `proxy` or `exactly-once`, before a cluster."""
    if name == "direct":
        yield Front(cluster.endpoints)
    elif name in ("proxy", "exactly-once"):
        async with Proxy(cluster.endpoints, *["--exactly-once"] * (name != "proxy")) as proxy:
            yield Front(proxy.url, proxy.process.pid)
    else:
        port = free_port()
        listen = f"{HOST}:{port}"
        if name == "grpc-proxy":
            command = [toolchain.path("etcd"), "grpc-proxy", "start", f"--endpoints={cluster.endpoints}"]
            command += [
                f"--listen-addr={listen}",
                f"--advertise-client-url={listen}",
                f"--data-dir={cluster.folder}",
            ]
        else:
            command = [
                sys.executable,
                Path(__file__).with_name("bare_relay.py"),
                listen,
                authority(cluster.urls[0]),
            ]
        process = Process(command, cluster.folder / f"{name}.log")

        async def listens():
            return any(c.laddr.port == port for c in psutil.Process(process.pid).net_connections())

        try:
            await process.wait_until(listens, f"{name} listens", 30)
            yield Front(f"http://{listen}", process.pid)
        finally:
            await process.kill()


def authority(url):
    return url.split(",")[0].removeprefix("http://")


def loadgen_command(url, load, **flags):
    options = [f"-{name}={value}" for name, value in flags.items()]
    return [toolchain.path("loadgen"), f"-target={authority(url)}", f"-load={load}", *options]


async def loadgen(url, load, **flags):
    """Its figures. It fails on a wrong answer."""
    figures = json.loads((await run(*loadgen_command(url, load, **flags), timeout=300)).stdout)
    return figures | {"rate": figures["calls"] / figures["seconds"], "errors": figures["errors"] or {}}


@contextlib.asynccontextmanager
async def holding(url, connections, watches):
    """Keep connections and quiet watches open."""
    command = loadgen_command(url, "hold", connections=connections, watches=watches)
    holder = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await holder.stdout.readline() == b"holding\n"
        yield
    finally:
        await holder.communicate(b"")


def print_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
