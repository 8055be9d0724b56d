"""The same requests, wrapped to one cluster and plain to another, give the same replies and data.

The plain cluster is padded to the other's revision before each request, so even revisions must match.
"""

import random

import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.receipts.rig import WRITE, counts, one_member
from tests.support import Etcd, compare_mod, delete_op, get_op, put_op

LEASE, NO_LEASE = 7, 404
METHODS = {
    pb.PutRequest: ("KV/Put", pb.PutResponse),
    pb.DeleteRangeRequest: ("KV/DeleteRange", pb.DeleteRangeResponse),
    pb.TxnRequest: ("KV/Txn", pb.TxnResponse),
}


@pytest.fixture(scope="module")
async def plain(rig):
    async with one_member() as cluster, Etcd(cluster.urls[0]) as client:
        for etcd in (client, rig.direct):
            await etcd.grant(600, LEASE)
        yield client


async def answer(etcd, request):
    method, reply_type = METHODS[type(request)]
    try:
        reply = await etcd.call(method, request, reply_type)
    except AioRpcError as error:
        return error.code(), error.details()
    header = reply.header
    assert all((header.cluster_id, header.member_id, header.raft_term))
    header.cluster_id = header.member_id = header.raft_term = 0
    return reply


def changed_a_key(reply):
    if isinstance(reply, pb.TxnResponse):
        return any(changed_a_key(getattr(op, op.WhichOneof("kind"))) for op in reply.responses)
    return isinstance(reply, pb.PutResponse) or getattr(reply, "deleted", 0) > 0


async def pad(plain, revision):
    now = (await plain.get("pad")).header.revision
    while now < revision:
        now = (await plain.put("pad")).header.revision


async def both_agree(rig, plain, prefix, request, fault=None):
    """Send `request` to both. Returns the reply, and whether the fault struck."""
    armed = True
    wrapped = rig.relay.count(lambda frame: armed and WRITE in frame)
    trap = fault and getattr(rig.relay, fault)(lambda frame: armed and WRITE in frame)
    got = await answer(rig.client, request)
    armed = False

    if isinstance(got, tuple):
        assert got == await answer(plain, request), request
    else:
        # A receipt moves the revision, even if the write itself changes nothing.
        only_receipt = bool(wrapped.hits) and getattr(got, "succeeded", True) and not changed_a_key(got)
        await pad(plain, got.header.revision - (changed_a_key(got) or only_receipt))
        expected = await answer(plain, request)
        assert not isinstance(expected, tuple), request
        expected.header.revision += only_receipt
        assert got == expected, request
    assert (await rig.direct.get(prefix, prefix=True)).kvs == (await plain.get(prefix, prefix=True)).kvs
    return got, bool(trap and trap.has_sprung)


async def test_every_shape_of_kube_apiserver_and_concurrency_is_settled(rig, plain, prefix):
    key, waiter, lock = prefix + "key", prefix + "lock/7", prefix + "lock/"

    async def send(compare, success, failure=()):
        request = pb.TxnRequest(compare=compare, success=success, failure=failure)
        reply, struck = await both_agree(rig, plain, prefix, request, "lose_reply")
        assert struck
        return reply.header.revision

    def created(key, revision):
        return pb.Compare(key=key.encode(), target=pb.Compare.CREATE, create_revision=revision)

    async with rig.counting(applied=9, not_applied=3):
        # kube-apiserver: create, a conflict, update, a stale update, delete, and its compactor's turn.
        at = await send([compare_mod(key, 0)], [put_op(key, "1", lease=LEASE)])
        await send([compare_mod(key, 0)], [put_op(key, "1")], [get_op(key)])
        newer = await send([compare_mod(key, at)], [put_op(key, "2")], [get_op(key)])
        await send([compare_mod(key, at)], [put_op(key, "3")], [get_op(key)])
        await send([compare_mod(key, newer)], [delete_op(key)], [get_op(key)])
        at = await send([pb.Compare(key=key.encode(), version=0)], [put_op(key, "9")], [get_op(key)])
        # STM's commit.
        await send([compare_mod(key, at)], [put_op(key), delete_op(waiter), put_op(key + "2")], [get_op(key)])
        # Mutex: lock, lock again. Election: proclaim, resign. Mutex: unlock.
        owner = get_op(lock, prefix=True, sort_target=2, sort_order=1, limit=1)
        acquire = [created(waiter, 0)], [put_op(waiter, lease=LEASE), owner], [get_op(waiter), owner]
        at = await send(*acquire)
        await send(*acquire)
        await send([created(waiter, at)], [put_op(waiter, "leader", lease=LEASE)])
        await send([created(waiter, at)], [delete_op(waiter)])
        await both_agree(rig, plain, prefix, delete_op(key).delete, "lose_reply")


class Requests:
    """Random requests on six keys, so that they often meet."""

    def __init__(self, seed, prefix):
        self.random = random.Random(seed)
        self.keys = [f"{prefix}{name}".encode() for name in "abcdef"]
        self.revisions = [1]

    def chance(self, of):
        return self.random.random() < of

    def span(self):
        key, end = sorted(self.random.sample(self.keys, 2), reverse=self.chance(0.1))
        return {"key": key, "range_end": end + b"z"} if self.chance(0.4) else {"key": key}

    def revision(self):
        return self.random.choice(self.revisions[-6:])

    def put(self):
        put = pb.PutRequest(key=self.random.choice(self.keys), prev_kv=self.chance(0.6))
        put.ignore_value, put.ignore_lease = self.chance(0.1), self.chance(0.1)
        if not put.ignore_value:
            put.value = b"%d" % self.random.randrange(4)
        if not put.ignore_lease and self.chance(0.3):
            # A put that is wrong in two ways gets either error, depending on whether it is in a Txn.
            put.lease = NO_LEASE if self.chance(0.15) and not put.ignore_value else LEASE
        return pb.Op(put=put)

    def delete(self):
        return pb.Op(delete=pb.DeleteRangeRequest(**self.span(), prev_kv=self.chance(0.5)))

    def write(self):
        return self.put() if self.chance(0.65) else self.delete()

    def read(self):
        read = pb.RangeRequest(**self.span())
        for field, value in {
            "limit": self.random.randint(1, 2),
            "revision": self.revision() if self.chance(0.9) else 1 << 40,
            "sort_order": self.random.randint(1, 2),
            "sort_target": self.random.randint(1, 4),
            "serializable": True,
            "keys_only": True,
            "count_only": True,
            "min_mod_revision": self.revision(),
            "max_create_revision": self.revision(),
        }.items():
            if self.chance(0.15):
                setattr(read, field, value)
        return pb.Op(range=read)

    def compare(self):
        target, operand = self.random.choice(
            [
                (pb.Compare.VERSION, {"version": self.random.randrange(3)}),
                (pb.Compare.CREATE, {"create_revision": self.revision()}),
                (pb.Compare.MOD, {"mod_revision": self.revision()}),
                (pb.Compare.VALUE, {"value": b"1"}),
                (pb.Compare.LEASE, {"lease": LEASE}),
            ]
        )
        return pb.Compare(**self.span(), target=target, result=self.random.choice([0, 1, 2, 3, 3]), **operand)

    def some(self, make, least, most):
        return [make() for _ in range(self.random.randint(least, most))]

    def next(self):
        if self.chance(0.3):
            op = self.write()
            return op.put if op.HasField("put") else op.delete
        success = [*self.some(self.read, 0, 2), *self.some(self.write, 1, 3), *self.some(self.read, 0, 2)]
        if self.chance(0.1):
            self.random.shuffle(success)
        failure = self.some(self.write if self.chance(0.05) else self.read, 0, 2)
        return pb.TxnRequest(compare=self.some(self.compare, 0, 1), success=success, failure=failure)


async def test_random_requests_get_the_same_replies_and_leave_the_same_data(rig, plain, prefix):
    requests, before, struck = Requests(1, prefix), await counts(rig.proxy), 0
    for _ in range(300):
        request = requests.next()
        fault = requests.random.choices(["lose_reply", "drop_request", None], [6, 1, 13])[0]
        reply, was_struck = await both_agree(rig, plain, prefix, request, fault)
        struck += was_struck
        if not isinstance(reply, tuple) and changed_a_key(reply):
            requests.revisions.append(reply.header.revision)
    added = await counts(rig.proxy) - before
    assert added["applied"] + added["not_applied"] == struck
    assert added["applied"] >= 30
    assert added["not_applied"] >= 10
