"""The outline of a chunk agrees with protobuf's own reading of it."""

import random

import pytest
from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.streams.chunks import outline_of
from etcd_retry_proxy._wire import etcd_pb2 as pb

# Around each size at which a varint grows.
SIZES = [*range(3), *range(115, 132), *range(16_370, 16_390), 1 << 21]


def chunk_of(**fields):
    return pb.RangeStreamResponse(range_response=fields).SerializeToString()


def test_keys_are_counted_and_the_last_is_found_at_every_size():
    rng = random.Random(0)
    for size in SIZES:
        kvs = [{"key": rng.randbytes(rng.choice([1, 200])), "value": b"\x12" * size} for _ in range(3)]
        for header in (None, pb.Header(cluster_id=1 << 63, revision=7)):
            outline = outline_of(chunk_of(kvs=kvs, header=header, more=bool(header), count=size))
            assert (outline.keys, outline.last_key, outline.header) == (3, kvs[-1]["key"], header)


def test_chunk_that_is_cut_short_is_an_error():
    chunk = chunk_of(kvs=[{"key": b"a", "value": bytes(200)}] * 2, header={"revision": 7}, count=300)
    for size in range(len(chunk)):
        with pytest.raises(DecodeError):
            outline_of(chunk[:size])
