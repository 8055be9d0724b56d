"""The clients that make unary calls: reads, writes and changes of the member list."""

import asyncio

from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.network import TAG
from tests.simulation.oracle import Operation
from tests.simulation.roster import CHANGES

KEYS = (b"/a", b"/b")
_READ = pb.RangeRequest(key=b"/a", range_end=b"/c")
_GET = pb.Op(range=_READ)
_LARGE_BYTES = 2000


class Responder:
    def __init__(self, loop):
        self.result = loop.create_future()

    def reply(self, result):
        if not self.result.done():
            self.result.set_result(result)

    fail = reply


async def call(world, method, request, patience=None):
    """After `patience` seconds the caller gives up, by its deadline or by cancelling."""
    loop, rng, store = world.loop, world.rng, world.etcd.store
    tag = f"call {len(world.users)}"
    operation = world.users[tag] = Operation(tag, method, request.SerializeToString(), store.revision)
    caller = Caller(((TAG, tag), ("hasleader", "true"))[: rng.randint(1, 2)])
    cancel_at = None
    if patience:
        cancel_at = operation.over_at = loop.time() + patience * rng.random()
        if rng.random() < 0.5:
            # The news that a deadline has passed can be slow to come.
            caller.deadline, cancel_at = cancel_at, cancel_at + rng.choice([0, 0.03, 0.3])
    world.log("{}: {} {}", tag, method, request)
    responder = Responder(loop)
    path = f"/etcdserverpb.{'Cluster' if method in CHANGES else 'KV'}/{method}"
    handler = world.proxy.call(path, caller, operation.request, responder)
    try:
        async with asyncio.timeout_at(cancel_at):
            result = await responder.result
    except TimeoutError:
        result = None
        handler.on_cancel()
    if loop.time() < operation.over_at:
        operation.result, operation.over_at, operation.last_revision = result, loop.time(), store.revision
    if isinstance(operation.result, bytes) and method not in CHANGES:
        world.seen_revision = max(world.seen_revision, operation.reply.header.revision)
    loop.call_later(0.001, world.expect_no_attempts, [tag])
    ending = "gave up" if operation.result is None else getattr(result, "message", "answered")
    world.log("{}: {}", tag, ending)
    world.seen[ending] += 1
    return operation


def any_request(world):
    """A method and its request."""
    rng, key = world.rng, world.rng.choice(KEYS)
    kind = rng.choice(["read", "put", "delete", "update", "update", "remove", "put between reads"])
    if kind == "read":
        return "Range", _READ
    if kind in ("delete", "remove"):
        write = pb.Op(delete=pb.DeleteRangeRequest(key=key, prev_kv=rng.random() < 0.5))
    else:
        value = (b"%d" % len(world.users)).ljust(_LARGE_BYTES * (rng.random() < 0.2))
        write = pb.Op(put=pb.PutRequest(key=key, value=value, prev_kv=rng.random() < 0.5))
    if kind == "put":
        return "Put", write.put
    if kind == "delete":
        return "DeleteRange", write.delete
    if kind == "put between reads":
        exists = pb.Compare(key=key, target=pb.Compare.VERSION, result=pb.Compare.GREATER, version=0)
        return "Txn", pb.TxnRequest(compare=[exists], success=[_GET, write, _GET])
    # kube-apiserver's create if the key is absent, and its update or delete otherwise.
    kv = world.etcd.store.history[-1].get(key)
    unchanged = pb.Compare(key=key, target=pb.Compare.MOD, mod_revision=kv.mod_revision if kv else 0)
    return "Txn", pb.TxnRequest(compare=[unchanged], success=[write], failure=[_GET])


async def join_and_leave(world, url):
    """Add a learner, promote it and remove it. Only then could a late copy of the add apply again."""
    await call(world, "MemberAdd", pb.MemberAddRequest(peer_urls=[url], is_learner=True))
    if member := world.etcd.roster.find(url):
        for method in ("MemberPromote", "MemberRemove"):
            await call(world, method, pb.MemberRequest(id=member.id))
