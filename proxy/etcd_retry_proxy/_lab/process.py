"""Child processes that never outlive this one."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.02


class LocalError(Exception):
    """A local server did not do what it was asked."""


@functools.cache
def _reaper() -> subprocess.Popen[bytes]:
    # Children join this shell's process group, which it kills once our end of its pipe closes. That works
    # even if we die by SIGKILL and they are frozen. The kernel then hangs up on the group, hence the trap.
    return subprocess.Popen(
        ["sh", "-c", "trap '' HUP; read -r _; kill -s KILL 0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


class Process:
    """A started program, with its output appended to the file `log`. `options` go to `subprocess.Popen`.

    It gets our environment without the `ETCD_*` variables, which etcd and the proxy would read as flags,
    plus `env`.
    """

    def __init__(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.log = log
        self.frozen = False
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**inherited, **(env or {})},
                process_group=_reaper().pid,
                **options,
            )
        self.pid = self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def output(self, last_lines: int = 0) -> str:
        return "".join(self.log.read_text(errors="replace").splitlines(keepends=True)[-last_lines:])

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def freeze(self) -> None:
        """Stop it with SIGSTOP. Its connections stay open and silent."""
        if self.running and not self.frozen:
            self.signal(signal.SIGSTOP)
            # Until every thread has stopped, it could still answer a call.
            os.waitpid(self.pid, os.WUNTRACED)
            self.frozen = True

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)
        self.frozen = False

    @contextlib.contextmanager
    def starved(self, runs_seconds: float = 0.03, stops_seconds: float = 0.4) -> Iterator[None]:
        """Inside, it runs and stops in turn, as a container does that has used up its CPU quota."""
        over = threading.Event()

        def throttle() -> None:
            while not over.is_set():
                self.signal(signal.SIGSTOP)
                over.wait(stops_seconds)
                self.signal(signal.SIGCONT)
                over.wait(runs_seconds)

        # On the caller's loop, the rhythm would depend on the caller's load.
        thread = threading.Thread(target=throttle, name="starve", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    async def wait(self, timeout: float = 60) -> int:
        """Its exit code, once it has one."""
        async with asyncio.timeout(timeout):
            while (code := self._child.poll()) is None:  # noqa: ASYNC110 (no portable event for an exit)
                await asyncio.sleep(_POLL_SECONDS)
        return code

    async def stop(self) -> int:
        """Send SIGTERM and wait for the exit code."""
        self.signal(signal.SIGTERM)
        self.thaw()
        return await self.wait()

    async def kill(self) -> int:
        self.signal(signal.SIGKILL)
        self.frozen = False
        return await self.wait()

    async def wait_until(self, check: Callable[[], Awaitable[bool]], what: str, timeout: float) -> None:
        """Poll `check` until it holds. If the process exits or time runs out first, fail with its output."""
        deadline = asyncio.get_running_loop().time() + timeout
        while not await check():
            if not self.running:
                raise LocalError(f"exit code {self._child.returncode} before {what}:\n{self.output(15)}")
            if asyncio.get_running_loop().time() > deadline:
                raise LocalError(f"waited {timeout:g} s until {what}:\n{self.output(15)}")
            await asyncio.sleep(_POLL_SECONDS)
