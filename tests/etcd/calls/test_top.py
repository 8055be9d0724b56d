"""Who causes the load, and why a call was slow: `top`, the byte counts, and the lines about calls."""

import asyncio
import json
import os
import socket
import ssl
import sys
from pathlib import Path

import pytest
from grpc.aio import AioRpcError

from tests.support import eventually, exceeds, reaches, run

THIS_PROCESS = f"{Path('/proc/self/comm').read_text().strip()}[{os.getpid()}]"


class Top:
    """`top --json`, which is counting by the time it is entered."""

    def __init__(self, proxy, *flags):
        self._command = (*top_of(proxy), "--json", "--interval=100ms", *flags)
        self._samples = []

    async def __aenter__(self):
        self._process = await asyncio.create_subprocess_exec(*self._command, stdout=asyncio.subprocess.PIPE)
        await self._read()
        return self

    async def __aexit__(self, *_):
        self._process.kill()
        await self._process.wait()

    async def _read(self):
        self._samples.append(json.loads(await self._process.stdout.readline()))

    def sum(self, section, figure):
        sums = {}
        for row in (row for sample in self._samples for row in sample[section] if row[figure]):
            sums[row["name"]] = sums.get(row["name"], 0) + row[figure]
        return sums

    async def shows(self, section, figure, expected):
        async def shown():
            await self._read()
            assert self.sum(section, figure) == expected
            return True

        await eventually(shown, interval=0)


def top_of(proxy):
    return sys.executable, "-m", "etcd_retry_proxy", "top", f"--metrics-listen={proxy.metrics_listen}"


def logged(proxy, event):
    return [line for line in map(json.loads, proxy.logs().splitlines()) if line["event"] == event]


async def test_top_names_the_prefix_the_method_and_the_process(
    shared_cluster, make_proxy, connect, start, prefix
):
    proxy = await make_proxy(shared_cluster, "--log-level=debug", "--log-format=json")
    client = await connect(proxy, options=[("grpc.max_receive_message_length", -1)])
    watch = client.watch()
    await watch.create(f"{prefix}small/", prefix=True)
    top, narrow = await start(Top(proxy)), await start(Top(proxy, "--depth=3", f"--prefix={prefix}small"))

    for number in range(4):
        await client.put(f"{prefix}large/{number}", bytes(500_000))
    listed = [(await client.get(f"{prefix}large/", prefix=True)).ByteSize() for _ in range(2)]
    await watch.events_until((await client.put(f"{prefix}small/\x1b[2J")).header.revision)
    with pytest.raises(AioRpcError):
        await client.get(f"{prefix}large/0", revision=1 << 60)

    large, small = f"{prefix}large", f"{prefix}small"
    await top.shows("prefixes", "errors", {large: 1})
    assert top.sum("prefixes", "calls") == {large: 7, small: 1}
    assert top.sum("prefixes", "events") == {small: 1}
    assert 2_000_000 < top.sum("prefixes", "bytes_in")[large] < 2_001_000
    assert top.sum("methods", "bytes_out")["KV/Range"] == sum(listed)
    assert top.sum("methods", "max_seconds").keys() == {"KV/Put", "KV/Range"}
    assert top.sum("clients", "calls") == {THIS_PROCESS: 8}
    await narrow.shows("prefixes", "events", {f"{small}/\\x1b[2J": 1})
    assert narrow.sum("methods", "calls") == {"KV/Put": 1}

    assert await proxy.metric("reply_bytes_total", method="KV/Range") == sum(listed)
    assert (
        await proxy.metric("request_bytes_total", method="KV/Put") == top.sum("methods", "bytes_in")["KV/Put"]
    )
    await exceeds(proxy, "reply_bytes_total", 0, method="Watch/Watch")
    await reaches(proxy, "open_connections", 1)
    await eventually(lambda: len(logged(proxy, "call")) == 8)
    assert prefix.strip("/") not in proxy.logs() + (await proxy.metrics()).text + str(await proxy.status())

    table = await run(*top_of(proxy), "--once", "--interval=100ms")
    assert [line.split()[0] for line in table.stdout.splitlines() if line] == [
        "In",
        "PREFIX",
        "METHOD",
        "CLIENT",
    ]


@pytest.mark.parametrize("transport", ["native", "grpcio"])
async def test_a_client_with_a_certificate_goes_by_its_name(
    shared_cluster, make_proxy, connect, authority, transport
):
    ours, theirs = authority.issue("proxy"), authority.issue("backup-job")
    flags = (*ours.server_flags, f"--transport={transport}", "--log-level=debug", "--log-format=json")
    proxy = await make_proxy(shared_cluster, *flags, listen="https")
    await (await connect(proxy, tls=theirs.pem)).get("key")
    (line,) = await eventually(lambda: logged(proxy, "call"))
    assert line["client"] == "backup-job@127.0.0.1"


async def test_a_client_on_a_unix_socket_goes_by_its_process_over_grpc_and_json(
    shared_cluster, make_proxy, connect
):
    proxy = await make_proxy(shared_cluster, "--log-level=debug", "--log-format=json", listen="unix")
    await (await connect(proxy)).get("key")
    reader, writer = await asyncio.open_unix_connection(proxy.url.removeprefix("unix://"))
    writer.write(b'POST /v3/kv/range HTTP/1.1\r\nHost: x\r\nContent-Length: 14\r\n\r\n{"key":"a2V5"}')
    assert b"200" in await reader.readline()
    await reaches(proxy, "open_connections", 2)
    writer.close()
    await reaches(proxy, "open_connections", 1)
    await eventually(lambda: [line["client"] for line in logged(proxy, "call")] == [THIS_PROCESS] * 2)


async def test_a_slow_call_is_logged_with_where_its_time_went(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay, "--slow-call=300ms", "--log-format=json")
    client = await connect(proxy)
    relay.cut()
    await reaches(proxy, "usable_members", 0)
    writes = asyncio.gather(*(client.put(prefix, bytes(1000)) for _ in range(5)))
    await reaches(proxy, "held_calls", 5)
    await asyncio.sleep(0.3)
    relay.heal()
    await writes

    (line,) = await eventually(lambda: logged(proxy, "slow call"))
    assert (line["method"], line["code"], line["client"].split(":")[0]) == ("KV/Put", "OK", "127.0.0.1")
    assert line["request_bytes"] > 1000 > line["reply_bytes"] > 0
    assert set(line["endpoints"].split(",")) <= set(relay.endpoints.split(","))
    assert line["held_seconds"] >= 0.3 > line["queued_seconds"]
    assert line["etcd_seconds"] > 0
    parts = (line[f"{part}_seconds"] for part in ("queued", "held", "etcd"))
    assert sum(parts) == pytest.approx(line["seconds"], abs=0.001)
    assert not logged(proxy, "call")
    assert prefix not in proxy.logs()


@pytest.mark.parametrize(
    ("listen", "cause"),
    [("http", "speaks TLS to a plaintext listener"), ("https", "speaks plaintext to a TLS listener")],
)
@pytest.mark.parametrize(
    "first_bytes", [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET /health HTTP/1.1\r\n\r\n"]
)
async def test_a_client_with_the_wrong_scheme_is_logged_and_fails_at_once(
    shared_cluster, make_proxy, authority, listen, cause, first_bytes
):
    flags = authority.issue("proxy").server_flags if listen == "https" else ()
    proxy = await make_proxy(shared_cluster, *flags, listen=listen)
    host, port = proxy.url.partition("://")[2].split(":")

    def call():
        with socket.create_connection((host, int(port)), timeout=20) as connection:
            if listen == "http":
                ssl.create_default_context().wrap_socket(connection, server_hostname=host)
            connection.sendall(first_bytes)
            while connection.recv(100):
                pass
            raise ConnectionError

    for _ in range(3):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            await asyncio.to_thread(call)
    await eventually(lambda: cause in proxy.logs())
    assert proxy.logs().count(cause) == 1
