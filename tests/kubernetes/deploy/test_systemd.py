"""The systemd unit, as far as it can be checked without running systemd."""

import configparser
import shutil
import sys
from pathlib import Path

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support.running import eventually, run

SYSTEMD = Path(__file__).parents[3] / "deploy/systemd"
UNIT = (SYSTEMD / "etcd-retry-proxy.service").read_text().replace("/opt/etcd-retry-proxy", sys.prefix)


async def test_systemd_accepts_the_unit_and_the_drop_in(tmp_path):
    units = {"etcd-retry-proxy.service": UNIT, "k3s.service": "[Service]\nExecStart=/bin/true\n"}
    for name, text in units.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "k3s.service.d").mkdir()
    shutil.copy(SYSTEMD / "k3s-drop-in.conf", tmp_path / "k3s.service.d")

    result = await run("systemd-analyze", "verify", *(tmp_path / name for name in units))

    # A misspelt setting is only a warning.
    assert str(tmp_path) not in result.stderr


async def test_the_units_command_serves_with_the_environment_file(tmp_path, authority, make_cluster, connect):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    shutil.copy(authority.cert, tmp_path)
    for role in ("client", "server"):
        identity = authority.issue(role)
        shutil.copy(identity.cert, tmp_path / f"{role}.crt")
        shutil.copy(identity.key, tmp_path / f"{role}.key")
    text = (SYSTEMD / "environment").read_text().replace("23790", str(free_port()))
    for folder in ("/etc/etcd-retry-proxy/tls", "/var/lib/etcd-retry-proxy"):
        text = text.replace(folder, str(tmp_path))
    env = dict(line.split("=", 1) for line in text.splitlines() if line and not line.startswith("#"))
    assert "ETCD_RETRY_PROXY_ENDPOINTS" in env
    env["ETCD_RETRY_PROXY_ENDPOINTS"] = cluster.endpoints
    env["ETCD_RETRY_PROXY_METRICS_LISTEN"] = f"{HOST}:{free_port()}"
    unit = configparser.ConfigParser()
    unit.read_string(UNIT)
    files = set(tmp_path.iterdir())

    proxy = Process(unit["Service"]["ExecStart"].split(), cluster.folder / "proxy.log", env)
    try:
        client = await connect(env["ETCD_RETRY_PROXY_LISTEN"], tls=authority.issue("k3s").pem)
        assert await client.call("KV/Range", pb.RangeRequest(key=b"key"), wait_for_ready=True)
        # Discovery is on, and remembers the members.
        await eventually(lambda: set(tmp_path.iterdir()) - files)
    finally:
        await proxy.kill()
