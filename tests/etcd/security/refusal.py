"""Running a `serve` that should not start."""

import sys

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.support.running import run


async def refusal(*flags):
    """The one line with which `serve` exits. Unless `flags` say otherwise, it gets free loopback ports."""
    given = {str(flag).partition("=")[0] for flag in flags}
    spare = {"--endpoints": "http://", "--listen": "http://", "--metrics-listen": ""}
    rest = [f"{flag}={scheme}{HOST}:{free_port()}" for flag, scheme in spare.items() if flag not in given]

    result = await run(
        sys.executable, "-m", "etcd_retry_proxy", "serve", *flags, *rest, check=False, timeout=30
    )

    assert result.returncode > 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr
