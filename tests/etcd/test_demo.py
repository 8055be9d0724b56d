"""`etcd-retry-proxy demo`, as a user runs it."""

import re
import signal
import sys

import psutil
import pytest

from etcd_retry_proxy._lab.process import Process
from tests.support import eventually, run
from tools import toolchain

DEMO = (sys.executable, "-m", "etcd_retry_proxy", "demo")


@pytest.fixture
async def start_demo(tmp_path):
    """Starts the demo with its temporary files in `tmp_path/tmp`."""
    (tmp_path / "tmp").mkdir()
    started = []

    def start(*flags):
        command = [*DEMO, "--etcd", toolchain.path("etcd"), *flags]
        started.append(Process(command, tmp_path / "output", {"TMPDIR": str(tmp_path / "tmp")}))
        return started[-1]

    yield start
    for demo in started:
        await demo.stop()


def servers(demo):
    return [child for child in psutil.Process(demo.pid).children() if child.name() != "sh"]


@pytest.mark.long
async def test_demo_compares_both_sides_stays_up_with_keep_and_cleans_up(start_demo, connect, tmp_path):
    demo = start_demo("--keep")
    await eventually(lambda: "# the leader" in demo.output() or not demo.running, timeout=180)
    output = demo.output()
    assert demo.running, output

    side = r" +(\d+) +(\d+) +[\d.]+ s"
    rows = [list(map(int, row)) for row in re.findall(rf"^Leader \D+\d+{side}{side}", output, re.MULTILINE)]
    direct_calls, direct_errors, calls, errors = zip(*rows, strict=True)
    assert min(*direct_calls, *calls) > 0, output
    assert sum(direct_errors) > 0, output
    assert errors == (0, 0, 0, 0), output
    assert int(re.search(r"(\d+) calls succeeded because", output)[1]) > 0

    client = await connect(re.search(r"etcdctl --endpoints (\S+)", output)[1])
    await client.put("hello", "world")
    assert (await client.kv("hello")).value == b"world"

    children = servers(demo)
    assert len(children) == 4
    demo.signal(signal.SIGINT)
    assert await demo.wait() == 0
    assert not [child for child in children if child.is_running()]
    assert not list((tmp_path / "tmp").iterdir())


async def test_interrupted_demo_leaves_nothing_behind(start_demo, tmp_path):
    demo = start_demo()
    await eventually(lambda: "never retry" in demo.output(), timeout=60)
    children = servers(demo)
    assert len(children) == 4
    assert await demo.stop() == 1
    assert "Traceback" not in demo.output()
    assert not [child for child in children if child.is_running()]
    assert not list((tmp_path / "tmp").iterdir())


async def test_demo_names_an_etcd_that_is_missing_or_does_not_start(tmp_path):
    missing = await run(*DEMO, "--etcd", tmp_path / "nowhere", check=False)
    assert missing.returncode == 2
    assert "nowhere' does not exist" in missing.stderr

    # With no --etcd, the one on PATH is taken.
    broken = tmp_path / "etcd"
    broken.write_text("#!/bin/sh\necho '[bold]unsupported platform'\nexit 3\n")
    broken.chmod(0o755)
    failed = await run(*DEMO, check=False, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert failed.returncode == 1
    assert "exit code 3" in failed.stderr
    assert "[bold]unsupported platform" in failed.stderr
    assert "Traceback" not in failed.stderr
