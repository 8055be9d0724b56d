"""The real `Proxy` before a simulated etcd, on a virtual clock, for the length of one story."""

import asyncio
import gc
import random
from collections import Counter

from etcd_retry_proxy._core import records
from tests.simulation.clock import VirtualLoop
from tests.simulation.etcd import Etcd
from tests.simulation.network import Network
from tests.simulation.sidecar import Sidecar


class World:
    """A subclass tells the `story`. Only a `traced` world writes down what happens in it."""

    patience_seconds = 60
    size = 3
    """The number of members at the start."""
    look_up = None
    """The proxy's `LookUp`, in a world that has DNS."""

    def __init__(self, seed, *, traced=False):
        self.seed, self._traced = seed, traced
        self.trace, self.violations = [], []
        self.seen = Counter()
        """How often each fault, retry and ending came up."""
        self.rng = random.Random(seed)
        self.users = {}
        """By tag, each call and stream of a client. It is told when it is `sent` to a member."""
        self.seen_revision = 0
        """The highest that a caller has been told."""

    def flags(self):
        return {}

    def set_up(self):
        self.add_sidecar(**self.flags())

    def add_sidecar(self, machines=None, on_reply=None, **flags):
        self.log("{}", flags)
        sidecar = Sidecar(self, machines or tuple(self.network.machines), on_reply, flags)
        self.sidecars.append(sidecar)
        sidecar.start()
        return sidecar

    @property
    def proxy(self):
        return self.sidecars[0].proxy

    @property
    def settings(self):
        return self.sidecars[0].settings

    async def story(self):
        raise NotImplementedError

    def judge(self):
        """Add to `violations`, once the story is over."""

    def run(self):
        kept = set(vars(self))
        self.loop = VirtualLoop(lambda what, error: self.violations.append(f"{what}: {error!r}"))
        # A task's unread error is reported when the task is collected. So that the report replays, and names
        # this seed, the collector runs just once: at the end, over the objects that this story made.
        gc.disable()
        try:
            self.loop.run_until_complete(self._main())
            self.users.clear()
            for name in set(vars(self)) - kept:
                delattr(self, name)
            gc.collect(0)
        finally:
            gc.enable()
        return self

    async def _main(self):
        self.started_at = self.loop.time()
        ids = {number: number for number in range(1, self.size + 1)}
        self.etcd = Etcd(self.rng, self.log, self.applied, ids)
        self.network = Network(self.etcd, self._sent)
        self.sidecars = []
        self.set_up()
        try:
            async with asyncio.timeout(self.patience_seconds):
                await self.story()
                await asyncio.sleep(0.25)
                self.expect_no_attempts(self.users)
                for sidecar in self.sidecars:
                    await self._expect_rest(sidecar.proxy)
        except TimeoutError:
            self.violations.append("stuck: a call, a stream or the proxy still waits")
        self.judge()
        for sidecar in self.sidecars:
            await sidecar.remove()
        await asyncio.sleep(0.001)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        self._expect_none("tasks after the end", sorted(task.get_coro().__qualname__ for task in tasks))
        self._expect_none("links after the end", [link for link in self.network.links if not link.closed])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def until(self, condition, seconds, step=0.05):
        """Returns whether it came true in that time."""
        deadline = self.loop.time() + seconds
        while not (holds := condition()) and self.loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(step)
        return bool(holds)

    async def _expect_rest(self, proxy):
        """With its clients gone, the proxy must hold on to nothing."""
        await proxy.drain()

        def held():
            levels = proxy.levels()
            return levels.held_calls or levels.held_bytes

        # The proxy's own upkeep may be held for a moment longer. A leak stays.
        await self.until(lambda: not (held() or proxy._context.calls), 10, step=0.1)
        self._expect_none("held calls", held())
        self._expect_none("open calls", len(proxy._context.calls))
        self._expect_none("open streams", sum(proxy.levels().open_streams.values()))

    def expect_no_attempts(self, tags):
        calls = [call for link in self.network.links for call in link.calls]
        self._expect_none("attempts", [str(call) for call in calls if call.tag in tags])

    def _expect_none(self, what, left):
        if left:
            self.violations.append(f"leaked {what}: {left}")

    def _sent(self, call):
        if call.tag:
            self.log("sent: {}", call)
            self.users[call.tag].sent(call, self.loop.time())

    def applied(self, call, change):
        if call.tag:
            self.users[call.tag].applied.append(change)

    def emitted(self, sidecar, record):
        match record:
            case records.CallEnded():
                return
            case records.ClusterSummary():
                if self._traced:
                    states = " ".join(endpoint.state for endpoint in record.endpoints)
                    leader = record.leader_id or "none"
                    self.log("{}: {}; leader {}, writable={}", sidecar, states, leader, record.writable)
                return
            case records.Retried():
                self.seen[f"retry: {record.reason}"] += 1
            case records.StreamResumed():
                self.seen[f"resume of {record.method}: {record.reason}"] += 1
            case records.WriteDoubted():
                subject = "doubt of a change" if "Member" in record.method else "doubt"
                self.seen[f"{subject}: {record.resolution}"] += 1
            case records.Restored() if not self.may_seem_restored():
                self.violations.append(f"false restore: the proxy reported {record}")
            case records.Problem(what="internal error"):
                self.violations.append(f"the proxy reported {record}")
        self.log("{}: {}", sidecar, record)

    def complain(self, violation):
        self.log("VIOLATION: {}", violation)
        self.violations.append(violation)

    def may_seem_restored(self):
        return False

    def log(self, template, *values):
        if self._traced:
            text = " ".join(template.format(*values).split())
            self.trace.append(f"{self.loop.time() - self.started_at:8.4f}  {text[:300]}")
