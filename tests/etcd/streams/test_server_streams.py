"""Snapshot and Observe are sent again until their first message, and never after it."""

import contextlib
import hashlib

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.support import get_op
from tests.support.etcd import encode

# More than the connections on the way can hold, so a client that stops reading stops the transfer.
MEGABYTES = 32
SMALL_WINDOW = {"grpc.http2.bdp_probe": 0}


def field(message, number):
    return b"".join(f.data for f in UnknownFieldSet(Empty.FromString(message)) if f.field_number == number)


async def begin(client, method, request):
    stream = client.stream(method)
    await stream.send(request)
    await stream.half_close()
    return stream


async def read_all(stream):
    messages = []
    while (message := await stream.receive()) is not None:
        messages.append(message)
    return messages


async def fill(etcd, prefix):
    for number in range(MEGABYTES * 4):
        await etcd.put(f"{prefix}{number:03}", bytes(1 << 18))


async def whole_after_two_faults(relay, client, method, request, marker):
    traps = relay.drop_request(marker), relay.lose_reply(marker)
    messages = await read_all(await begin(client, method, request))
    assert [trap.has_sprung for trap in traps] == [True, True]
    return messages


async def assert_a_break_after_the_first_message_is_an_error(relay, client, method, request, marker):
    sent = relay.count(marker)
    stream = await begin(client, method, request)
    assert await stream.receive()
    relay.reset()
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        await read_all(stream)
    assert (ended.value.code(), sent.hits) == (grpc.StatusCode.UNAVAILABLE, 1)


@pytest.mark.long
async def test_a_snapshot_is_retried_but_never_spliced(rig, connect, direct, prefix):
    await fill(direct, prefix)
    client = await connect(rig.proxy, options=SMALL_WINDOW)
    # The request has no fields. An unknown one lets the relay find it.
    call = (rig.relay, client, "Maintenance/Snapshot", encode(prefix), prefix.encode())
    snapshot = b"".join(field(message, 3) for message in await whole_after_two_faults(*call))
    assert len(snapshot) > MEGABYTES << 20
    assert hashlib.sha256(snapshot[:-32]).digest() == snapshot[-32:]
    await assert_a_break_after_the_first_message_is_an_error(*call)


async def test_a_range_stream_is_unimplemented_exactly_where_etcd_says_so(client, prefix, etcd_version):
    """kube-apiserver falls back to Range on that code."""
    expected = grpc.StatusCode.OK if etcd_version >= (3, 7) else grpc.StatusCode.UNIMPLEMENTED
    range_stream = client.channel.unary_stream("/etcdserverpb.KV/RangeStream")
    for _ in range(30):
        call = range_stream(get_op(prefix).range.SerializeToString(), timeout=20)
        with contextlib.suppress(grpc.aio.AioRpcError):
            assert [message async for message in call]
        assert await call.code() == expected
