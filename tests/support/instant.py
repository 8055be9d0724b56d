"""The proxy on a transport that costs nothing, before one member that says yes to everything."""

import asyncio
import contextlib
import random
from collections import defaultdict

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support.running import eventually

_HEADER = pb.Header(cluster_id=1 << 63, member_id=1 << 62, revision=100_000, raft_term=2)
_PUT = {"put": pb.PutResponse(header=pb.Header(revision=_HEADER.revision))}
_REPLIES = {
    "/etcdserverpb.Maintenance/Status": pb.StatusResponse(
        header=_HEADER, version="3.6.17", leader=_HEADER.member_id, raft_term=_HEADER.raft_term
    ),
    "/etcdserverpb.Cluster/MemberList": pb.MemberListResponse(
        header=_HEADER, members=[{"id": _HEADER.member_id}]
    ),
    "/etcdserverpb.KV/Range": pb.RangeResponse(header=_HEADER, kvs=[{"value": bytes(1000)}], count=1),
    "/etcdserverpb.KV/Txn": pb.TxnResponse(header=_HEADER, succeeded=True, responses=[_PUT, _PUT]),
    "/etcdserverpb.Lease/LeaseGrant": pb.LeaseResponse(header=_HEADER, id=1, ttl=60),
    "/etcdserverpb.Lease/LeaseKeepAlive": pb.LeaseResponse(header=_HEADER, id=1, ttl=60),
}


class InstantLink:
    """It answers all its calls together, on the next turn of the loop. It is its own `Upstream`."""

    def __init__(self):
        self.requests = None
        """Set it to a list to have them recorded."""
        self._loop = asyncio.get_running_loop()
        self._replies = defaultdict(pb.Reply(header=_HEADER).SerializeToString)
        self._replies |= {path: reply.SerializeToString() for path, reply in _REPLIES.items()}
        self._due = []

    @property
    def heard_at(self):
        return self._loop.time()

    async def connect(self, timeout):
        pass

    def poke(self):
        pass

    def renew_if(self, vet):
        pass

    async def lost(self):
        await asyncio.Event().wait()

    def call(self, path, metadata, deadline, request, sink):
        if not self._due:
            self._loop.call_soon(self._answer)
        self._due.append((sink, path))
        if self.requests is not None:
            self.requests.append(request)
        return self

    def stream(self, path, metadata, deadline, sink):
        """One message, which is all that a probe reads."""
        self._loop.call_soon(sink.on_message, self._replies[path])
        return self

    def send(self, message):
        pass

    def keep_open(self):
        pass

    def cancel(self):
        pass

    async def close(self):
        pass

    def _answer(self):
        due, self._due = self._due, []
        for sink, path in due:
            sink.on_reply(self._replies[path])


def settings_with(**fields):
    # The endpoint is never dialled.
    return Settings(endpoints=(parse_endpoint("127.0.0.1:1"),), metrics_listen=None, **fields)


@contextlib.asynccontextmanager
async def instant_proxy(settings, emit):
    """Yields the proxy, once it is ready, and the link that all its calls take."""
    link = InstantLink()
    proxy = Proxy(settings, lambda _: link, emit, random.Random(0))
    running = asyncio.create_task(proxy.run())
    try:
        await eventually(
            lambda: not proxy.not_ready and (proxy.levels().receipt_slots or not settings.exactly_once),
            interval=0.001,
        )
        yield proxy, link
    finally:
        running.cancel()
        await asyncio.wait([running])
