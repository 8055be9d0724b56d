"""`etcd-retry-proxy serve` as a child process."""

import asyncio
import contextlib
import http.client
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process


async def http_get(authority: str, path: str, timeout: float = 10) -> tuple[int, str]:
    """The status and body of a page at `HOST:PORT`. Raises `OSError` if nothing answers."""

    def get() -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection(authority, timeout=timeout)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    return await asyncio.to_thread(get)


class Proxy:
    """A proxy before `endpoints`, on free ports. Entering waits until it is ready."""

    def __init__(self, endpoints: Sequence[str], *flags: str | Path) -> None:
        self.program: Sequence[str] = (sys.executable, "-m", "etcd_retry_proxy")
        self.endpoints = ",".join(endpoints)
        self.flags = list(flags)
        self.env: dict[str, str] = {}
        self.folder = Path(tempfile.mkdtemp(prefix="etcd-retry-proxy-"))
        self.url = f"http://{HOST}:{free_port()}"
        self.metrics_listen = f"{HOST}:{free_port()}"
        self._ready = True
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

    async def start(self, *, ready: bool = True) -> None:
        serve = [*self.program, "serve", f"--endpoints={self.endpoints}"]
        listeners = [f"--listen={self.url}", f"--metrics-listen={self.metrics_listen}"]
        self._process = Process([*serve, *listeners, *self.flags], self.folder / "proxy.log", self.env)
        await self._wait_for("/readyz" if ready else "/status", 30)

    async def get(self, path: str) -> tuple[int, str]:
        """The status and body of an admin page, such as `/readyz`."""
        return await http_get(self.metrics_listen, path)

    async def _wait_for(self, path: str, timeout: float) -> None:
        async def ok() -> bool:
            try:
                return (await self.get(path))[0] == 200
            except OSError:
                return False

        assert self._process is not None
        await self._process.wait_until(ok, f"the proxy's {path} is 200", timeout)
