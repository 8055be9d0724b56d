"""`etcd-retry-proxy drill`, as a user runs it."""

import json
import re
import shlex
import sys

import psutil
import pytest
from click.testing import CliRunner

from etcd_retry_proxy._cli import drill as cli
from etcd_retry_proxy._lab.drill import Act
from etcd_retry_proxy._lab.faults import Fault
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._lab.report import Report, Request
from tests.support import eventually, run
from tools import toolchain


@pytest.fixture
def drill():
    return (sys.executable, "-m", "etcd_retry_proxy", "drill", "--etcd", toolchain.path("etcd"))


@pytest.mark.long
async def test_drill_compares_both_sides_draws_them_and_leaves_other_clusters_alone(
    drill, make_cluster, tmp_path
):
    other = await make_cluster(1)
    (tmp_path / "tmp").mkdir()
    theirs = dict.fromkeys(("ETCDCTL_ENDPOINTS", "ETCD_RETRY_PROXY_ENDPOINTS"), other.endpoints)
    their_revision = await other.revision()
    flags = ("--fault", " Learner ", "--duration", "1s", "--exactly-once", "--json")

    done = await run(
        *drill, *flags, "--report", tmp_path / "plot.SVG", env=theirs | {"TMPDIR": tmp_path / "tmp"}
    )

    result = json.loads(done.stdout)
    direct, proxy = (result["faults"]["learner"][side] for side in ("direct", "proxy"))
    assert direct["error_messages"]["create: etcdserver: rpc not supported for learner"] > 0
    assert proxy["calls"] > 0
    assert (proxy["errors"], proxy["wrong_answers"]) == (0, 0)
    assert f"Through the proxy: 0 of {proxy['calls']:,} calls failed" in (tmp_path / "plot.SVG").read_text()
    assert await other.revision() == their_revision
    assert not list((tmp_path / "tmp").iterdir())


async def test_command_finds_the_endpoints_meets_faults_and_gives_its_exit_code(drill, tmp_path):
    put = shlex.quote(str(toolchain.path("put-once")))
    script = f"""
        until grep -q 'drill: move' output; do sleep 0.1; done
        {put} -endpoints "$ETCD_PROXY_ENDPOINT" key value
        {put} -endpoints "$ETCD_ENDPOINTS" key value
        test "$ETCDCTL_ENDPOINTS" = "$ETCD_ENDPOINTS" && exit 7
    """
    command = [*drill, "--fault", "move", "--duration", "0s", "--", "sh", "-c", script]
    process = Process(command, tmp_path / "output", {"ETCDCTL_ENDPOINTS": "stale"}, cwd=tmp_path)

    assert await process.wait() == 7, process.output()
    assert re.findall(r'"revision":(\d+)', process.output()) == ["2", "3"]


async def test_interrupted_drill_ends_its_command_and_leaves_nothing_behind(drill, tmp_path):
    (tmp_path / "tmp").mkdir()
    command = [*drill, "--fault", "freeze", "--", "sh", "-c", "echo begun; exec sleep 600"]
    process = Process(command, tmp_path / "output", {"TMPDIR": str(tmp_path / "tmp")})
    await eventually(lambda: "begun" in process.output(), timeout=60)
    # One child is the shell that would clean up after a SIGKILL.
    children = [c for c in psutil.Process(process.pid).children() if "trap" not in " ".join(c.cmdline())]
    await eventually(lambda: any(child.status() == psutil.STATUS_STOPPED for child in children))

    assert await process.stop() == 1
    assert "Traceback" not in process.output()
    assert len(children) == 5
    assert not [child for child in children if child.is_running()]
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(("side", "exit_code"), [("direct", 0), ("proxied", 1)])
def test_only_the_proxys_wrong_answers_fail_the_drill(monkeypatch, side, exit_code):
    stalled = Request("update", True, 0, 7, "[red]timed out")
    reports = {"direct": Report(), "proxied": Report(), side: Report([stalled], ["/key: told of a conflict"])}
    monkeypatch.setattr(
        cli,
        "run_until_signal",
        lambda work: work.close() or ("3.6.0", [Act("kill", [Fault("kill", "m0", 0, 1)], **reports)]),
    )

    result = CliRunner().invoke(cli.command, ["--etcd", sys.executable])

    assert result.exit_code == exit_code
    assert ("/key: told of a conflict" in result.stderr) == bool(exit_code)
    cell = "0 / 1" if exit_code else "1 / 0"
    assert re.search(rf"^kill +1( +{cell}){{4}} ", result.stdout, re.MULTILINE), result.stdout
    assert "update: [red]timed out" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fault", "flood"], "'flood' is not one of"),
        (["--duration", "soon"], "'soon' is not a duration"),
        (["--report", "plot.txt"], "must end in one of .png"),
        (["--report", "nowhere/plot.png"], "'nowhere' is not a folder"),
        (["--json", "--", "true"], "COMMAND replaces"),
        (["--", "no-such-program"], "'no-such-program' is not a program"),
    ],
)
def test_bad_input_is_named_before_anything_starts(arguments, message):
    result = CliRunner().invoke(cli.command, ["--etcd", sys.executable, *arguments])

    assert result.exit_code == 2
    assert message in result.stderr
