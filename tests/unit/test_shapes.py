"""The quick look at a Txn never passes one that the full reading would keep from carrying a receipt."""

import random

import pytest

from etcd_retry_proxy._core.retry import methods, receipts, shapes
from etcd_retry_proxy._core.retry.receipts import Skip
from etcd_retry_proxy._wire import etcd_pb2 as pb

PREFIX = b"/p/"
GET = {"range": {"key": b"key"}}
PUT = {"put": {"key": b"key", "value": b"value"}}
DELETE = {"delete": {"key": b"key"}}


def txn(*success, failure=(GET,), revision=7, **compare):
    unchanged = {"target": pb.Compare.MOD, "key": b"key", "mod_revision": revision} | compare
    return pb.TxnRequest(compare=[unchanged], success=success, failure=failure).SerializeToString()


USUAL = [
    txn(PUT),
    txn(PUT, failure=(), revision=0),
    txn(DELETE, revision=1 << 40),
    txn({"put": {"key": b"key", "value": bytes(200), "lease": (1 << 63) - 1}}),
]
BARRED = [
    (txn(PUT, failure=[PUT]), Skip.WRITING_FAILURE_BRANCH),
    (txn(PUT, failure=[{"range": {"key": b"key", "revision": 3}}]), Skip.READS_A_REVISION),
    (txn(PUT, failure=[{"range": {"key": b"/p/0"}}]), Skip.COVERS_PREFIX),
    (txn(PUT, key=b"/p/0"), Skip.COVERS_PREFIX),
    (txn(PUT, key=b"/", range_end=b"0"), Skip.COVERS_PREFIX),
    (txn({"put": {"key": b"/p/0", "value": b"v"}}), Skip.COVERS_PREFIX),
    (txn({"delete": {"key": b"/", "range_end": b"0"}}), Skip.COVERS_PREFIX),
    (txn({"put": {"key": b"key", "value": bytes(3 << 19)}}), Skip.SIZE_LIMIT),
    (txn(PUT, PUT), Skip.OVERLAPPING_WRITES),
    (txn({"txn": {"success": [PUT]}}), Skip.NESTED_TXN),
    (txn(PUT) + b"\x20\x01", Skip.UNKNOWN_FIELDS),
    (txn(PUT)[:-1], Skip.UNKNOWN_FIELDS),
    (txn(GET), None),
]


def test_the_writes_of_kube_apiserver_are_known():
    large = txn({"put": {"key": b"key", "value": bytes(1 << 20)}})
    assert all(map(shapes.writes_one_key, [*USUAL, large]))


@pytest.mark.parametrize("case", range(len(BARRED)))
def test_a_txn_that_nearly_has_their_shape_keeps_its_obstacle(case):
    request, obstacle = BARRED[case]
    assert receipts.as_write(methods.TRANSACTION, request, PREFIX) is obstacle


def test_whatever_is_known_after_damage_still_parses_as_one_plain_write():
    rng, known = random.Random(0), 0
    seeds = USUAL + [request for request, _ in BARRED if len(request) < 100]
    for _ in range(20_000):
        damaged = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.choice((0, 1, 1, 1))] = rng.randbytes(rng.choice((0, 1, 1, 1)))
        request = bytes(damaged)
        if shapes.writes_one_key(request) and PREFIX not in request:
            known += 1
            parsed = pb.TxnRequest.FromString(request)
            assert [op.WhichOneof("kind") for op in parsed.success] in (["put"], ["delete"]), request
            assert receipts._obstacle(parsed, PREFIX) is None, request
    assert known > 500
