"""Renewals, before a real member whose connection breaks."""

import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually


def renewal(lease):
    return pb.LeaseRequest(id=lease).SerializeToString()


@pytest.mark.parametrize("fault", ["drop_request", "lose_reply"])
async def test_each_renewal_gets_one_real_reply_and_a_half_close_a_clean_end(rig, client, direct, fault):
    first, second, revoked = [await direct.grant(ttl) for ttl in (30, 40, 50)]
    await direct.revoke(revoked)
    trap = getattr(rig.relay, fault)(renewal(first))
    stream = client.keepalive()
    for lease in (first, revoked, second, first):
        await stream.send(renewal(lease))
    await stream.half_close()
    replies = []
    while reply := await stream.receive():
        replies.append((reply.id, reply.ttl))
    assert replies == [(first, 30), (revoked, 0), (second, 40), (first, 30)]
    assert trap.has_sprung


async def test_a_half_close_after_the_last_reply_ends_the_stream(client, direct):
    stream = client.keepalive()
    assert await stream.renew(await direct.grant(30)) == 30
    await stream.half_close()
    assert await stream.receive() is None


async def test_a_client_that_goes_quiet_loses_its_lease(rig, client, direct):
    lease = await direct.grant(2)
    sent = rig.relay.count(renewal(lease))
    stream = client.keepalive()
    assert await stream.renew(lease) == 2
    await rig.failover()

    async def expired():
        return await direct.time_to_live(lease) == -1

    await eventually(expired)
    assert sent.hits == 1
    assert await stream.renew(lease) == 0
