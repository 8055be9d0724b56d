"""A simulated member's side of one stream."""

from collections import deque

from tests.simulation.watch import model

RELEASE = model.RELEASES[0]
_SYNC_SECONDS = 0.1
"""How often etcd serves the watches that are behind."""


class WatchSession:
    """The model of etcd's Watch service, on the simulation's clock."""

    def __init__(self, etcd, stream):
        self._etcd, self._stream = etcd, stream
        self._syncing = False
        self._view = model.Member(etcd.store.changes, RELEASE)
        self._view.revision = stream.member.revision
        self._service = model.Stream(self._view, etcd.rng, races=False)

    def take(self, request):
        self._service.handle(request)
        self.applied()

    def applied(self):
        self._view.apply(self._stream.member.revision)
        if self._service.behind and not self._syncing:
            self._syncing = True
            self._etcd.loop.call_later(self._etcd.rng.uniform(0, _SYNC_SECONDS), self._sync)
        self._send_queued()

    def _send_queued(self):
        service, member = self._service, self._stream.member
        while service.control or service.channel:
            service.send_control()
            service.send_from_channel()
        while service.wire:
            response = service.wire.popleft()
            response.header.member_id, response.header.raft_term = member.id, member.term
            self._stream.reply(response.SerializeToString())

    def _sync(self):
        self._syncing = False
        # The model's batches are tiny, and etcd's would hold all of this.
        while self._service.behind:
            self._service.sync()
            self._send_queued()


class RenewalSession:
    """etcd takes a stream's renewals one at a time."""

    def __init__(self, etcd, stream):
        self._etcd, self._stream = etcd, stream
        self._queue = deque()

    def take(self, request):
        self._queue.append(request)
        if len(self._queue) == 1:
            self._serve_next()

    def applied(self):
        pass

    def _serve_next(self):
        if self._queue:
            self._etcd.serve(_Renewal(self._stream.member, self._queue[0], self._answered))

    def _answered(self, result):
        self._stream.reply(result)
        if isinstance(result, bytes):
            self._queue.popleft()
            self._serve_next()


class _Renewal:
    path, method = "/etcdserverpb.Lease/LeaseKeepAlive", "LeaseKeepAlive"
    metadata, ended = (), False

    def __init__(self, member, request, answered):
        self.member, self.request, self._answered = member, request, answered

    def reply(self, result):
        if not self.ended:
            self.ended = True
            self._answered(result)
