"""A simulated member's side of one stream."""

from collections import deque

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch import model

RELEASE = model.RELEASES[0]
_SYNC_SECONDS = 0.1
"""How often etcd serves the watches that are behind."""


class WatchSession:
    """The model of etcd's Watch service, on the simulation's clock."""

    def __init__(self, etcd, stream):
        self._etcd, self._stream = etcd, stream
        self._syncing = False
        self._view = model.Member(stream.member.store.changes, RELEASE)
        self._view.revision = stream.member.revision
        self._service = model.Stream(self._view, etcd.rng, races=False)

    def take(self, request):
        asked = pb.WatchRequest.FromString(request)
        # Rights are checked when a watch is created, and never again.
        if asked.HasField("create") and (error := self._etcd.objection(self._stream, asked.create.key)):
            code = error.failure.code.name.title().replace("_", "")
            reason = f"rpc error: code = {code} desc = {error.failure.message}"
            refusal = pb.WatchResponse(watch_id=-1, created=True, canceled=True, cancel_reason=reason)
            refusal.header.revision = self._stream.member.revision
            self._service.control.append(refusal)
        else:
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
            header = response.header
            header.cluster_id, header.member_id, header.raft_term = self._etcd.id, member.id, member.term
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
            self._etcd.serve(_Renewal(self._stream, self._queue[0], self._answered))

    def _answered(self, result):
        self._stream.reply(result)
        if isinstance(result, bytes):
            self._queue.popleft()
            self._serve_next()


class _Renewal:
    path, method = "/etcdserverpb.Lease/LeaseKeepAlive", "LeaseKeepAlive"
    ended = is_direct = False

    def __init__(self, stream, request, answered):
        self.member, self.request, self._answered = stream.member, request, answered
        self.metadata = tuple(pair for pair in stream.metadata if pair[0] == "token")

    def reply(self, result):
        if not self.ended:
            self.ended = True
            self._answered(result)
