"""The lab's proxy, with what only tests ask of it."""

import json
from typing import Any

from etcd_retry_proxy._lab import proxy
from etcd_retry_proxy._lab.process import LocalError, Process
from tests.support.metrics import Metrics

METRIC_PREFIX = "etcd_retry_proxy_"


class Proxy(proxy.Proxy):
    """A proxy before `endpoints`, on free ports that it keeps through restarts.

        async with Proxy(cluster.endpoints, "--exactly-once") as proxy:
            ...  # Clients dial proxy.url.
            await proxy.metric("retries_total", method="KV/Txn")

    `listen` is `http`, `https` (pass the certificate flags too), `unix` or a whole URL. Entering waits for
    `/readyz` or, with `ready=False`, only for `/status`. Each start reads `endpoints`, `flags` and `env`.
    """

    def __init__(self, endpoints, *flags, listen="http", env=None, ready=True, program=None):
        super().__init__([endpoints] if isinstance(endpoints, str) else endpoints, *flags)
        self.program, self.env, self._ready = program or self.program, dict(env or {}), ready
        if listen == "unix":
            self.url = f"unix://{self.folder}/etcd.sock"
        else:
            self.url = listen if "://" in listen else self.url.replace("http", listen)

    @property
    def process(self) -> Process:
        """The latest run, for `pid`, `signal`, `freeze`, `thaw` and `wait`."""
        if self._process is None:
            raise LocalError("the proxy was never started")
        return self._process

    async def wait_ready(self, timeout: float = 30) -> None:
        await self._wait_for("/readyz", timeout)

    async def stop(self) -> int:
        """Send SIGTERM and wait for the exit code."""
        return await self.process.stop()

    async def kill(self) -> None:
        await self.process.kill()

    async def restart(self, *, kill: bool = False, ready: bool = True) -> None:
        await (self.kill() if kill else self.stop())
        await self.start(ready=ready)

    def logs(self) -> str:
        """Everything that all its runs have printed."""
        return self.process.output()

    async def status(self) -> Any:
        return json.loads((await self.get("/status"))[1])

    async def metrics(self) -> Metrics:
        return Metrics((await self.get("/metrics"))[1])

    async def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the series of `name` that carry `labels`. The `etcd_retry_proxy_` prefix is optional.

        A name that the proxy does not export is an error, so that a typo cannot pass for 0.
        """
        metrics = await self.metrics()
        for full_name in (METRIC_PREFIX + name, name):
            if metrics.declares(full_name):
                return metrics.sum(full_name, **labels)
        raise LookupError(f"the proxy has no metric {name}")
