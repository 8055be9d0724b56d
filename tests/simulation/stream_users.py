"""The clients that hold a stream open. None of them ever opens it again."""

import asyncio
from collections import deque

from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.callers import KEYS
from tests.simulation.network import TAG
from tests.simulation.sessions import RELEASE
from tests.simulation.watch.guarantees import Client, Violation

_CATCH_UP_SECONDS = 15


class _StreamUser:
    """A `ClientStream`. With `may_lose_leader`, it is no violation to be told that there is no leader."""

    path: str
    writable = True

    def __init__(self, world, *, needs_leader=False, may_lose_leader=False):
        self._world, self._may_lose_leader = world, needs_leader and may_lose_leader
        self.tag = f"stream {len(world.users)}"
        world.users[self.tag] = self
        self.upstreams = []
        """Every stream that the proxy has opened for it."""
        self.over = False
        """It has ended, or has seen a violation."""
        self._ended = self._closing = False
        self._changed = asyncio.Event()
        metadata = ((TAG, self.tag), ("hasleader", "true"))[: 1 + needs_leader]
        self._handler = world.proxy.stream(self.path, Caller(metadata), self)

    def sent(self, call, now):
        if call.method == self.path.rpartition("/")[2]:
            self.upstreams.append(call)

    def pause(self):
        self._broke("the proxy stopped reading a client that asks for little")

    def end(self, failure):
        expected = failure and failure.message == "etcdserver: no leader" and self._may_lose_leader
        if not (self._closing or expected):
            self._broke(f"needless end: {failure}")
        self.over = self._ended = True
        self._changed.set()

    async def close(self):
        """Wait for all that it is owed, and go away."""
        if not await self._world.until(lambda: self.over or not self.owed(), _CATCH_UP_SECONDS):
            self._broke(f"it never got {self.owed()}")
        self._closing = True
        if not self._ended:
            self._handler.on_cancel()

    def owed(self):
        raise NotImplementedError

    def _ask(self, request):
        self._world.log("{}: {}", self.tag, request)
        self._handler.on_message(request.SerializeToString())

    def _broke(self, what):
        if not self.over:
            self._world.violations.append(f"{self.tag}: {what}")
        self.over = True
        self._changed.set()


class Watcher(_StreamUser):
    """It holds its stream to etcd's guarantees, as `watch/guarantees.py` states them."""

    path = "/etcdserverpb.Watch/Watch"

    def __init__(self, world, **options):
        self._judge = Client(world.etcd.store.changes, [RELEASE])
        self.arrived_at = {}
        """By revision, when its first event came."""
        super().__init__(world, **options)

    def sent(self, call, now):
        super().sent(call, now)
        if call.method == "Watch":  # A read that only tries another member moves nothing.
            self._judge.failed_over()

    def send(self, message):
        response = pb.WatchResponse.FromString(message)
        self._world.log("{} gets {}", self.tag, response)
        for event in response.events:
            self.arrived_at.setdefault(event.kv.mod_revision, self._world.loop.time())
        try:
            self._judge.received(response, RELEASE)
        except Violation as violation:
            self._broke(f"a watch is not {violation.guarantee}")
        self._changed.set()

    def owed(self):
        judge = self._judge
        events = [judge.missing(watch, judge.store.revision) for watch in judge.watches.values()]
        return [name for names in events for name in names]

    async def request(self, **kind):
        """Returns once a create or a cancel has its reply."""
        if not self.over:
            request = pb.WatchRequest(**kind)
            self._judge.asked(request, self._world.seen_revision)
            self._ask(request)
        while self._judge.awaited is not None and not self.over:
            self._changed.clear()
            await self._changed.wait()

    async def act(self):
        rng, watches = self._world.rng, self._judge.watches
        step = rng.choice(["create", "create", "cancel", "progress", "stall"]) if watches else "create"
        if step == "create" and len(watches) < 3:
            revision = self._world.etcd.store.revision
            create = pb.WatchCreateRequest(
                key=rng.choice(KEYS),
                range_end=rng.choice([b"", b"/c"]),
                start_revision=rng.choice([0, max(revision - rng.randint(-1, 4), 1)]),
                prev_kv=rng.random() < 0.5,
                fragment=rng.random() < 0.5,
            )
            await self.request(create=create)
        elif step == "cancel":
            await self.request(cancel={"watch_id": rng.choice(list(watches))})
        elif step == "progress":
            await self.request(progress={})
        elif step == "stall":
            self.writable = False
            await asyncio.sleep(rng.uniform(0, 0.2))
            self.writable = True
            if not self.over:
                self._handler.on_writable()


class Renewer(_StreamUser):
    """It renews a new lease each time, so that a reply names its request."""

    path = "/etcdserverpb.Lease/LeaseKeepAlive"

    def __init__(self, world, **options):
        self._unanswered = deque()
        self._lease = 1000
        super().__init__(world, **options)

    def send(self, message):
        lease = pb.LeaseResponse.FromString(message).id
        if not self._unanswered or self._unanswered.popleft() != lease:
            self._broke(f"the reply for lease {lease} is out of turn")

    def owed(self):
        return list(self._unanswered)

    async def act(self):
        if not self.over:
            self._lease += 1
            self._unanswered.append(self._lease)
            self._ask(pb.LeaseRequest(id=self._lease))
