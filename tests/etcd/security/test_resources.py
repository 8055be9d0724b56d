"""What the proxy does when its log is not read, or its admin port is crowded; and what it loads to start."""

import asyncio
import contextlib
import fcntl
import os
import re
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.proxy import http_get
from etcd_retry_proxy._telemetry.http_server import MAX_THREADS
from tests.etcd.security.test_rotation import is_served
from tests.support import eventually, reaches
from tests.support.metrics import Metrics
from tests.support.patching import running_first

# HTTP/2's preface, empty settings, and the acknowledgement of ours.
HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000 04 00 00000000 000000 04 01 00000000")
LINES = 3000
# Python imports this at start-up. The handler runs on the event loop's thread, and logs 3 MB.
FLOOD_ON_SIGUSR1 = f"""
import logging, signal
signal.signal(signal.SIGUSR1, lambda *_: [logging.warning("flood " + "x" * 1000) for _ in range({LINES})])
"""


class Unread:
    """A proxy whose stderr is a pipe that was full before it started."""

    def __init__(self, endpoints, folder):
        self.url, self.admin = f"http://{HOST}:{free_port()}", f"{HOST}:{free_port()}"
        self.pipe, stderr = os.pipe()
        os.write(stderr, b"\n" * fcntl.fcntl(stderr, fcntl.F_GETPIPE_SZ))
        os.set_blocking(self.pipe, False)
        flags = (f"--endpoints={endpoints}", f"--listen={self.url}", f"--metrics-listen={self.admin}")
        command = [sys.executable, "-m", "etcd_retry_proxy", "serve", *flags]
        self.child = subprocess.Popen(command, stderr=stderr, env=running_first(FLOOD_ON_SIGUSR1, folder))
        os.close(stderr)

    async def dropped(self):
        page = Metrics((await http_get(self.admin, "/metrics"))[1])
        return page.sum("etcd_retry_proxy_log_lines_dropped_total")


@pytest.fixture
async def unread(shared_cluster, tmp_path):
    proxy = Unread(shared_cluster.endpoints, tmp_path)

    async def ready():
        return (await http_get(proxy.admin, "/readyz"))[0] == 200

    try:
        await eventually(ready, ignoring=(OSError,))
        proxy.child.send_signal(signal.SIGUSR1)
        await eventually(proxy.dropped)
        yield proxy
    finally:
        proxy.child.kill()
        proxy.child.wait()
        os.close(proxy.pipe)


async def test_a_full_stderr_pipe_stops_neither_calls_nor_sigterm(unread, connect, prefix):
    assert (await (await connect(unread.url)).put(prefix + "key")).header.revision > 0

    unread.child.terminate()

    assert await asyncio.to_thread(unread.child.wait, 30) == 0


async def test_each_log_line_is_written_whole_or_counted_as_dropped(unread, connect):
    await (await connect(unread.url)).get("key")  # The loop answers, so the flood is over.
    text = bytearray()

    async def accounted_for():
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(unread.pipe, 1 << 20):
                text.extend(chunk)
        reported = sum(map(int, re.findall(rb'event="log lines were dropped" lines=(\d+)\n', text)))
        assert reported == await unread.dropped()
        return text.count(b'event="flood ' + b"x" * 1000 + b'"\n') + reported >= LINES

    await eventually(accounted_for)
    assert all(line.count(b"time=") == 1 for line in text.splitlines() if line)


def dial_admin(proxy, stack):
    host, port = proxy.metrics_listen.split(":")
    return stack.enter_context(socket.create_connection((host, int(port)), 20))


async def test_idle_connections_to_the_admin_port_use_few_threads_and_fail_no_probe(
    shared_cluster, make_proxy
):
    proxy = await make_proxy(shared_cluster)
    process = psutil.Process(proxy.process.pid)
    before = process.num_threads()

    with contextlib.ExitStack() as stack:
        for _ in range(100):
            dial_admin(proxy, stack)

        # Sooner than an idle connection times out, and no sooner than the kubelet gives up.
        assert (await http_get(proxy.metrics_listen, "/livez", timeout=5))[0] == 200
        # A thread that has given up its place may take a moment to end.
        await eventually(lambda: process.num_threads() <= before + MAX_THREADS, 5)


@pytest.mark.parametrize(
    ("transport", "greeting"),
    [("native", HELLO), ("native", b"GET /version HTTP/1.1\r\nHost: etcd\r\n\r\n"), ("grpcio", HELLO)],
    ids=["native", "http1", "grpcio"],
)
async def test_idle_clients_leave_descriptors_for_the_members_and_the_probe(
    transport, greeting, shared_cluster, make_relay, make_proxy, connect, tmp_path
):
    few = running_first("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))", tmp_path)
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay, f"--transport={transport}", env=few)
    client, address = await connect(proxy), parse_endpoint(proxy.url)
    await client.get("key")

    with contextlib.ExitStack() as stack:
        for _ in range(300):
            idle = stack.enter_context(socket.create_connection((address.host, address.port), 20))
            with contextlib.suppress(ConnectionError):
                idle.sendall(greeting)
        with contextlib.suppress(ConnectionError):
            await asyncio.to_thread(idle.recv, 1)  # The proxy has got to the last one.
        assert psutil.Process(proxy.process.pid).num_fds() > 100

        relay.reset()
        await client.get("key")
        await reaches(proxy, "usable_members", 3)
        assert (await http_get(proxy.metrics_listen, "/livez", timeout=5))[0] == 200
        assert transport == "grpcio" or "raise the limit on open files" in proxy.logs()

    await eventually(lambda: is_served(proxy, None))


async def test_the_admin_port_waits_quietly_for_a_descriptor(shared_cluster, make_proxy):
    proxy = await make_proxy(shared_cluster)
    process = psutil.Process(proxy.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))

    with contextlib.ExitStack() as stack:
        waiting = dial_admin(proxy, stack)
        waiting.sendall(b"GET /livez HTTP/1.0\r\n\r\n")
        before = sum(process.cpu_times()[:2])
        await asyncio.sleep(1)
        assert sum(process.cpu_times()[:2]) - before < 0.2

        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert (await asyncio.to_thread(waiting.recv, 100)).startswith(b"HTTP/1.0 200")
