"""The systemd units, as far as they can be checked without running systemd."""

import asyncio
import configparser
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._cli.flags import settings_of
from etcd_retry_proxy._config.describing import describe
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support.patching import running_first
from tests.support.restarts import SERVE, Activated, SteadyCalls
from tests.support.running import eventually, run

SYSTEMD = Path(__file__).parents[3] / "deploy/systemd"
UNIT = (SYSTEMD / "etcd-retry-proxy.service").read_text().replace("/opt/etcd-retry-proxy", sys.prefix)
SECOND = (SYSTEMD / "second-service.conf").read_text().replace("/opt/etcd-retry-proxy", sys.prefix)
SOCKET = (SYSTEMD / "etcd-retry-proxy.socket").read_text()


async def test_systemd_accepts_the_units_and_the_drop_in(tmp_path):
    units = {"etcd-retry-proxy.service": UNIT, "etcd-retry-proxy.socket": SOCKET}
    units["k3s.service"] = "[Service]\nExecStart=/bin/true\n"
    units["etcd-retry-proxy-b.service"] = UNIT
    (tmp_path / "etcd-retry-proxy-b.service.d").mkdir()
    (tmp_path / "etcd-retry-proxy-b.service.d/second.conf").write_text(SECOND)
    for name, text in units.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "k3s.service.d").mkdir()
    shutil.copy(SYSTEMD / "k3s-drop-in.conf", tmp_path / "k3s.service.d")

    result = await run("systemd-analyze", "verify", *(tmp_path / name for name in units))

    # A misspelt setting is only a warning.
    assert str(tmp_path) not in result.stderr


async def test_the_units_serve_with_the_environment_file(tmp_path, authority, make_cluster, connect, start):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    shutil.copy(authority.cert, tmp_path)
    for role in ("client", "server"):
        identity = authority.issue(role)
        shutil.copy(identity.cert, tmp_path / f"{role}.crt")
        shutil.copy(identity.key, tmp_path / f"{role}.key")
    revoked, port = authority.issue("revoked"), str(free_port())
    (tmp_path / "revoked.crl").write_bytes(authority.revocation_list(revoked))
    text = (SYSTEMD / "environment").read_text().replace("23790", port).replace("#ETCD_", "ETCD_")
    for folder in ("/etc/etcd-retry-proxy/tls", "/var/lib/etcd-retry-proxy"):
        text = text.replace(folder, str(tmp_path))
    env = dict(line.split("=", 1) for line in text.splitlines() if line and not line.startswith("#"))
    assert "ETCD_RETRY_PROXY_ENDPOINTS" in env
    env["ETCD_RETRY_PROXY_ENDPOINTS"] = cluster.endpoints
    env["ETCD_RETRY_PROXY_METRICS_LISTEN"] = f"{HOST}:{free_port()}"
    units = configparser.ConfigParser(interpolation=None, strict=False)
    units.read_string(UNIT + SOCKET.replace("23790", port))
    service, url = units["Service"], env["ETCD_RETRY_PROXY_LISTEN"]
    env["WATCHDOG_USEC"] = service["WatchdogSec"].replace("s", "000000")
    files = set(tmp_path.iterdir())

    held = await start(Activated(service["ExecStart"].split(), [units["Socket"]["ListenStream"]], env))

    client = await connect(url, tls=authority.issue("k3s").pem)
    assert await client.call("KV/Range", pb.RangeRequest(key=b"key"), wait_for_ready=True)
    assert held.times_said("READY=1") == 1
    await eventually(lambda: held.times_said("WATCHDOG=1") > 1)
    with pytest.raises(AioRpcError):
        await (await connect(url, tls=revoked.pem)).get("key")
    # Discovery is on, and remembers the members.
    await eventually(lambda: set(tmp_path.iterdir()) - files)

    await run(*service["ExecReload"].replace("$MAINPID", str(held.proxy.pid)).split())
    await eventually(lambda: "files again" in held.process.output())
    assert await client.get("key")
    assert held.times_said("READY=1") == 1


def test_the_second_proxy_differs_only_in_its_ports_and_state():
    lines = (SYSTEMD / "environment").read_text().splitlines()
    env = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    units = configparser.ConfigParser(interpolation=None, strict=False)
    units.read_string(UNIT + SECOND)

    first, second = (
        describe(settings_of(words, env)) for words in ([], units["Service"]["ExecStart"].split()[2:])
    )

    assert {flag for flag in first if first[flag] != second[flag]} == {
        "listen",
        "metrics-listen",
        "state-dir",
    }
    assert second["state-dir"] == f"/var/lib/{units['Service']['StateDirectory']}"


def serving(endpoints, *urls):
    flags = (f"--endpoints={endpoints}", f"--metrics-listen={HOST}:{free_port()}")
    return [*SERVE, *flags, *(f"--listen={url}" for url in urls)]


async def test_a_restart_on_held_sockets_fails_no_call(shared_cluster, prefix, tmp_path_factory, start):
    tcp, path = f"{HOST}:{free_port()}", tmp_path_factory.mktemp("run") / "etcd.sock"
    urls = f"http://{tcp}", f"unix://{path}"
    held = await start(Activated(serving(shared_cluster.endpoints, *urls), [tcp, path]))

    async with (
        SteadyCalls(urls[:1], prefix + "t") as over_tcp,
        SteadyCalls(urls[1:], prefix + "u") as over_unix,
    ):
        for _ in range(2):
            await asyncio.gather(over_tcp.progress(), over_unix.progress())
            await held.restart()
        await asyncio.gather(over_tcp.progress(), over_unix.progress())

    for client in (over_tcp, over_unix):
        assert (client.figures["errors"], client.figures["wrong"]) == (None, None)
    assert held.times_said("STOPPING=1") == 2


async def test_the_watchdog_is_fed_while_etcd_is_down_and_starves_while_the_loop_hangs(tmp_path, start):
    tcp, hung = f"{HOST}:{free_port()}", tmp_path / "hung"
    handler = f"lambda *_: (open('{hung}', 'w'), time.sleep(600))"
    hang = f"import signal, time; signal.signal(signal.SIGUSR1, {handler})"
    env = running_first(hang, tmp_path) | {"WATCHDOG_USEC": "80000"}
    held = await start(Activated(serving(f"{HOST}:{free_port()}", tcp), [tcp], env))
    knock(tcp)
    await eventually(lambda: held.times_said("READY=1") and held.times_said("WATCHDOG=1") > 3)

    held.proxy.send_signal(signal.SIGUSR1)
    await eventually(hung.exists)

    pings = held.times_said("WATCHDOG=1")
    await asyncio.sleep(0.3)
    assert held.times_said("WATCHDOG=1") == pings


@pytest.mark.parametrize("mistake", ["not in --listen", "SocketMode=0600", "disable the socket unit"])
async def test_a_socket_that_cannot_be_served_safely_is_refused(mistake, tmp_path_factory, start):
    tcp, path = f"{HOST}:{free_port()}", tmp_path_factory.mktemp("run") / "etcd.sock"
    urls = [f"unix://{path}", *[tcp] * (mistake != "not in --listen")]
    flags = ["--transport=grpcio"] * (mistake == "disable the socket unit")
    held = await start(Activated([*serving(f"{HOST}:{free_port()}", *urls), *flags], [tcp, path]))
    if mistake == "SocketMode=0600":
        path.chmod(0o666)

    knock(tcp)

    await eventually(lambda: mistake in held.process.output())
    assert not held.times_said("READY=1")


def knock(authority):
    socket.create_connection(authority.split(":")).close()
