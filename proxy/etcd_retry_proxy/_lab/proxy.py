"""`etcd-retry-proxy serve` as a child process."""

import json
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import LocalError, Process
from etcd_retry_proxy._lab.scrape import Metrics, http_get

METRIC_PREFIX = "etcd_retry_proxy_"


class Proxy:
    """A proxy before `endpoints`, on free ports that it keeps through restarts.

        async with Proxy(cluster.endpoints, "--exactly-once") as proxy:
            ...  # Clients dial proxy.url.
            await proxy.metric("retries_total", method="KV/Txn")

    `listen` is `http`, `https` (pass the certificate flags too), `unix` or a whole URL. Entering waits for
    `/readyz` or, with `ready=False`, only for `/status`. Each start reads `endpoints`, `flags` and `env`.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str],
        *flags: str | Path,
        listen: str = "http",
        env: Mapping[str, str] | None = None,
        ready: bool = True,
        program: Sequence[str] = (sys.executable, "-m", "etcd_retry_proxy"),
    ) -> None:
        self._program = program
        self.endpoints = endpoints if isinstance(endpoints, str) else ",".join(endpoints)
        self.flags = list(flags)
        self.env = dict(env or {})
        self.folder = Path(tempfile.mkdtemp(prefix="etcd-retry-proxy-"))
        if listen == "unix":
            self.url = f"unix://{self.folder}/etcd.sock"
        else:
            self.url = listen if "://" in listen else f"{listen}://{HOST}:{free_port()}"
        self.metrics_listen = f"{HOST}:{free_port()}"
        self._ready = ready
        self._process: Process | None = None

    async def __aenter__(self) -> Self:
        try:
            await self.start(ready=self._ready)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._process:
            await self._process.kill()
        shutil.rmtree(self.folder)

    @property
    def process(self) -> Process:
        """The latest run, for `pid`, `signal`, `freeze`, `thaw` and `wait`."""
        if self._process is None:
            raise LocalError("the proxy was never started")
        return self._process

    async def start(self, *, ready: bool = True) -> None:
        serve = [*self._program, "serve", f"--endpoints={self.endpoints}"]
        listeners = [f"--listen={self.url}", f"--metrics-listen={self.metrics_listen}"]
        self._process = Process([*serve, *listeners, *self.flags], self.folder / "proxy.log", self.env)
        await self._wait_for("/readyz" if ready else "/status", 30)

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

    async def get(self, path: str) -> tuple[int, str]:
        """The status and body of an admin page, such as `/readyz`."""
        return await http_get(self.metrics_listen, path)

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

    async def _wait_for(self, path: str, timeout: float) -> None:
        async def ok() -> bool:
            try:
                return (await self.get(path))[0] == 200
            except OSError:
                return False

        await self.process.wait_until(ok, f"the proxy's {path} is 200", timeout)
