"""A plain etcd client. It never resends a call, so a test sees exactly what the server answered."""

import asyncio

import grpc
from grpc import aio

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._wire import etcd_pb2 as pb

_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 200,
}
_PERMISSIONS = {"read": 0, "write": 1, "readwrite": 2}


def _bytes(text):
    return text.encode() if isinstance(text, str) else text


def prefix_end(prefix):
    prefix = _bytes(prefix)
    return prefix[:-1] + bytes([prefix[-1] + 1]) if prefix else b"\0"


def _span(key, prefix):
    return {"key": _bytes(key) or b"\0", "range_end": prefix_end(key)} if prefix else {"key": _bytes(key)}


def put_op(key, value=b"", **fields):
    return pb.Op(put=pb.PutRequest(key=_bytes(key), value=_bytes(value), **fields))


def get_op(key, *, prefix=False, **fields):
    return pb.Op(range=pb.RangeRequest(**_span(key, prefix), **fields))


def delete_op(key, *, prefix=False, **fields):
    return pb.Op(delete=pb.DeleteRangeRequest(**_span(key, prefix), **fields))


def compare_mod(key, revision):
    """`mod_revision(key) == revision`, the guard of every write that kube-apiserver sends."""
    return pb.Compare(target=pb.Compare.MOD, key=_bytes(key), mod_revision=revision)


def encode(*fields):
    """A message that our protos lack, from the values of its fields 1, 2, ...: numbers, text or bytes."""

    def varint(number):
        return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])

    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(_bytes(value))) + _bytes(value)
        for number, value in enumerate(fields, 1)
    )


def _path(method):
    return method if method.startswith("/") else f"/etcdserverpb.{method}"


def _serialize(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


class Etcd:
    """One connection to a member, a relay or a proxy. Use `async with`, or the `connect` fixture.

    Keys and values may be text or bytes. Extra keywords of `put`, `get` and `delete` are request fields
    (`prev_kv=True`, `lease=7`, `serializable=True`). Every unary call also takes `timeout` (seconds, or None
    for no deadline) and `metadata`. A failure raises `grpc.aio.AioRpcError`, with `.code()` and `.details()`.

    `tls` is a `Pem`, such as `identity.pem`. `metadata` goes with every call. `options` are gRPC's.
    """

    def __init__(self, url, *, tls=None, metadata=(), options=()):
        address = parse_endpoint(url)
        target = f"unix:{address.host}" if address.scheme == "unix" else address.authority
        options = list((_OPTIONS | dict(options)).items())
        if address.scheme == "https":
            tls = tls or Pem()
            self.channel = aio.secure_channel(
                target, grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert), options
            )
        else:
            self.channel = aio.insecure_channel(target, options)
        self.metadata = tuple(metadata)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.channel.close()

    async def call(self, method, request=b"", reply=None, *, timeout=20, metadata=(), wait_for_ready=False):
        """Any unary call, by `KV/Range` or a whole `/path`. Returns bytes, or a message of type `reply`."""
        answer = await self.channel.unary_unary(_path(method))(
            _serialize(request),
            timeout=timeout,
            metadata=(*self.metadata, *metadata),
            wait_for_ready=wait_for_ready,
        )
        return reply.FromString(answer) if reply else answer

    def stream(self, method, reply=None, *, timeout=None, metadata=()):
        """Any streaming call. For a server stream, `send` the request and then `half_close`."""
        call = self.channel.stream_stream(_path(method))(
            timeout=timeout, metadata=(*self.metadata, *metadata)
        )
        return Stream(call, reply)

    # Keys

    async def put(self, key, value=b"", *, timeout=20, metadata=(), **fields):
        request = put_op(key, value, **fields).put
        return await self.call("KV/Put", request, pb.PutResponse, timeout=timeout, metadata=metadata)

    async def get(self, key, *, timeout=20, metadata=(), **fields):
        """The whole `RangeResponse`. `prefix=True` reads every key under `key`."""
        request = get_op(key, **fields).range
        return await self.call("KV/Range", request, pb.RangeResponse, timeout=timeout, metadata=metadata)

    async def kv(self, key, **options):
        """The `KeyValue` of one key, or None."""
        return next(iter((await self.get(key, **options)).kvs), None)

    async def delete(self, key, *, timeout=20, metadata=(), **fields):
        request = delete_op(key, **fields).delete
        return await self.call(
            "KV/DeleteRange", request, pb.DeleteRangeResponse, timeout=timeout, metadata=metadata
        )

    async def txn(self, compare=(), success=(), failure=(), **options):
        """As in `txn([compare_mod(key, 7)], [put_op(key, "new")], [get_op(key)])`."""
        request = pb.TxnRequest(compare=compare, success=success, failure=failure)
        return await self.call("KV/Txn", request, pb.TxnResponse, **options)

    async def compact(self, revision, **options):
        request = pb.CompactionRequest(revision=revision, physical=True)
        return await self.call("KV/Compact", request, pb.Reply, **options)

    def watch(self, **options):
        """A watch stream with no watch yet: see `Stream.create`."""
        return self.stream("Watch/Watch", pb.WatchResponse, **options)

    # Leases

    async def grant(self, ttl, id=0, **options):
        """Returns the lease's ID."""
        request = pb.LeaseGrantRequest(ttl=ttl, id=id)
        return (await self.call("Lease/LeaseGrant", request, pb.LeaseResponse, **options)).id

    async def revoke(self, lease, **options):
        return await self.call("Lease/LeaseRevoke", pb.LeaseRequest(id=lease), pb.Reply, **options)

    async def time_to_live(self, lease, **options):
        """Seconds left, or -1 if the lease is gone."""
        request = pb.LeaseRequest(id=lease)
        return (await self.call("Lease/LeaseTimeToLive", request, pb.LeaseResponse, **options)).ttl

    def keepalive(self, **options):
        """A keepalive stream: see `Stream.renew`."""
        return self.stream("Lease/LeaseKeepAlive", pb.LeaseResponse, **options)

    # Members

    async def status(self, **options):
        return await self.call("Maintenance/Status", b"", pb.StatusResponse, **options)

    async def members(self, **options):
        request = pb.MemberListRequest(linearizable=True)
        return list(
            (await self.call("Cluster/MemberList", request, pb.MemberListResponse, **options)).members
        )

    async def add_member(self, peer_url, *, learner=True, **options):
        request = pb.MemberAddRequest(peer_urls=[peer_url], is_learner=learner)
        return await self.call("Cluster/MemberAdd", request, pb.MemberAddResponse, **options)

    async def promote_member(self, id, **options):
        return await self.call(
            "Cluster/MemberPromote", pb.MemberRequest(id=id), pb.MemberListResponse, **options
        )

    async def remove_member(self, id, **options):
        return await self.call(
            "Cluster/MemberRemove", pb.MemberRequest(id=id), pb.MemberListResponse, **options
        )

    # Auth

    async def add_user(self, name, password, prefixes=None):
        """A user with a role of the same name, as in `add_user("app", "pw", {"/app/": "readwrite"})`."""
        await self.call("Auth/UserAdd", encode(name, password))
        await self.call("Auth/RoleAdd", encode(name))
        await self.call("Auth/UserGrantRole", encode(name, name))
        for prefix, permission in (prefixes or {}).items():
            grant = encode(_PERMISSIONS[permission], prefix or b"\0", prefix_end(prefix))
            await self.call("Auth/RoleGrantPermission", encode(name, grant))

    async def enable_auth(self, cluster, root_password="root-password"):
        """Add root, turn auth on and log this client in as root. `cluster` learns the password too.

        Add other users afterwards. If they come first, etcd 3.5 can keep a stale record of root, and deny it.
        """
        await self.add_user("root", root_password)
        await self.call("Auth/AuthEnable")
        cluster.use_root_password(root_password)
        await self.login("root", root_password)

    async def login(self, name, password):
        """Send this user's token with every later call. Returns it."""
        self.metadata = tuple(pair for pair in self.metadata if pair[0] != "token")
        request = pb.AuthenticateRequest(name=name, password=password)
        token = (await self.call("Auth/Authenticate", request, pb.AuthenticateResponse)).token
        self.metadata += (("token", token),)
        return token


class Stream:
    """A streaming call. `call` is gRPC's own object. It reads only while a `receive` is or was waiting."""

    def __init__(self, call, reply):
        self.call = call
        self._reply = reply
        self._reading = None

    async def send(self, message):
        await self.call.write(_serialize(message))

    async def half_close(self):
        await self.call.done_writing()

    def cancel(self):
        self.call.cancel()

    async def receive(self, timeout=20):
        """The next reply, or None at a clean end. `TimeoutError` leaves the stream as it was."""
        # Cancelling a read would cancel the call.
        if self._reading is None:
            self._reading = asyncio.ensure_future(self.call.read())
            self._reading.add_done_callback(lambda read: read.cancelled() or read.exception())
        await asyncio.wait([self._reading], timeout=timeout)
        if not self._reading.done():
            raise TimeoutError(f"no reply on the stream in {timeout} s")
        read, self._reading = self._reading, None
        if (message := read.result()) is aio.EOF:
            return None
        return self._reply.FromString(message) if self._reply else message

    # On a watch stream

    async def create(self, key, *, prefix=False, **fields):
        """Ask for a watch, and return the next reply: `created`, unless another watch spoke first."""
        await self.send(pb.WatchRequest(create=pb.WatchCreateRequest(**_span(key, prefix), **fields)))
        return await self.receive()

    async def cancel_watch(self, watch_id):
        await self.send(pb.WatchRequest(cancel=pb.WatchCancelRequest(watch_id=watch_id)))

    async def request_progress(self):
        await self.send(pb.WatchRequest(progress=pb.WatchProgressRequest()))

    async def events_until(self, revision, timeout=20):
        """The events up to one at `revision` or later. Meanwhile no watch may be created or cancelled."""
        events = []
        while True:
            reply = await self.receive(timeout)
            assert reply is not None, "the stream ended"
            assert not reply.created, reply
            assert not reply.canceled, reply
            events += reply.events
            if events and events[-1].kv.mod_revision >= revision and not reply.fragment:
                return events

    # On a keepalive stream

    async def renew(self, lease, timeout=20):
        """Renew once. Returns the TTL, which is 0 if the lease is gone."""
        await self.send(pb.LeaseRequest(id=lease))
        return (await self.receive(timeout)).ttl
