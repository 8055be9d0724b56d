"""What `status` prints in a terminal of 80 columns."""

import re

import pytest
from click.testing import CliRunner

from etcd_retry_proxy._cli import status as cli
from etcd_retry_proxy._cli.flags import FLAGS, settings_of
from etcd_retry_proxy._config.describing import describe

SETTINGS = describe(settings_of(["--endpoints=10.0.0.1"], {}))
COMMAND = (
    "`etcdctl --endpoints=https://10.100.100.101:2379 move-leader fedcba9876543210 and so on, at length`"
)


@pytest.mark.parametrize(
    "url", ["https://10.100.100.101:2379", "https://etcd-0.etcd.a-long-namespace.svc.cluster.local:2379"]
)
def test_it_fits_and_neither_an_id_nor_a_command_is_broken(monkeypatch, url):
    endpoint = {
        "endpoint": url,
        "state": "unreachable",
        "state_seconds": 100,
        "detail": "a long cause " * 9,
        "member_id": "0123456789abcdef",
        "version": "3.6.17",
        "is_leader": True,
        "errors": 12,
        "serves": ["reads", "writes", "watches"],
        "read_seconds": 0.1234,
        "write_seconds": 0.2345,
    }
    status = {
        "ready": True,
        "reason": "",
        "cluster_id": "f" * 16,
        "leader_id": "e" * 16,
        "term": 1234,
        "held_calls": 4096,
        "open_streams": 20000,
        "endpoints": [endpoint],
        "settings": SETTINGS,
        "advice": [f"Run {COMMAND}."],
    }
    monkeypatch.setattr(cli, "status_of", lambda *_, **__: status)
    terminal = {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "COLUMNS": "80", "TERM": "xterm"}
    shown = re.sub(
        r"\x1b\[[\d;]*m", "", CliRunner().invoke(cli.command, env=terminal, catch_exceptions=False).output
    )
    assert [line for line in shown.splitlines() if len(line) > 80] == [f"advice: Run {COMMAND}."]
    for whole in ("0123456789abcdef", "reads,writes,watches", "234.5ms", "unreachable", "QUOTA"):
        assert whole in shown


def test_the_settings_that_it_shows_are_all_flags():
    assert {f"--{name}" for name in SETTINGS} <= {flag.opts[0] for flag in FLAGS}
