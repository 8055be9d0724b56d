"""Plain clients, each with one connection to one member. What they get is the measure for the proxy."""

from etcd_retry_proxy._core.rpc import Failure, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.auth import ROOT_TOKEN

_LOCAL_READ = pb.RangeRequest(key=b"/a", serializable=True, count_only=True).SerializeToString()


class DirectRead:
    """A serializable read. `result` is its revision or its `Failure`, if the member answers at once."""

    path, method, request = "/etcdserverpb.KV/Range", "Range", _LOCAL_READ
    is_direct, ended, tag, result = True, False, None, None

    def __init__(self, member, token):
        self.member, self.metadata = member, (("token", token),) if token else ()
        if not member.mute:
            member.etcd.serve(self)
        self.ended = True

    def reply(self, result):
        if not self.ended:
            failed = isinstance(result, RpcError)
            self.result = result.failure if failed else pb.Reply.FromString(result).header.revision

    @property
    def refused(self):
        return isinstance(self.result, Failure)


class DirectWatch:
    """Like Go's client, it logs in again and goes on when its connection breaks, and after no other error."""

    method, is_direct, ended = "Watch", True, False

    def __init__(self, member, create, metadata):
        self.member, self.metadata = member, metadata
        self._create = pb.WatchRequest(create=create)
        self.reconnected, self.failed = member.dead, False
        self._open()

    def _open(self):
        member, request = self.member, self._create.SerializeToString()
        member.etcd.when(
            lambda: not member.mute, lambda: self.ended or member.etcd.serve_stream(self, request)
        )

    def reply(self, result):
        if isinstance(result, bytes):
            response = pb.WatchResponse.FromString(result)
            self.failed |= response.canceled
            for event in response.events:
                self._create.create.start_revision = event.kv.mod_revision + 1
            return
        self.member.sessions.pop(self, None)
        if result.failure.message == "etcdserver: no leader":
            self.failed = True
        else:
            self.reconnected = True
            self.metadata = (*(pair for pair in self.metadata if pair[0] != "token"), ("token", ROOT_TOKEN))
            self.member.etcd.loop.call_soon(self._open)

    def close(self):
        self.ended = True
        self.member.sessions.pop(self, None)
