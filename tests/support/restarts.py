"""A proxy on sockets that outlive it, and a Go client that keeps calling while proxies come and go."""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import psutil

from etcd_retry_proxy._lab.process import Process
from tests.support.running import eventually
from tools import toolchain

# The outer shell keeps the sockets and starts the command again whenever it ends, as systemd would.
_SUPERVISE = """while :; do sh -c 'export LISTEN_PID=$$ WATCHDOG_PID=$$; exec "$@"' sh "$@"; done"""
SERVE = [sys.executable, "-m", "etcd_retry_proxy", "serve"]


class Activated:
    """`command` under `systemd-socket-activate`, which listens on each `HOST:PORT` or path in `streams`.

    It has a notify socket, and starts at the first connection.
    """

    def __init__(self, command, streams, env=None):
        self._command, self._streams, self._env = command, streams, env or {}
        self._said = []

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._notified = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notified.bind(f"{self._folder.name}/notify")
        self._notified.setblocking(False)
        env = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "NOTIFY_SOCKET": self._notified.getsockname()}
        flags = [f"--listen={stream}" for stream in self._streams]
        flags += [f"--setenv={name}={value}" for name, value in (env | self._env).items()]
        command = ["systemd-socket-activate", *flags, "sh", "-c", _SUPERVISE, "sh", *self._command]
        self.process = Process(command, Path(self._folder.name, "log"))
        await eventually(lambda: self.process.output().count("Listening on") == len(self._streams))
        return self

    async def __aexit__(self, *_):
        self.process.freeze()
        for child in psutil.Process(self.process.pid).children():
            child.kill()
        await self.process.kill()
        self._notified.close()
        self._folder.cleanup()

    @property
    def proxy(self):
        [child] = psutil.Process(self.process.pid).children()
        return child

    def times_said(self, state):
        try:
            while True:
                self._said.append(self._notified.recv(4096).decode())
        except BlockingIOError:
            return self._said.count(state)

    async def restart(self):
        starts = self.times_said("READY=1")
        self.proxy.terminate()
        await eventually(lambda: self.times_said("READY=1") > starts, 60)


class SteadyCalls:
    """Afterwards, `figures` has `calls`, `longest`, `errors` and `wrong`."""

    def __init__(self, urls, prefix="/steady/", identity=None):
        self._flags = [f"-endpoints={','.join(urls)}", f"-prefix={prefix}"]
        self._flags += identity.client_flags if identity else []

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._process = Process(
            [toolchain.path("steady-calls"), *self._flags], Path(self._folder.name, "log")
        )
        return self

    async def __aexit__(self, *_):
        with self._folder:
            await self._process.stop()
            self.figures = self._latest()

    async def progress(self, calls=40):
        goal = self._latest()["calls"] + calls
        await eventually(lambda: self._latest()["calls"] >= goal, 60)

    def _latest(self):
        *lines, _unfinished = self._process.output().split("\n")
        return json.loads(lines[-1]) if lines else {"calls": 0}
