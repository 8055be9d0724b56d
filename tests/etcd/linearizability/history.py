"""Running the Go program that records and checks histories."""

import contextlib
import json
import secrets
import signal

from etcd_retry_proxy._lab.process import Process
from tests.support import run
from tools import toolchain


@contextlib.asynccontextmanager
async def recording(file, proxies, cluster, *flags):
    """Inside, clientv3 clients call through `proxies`. Afterwards `file` has their history."""
    log = file.with_suffix(".log")
    log.unlink(missing_ok=True)
    through = ",".join(proxy.url for proxy in proxies)
    places = ["-through", through, "-direct", cluster.endpoints, "-prefix", f"/{secrets.token_hex(4)}/"]
    recorder = Process([toolchain.path("histories"), "record", *places, *flags, file], log)

    async def started():
        return "recording" in recorder.output()

    try:
        await recorder.wait_until(started, "the clients run", 60)
        yield
        recorder.signal(signal.SIGTERM)
        assert await recorder.wait(120) == 0, recorder.output()
    finally:
        await recorder.kill()


async def check(file, timeout="60s"):
    """The history's violations, and for each endpoint how many calls ended in each way."""
    done = await run(
        toolchain.path("histories"), "check", "-timeout", timeout, file, check=False, timeout=600
    )
    assert done.stdout, done.stderr
    verdict = json.loads(done.stdout)
    assert bool(done.returncode) == bool(verdict["Violations"])
    return verdict["Violations"], verdict["Counts"]
