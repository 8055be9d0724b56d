"""Running the commands that an operator runs."""

import asyncio
import sys
from typing import NamedTuple

from click.testing import CliRunner

from etcd_retry_proxy._cli import main
from tests.support import run


class Checked(NamedTuple):
    code: int
    output: str

    def lines(self, level):
        return [line.split(None, 1)[1] for line in self.output.splitlines() if line.startswith(level + " ")]

    @property
    def problem(self):
        """The only one."""
        assert (self.code, len(self.lines("PROBLEM"))) == (1, 1), self.output
        return self.lines("PROBLEM")[0]


async def check(*flags, **options):
    done = await run(sys.executable, "-m", "etcd_retry_proxy", "check", *flags, check=False, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return Checked(done.returncode, done.stdout + done.stderr)


async def status(proxy):
    """What `status` prints."""
    arguments = ["status", f"--metrics-listen={proxy.metrics_listen}"]
    return (await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)).output
