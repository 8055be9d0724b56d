"""One proxy, as its clients and its machine see it: it takes calls, emits records, pauses and restarts."""

import asyncio
import random
import tempfile
from functools import cache, partial
from pathlib import Path

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import parse_endpoint
from tests.simulation.clock import Process
from tests.simulation.roster import url_of


@cache
def _endpoints(machines):
    return tuple(parse_endpoint(url_of(machine)) for machine in machines)


class Sidecar:
    def __init__(self, world, machines, on_reply, flags):
        """With `state_dir=True`, it gets a folder that outlasts its restarts."""
        self._world, self._loop, self.machines = world, world.loop, machines
        self._name = "proxy" + (f" {len(world.sidecars) + 1}" if world.sidecars else "")
        self._dial = partial(world.network.dial, on_reply=on_reply and partial(on_reply, self))
        self._folder = tempfile.TemporaryDirectory() if flags.pop("state_dir", False) else None
        state_dir = self._folder and Path(self._folder.name)
        self.settings = Settings(**{"endpoints": _endpoints(machines), "state_dir": state_dir} | flags)
        self.connections = {}
        """Each open call or stream of a client, and whom to tell if the proxy goes away under it."""

    def __repr__(self):
        return self._name

    def start(self):
        self._process = Process()
        self.started_at = self.running_since = self._loop.time()
        self._loop.run_in(self._process, self._run)

    def _run(self):
        world = self._world
        emit, rng = partial(world.emitted, self), random.Random(world.rng.random())
        self.proxy = Proxy(self.settings, self._dial, emit, rng, world.look_up)
        self._running = asyncio.create_task(self.proxy.run())

    @property
    def paused(self):
        return self._process.backlog is not None

    async def pause(self, seconds):
        if not self.paused:
            self._loop.pause(self._process)
            self.running_since = self._loop.time() + seconds
            await asyncio.sleep(seconds)
            self._loop.resume(self._process)

    async def stop(self):
        await self._world.until(lambda: not self.paused, 100)
        await asyncio.sleep(0)
        for connection, broken in list(self.connections.items()):
            broken()
            connection.cancel()
        if self._running.done():
            self._world.violations.append(f"the proxy stopped: {self._running.exception()!r}")
        self._running.cancel()
        await asyncio.wait([self._running])

    async def remove(self):
        await self.stop()
        if self._folder:
            self._folder.cleanup()

    def call(self, path, caller, request, responder, broken):
        return Connection(self, partial(self.proxy.call, path, caller, request, responder), broken)

    def stream(self, path, caller, client, broken):
        return Connection(self, partial(self.proxy.stream, path, caller, client), broken)

    def run(self, function):
        self._loop.run_in(self._process, function)


class Connection:
    """A client's side of one call or stream. What it sends to a paused proxy waits, in order."""

    def __init__(self, sidecar, begin, broken):
        self._sidecar = sidecar
        sidecar.connections[self] = broken
        sidecar.run(lambda: setattr(self, "_handler", begin()))

    def send(self, message):
        self._sidecar.run(lambda: self in self._sidecar.connections and self._handler.on_message(message))

    def cancel(self):
        self._sidecar.run(lambda: self.ended() and self._handler.on_cancel())

    def ended(self):
        """Returns whether it was still open."""
        return self._sidecar.connections.pop(self, None) is not None
