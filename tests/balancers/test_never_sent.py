"""Each proof that a request was never sent must hold when the next hop is not etcd."""

import asyncio

import pytest

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.retry.methods import PUT, WATCH
from etcd_retry_proxy._core.retry.outcomes import TIMED_OUT
from etcd_retry_proxy._core.rpc import Failure
from tests.support import put_op
from tests.transport.rig import TRANSPORTS, Client, soon

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)


async def test_write_applies_once_when_the_balancer_loses_its_member(
    member, make_relay, make_balancer, make_proxy, connect, prefix, transport
):
    """HAProxy then says REFUSED_STREAM, and nginx 502."""
    relay = await make_relay([member.url])
    client = await connect(await make_proxy(await make_balancer(relay.urls[0]), f"--transport={transport}"))
    for key in (f"{prefix}{number}" for number in range(5)):
        trap = relay.delay_request(key.encode())
        result, _ = await asyncio.gather(client.put(key), trap.release(), return_exceptions=True)
        assert (await client.kv(key)).version == 1
        assert result.details() == TIMED_OUT


@pytest.mark.parametrize("fault", ["goaway", "member lost", "balancer lost"])
async def test_no_write_that_was_called_never_sent_is_in_etcd(
    member, make_relay, make_balancer, start, connect, prefix, transport, fault
):
    behind = await make_relay([member.url])
    balancer = await make_balancer(behind.urls[0])
    before = await make_relay([balancer.url])
    before.add_distance(0.02)  # So that calls and a GOAWAY cross on the way.
    client = await start(Client(transport, parse_endpoint(before.urls[0])))
    client.stream(WATCH.path)  # An idle connection would close behind its GOAWAY, which the relay would lose.
    calls = {}

    async def write_until_one_fails():
        while not any(isinstance(end, Failure) for call in calls.values() for end in call.ends):
            key = f"{prefix}{len(calls)}".encode()
            calls[key] = client.call(PUT.path, put_op(key).put.SerializeToString())
            await asyncio.sleep(0.002)

    writing = asyncio.create_task(write_until_one_fails())
    await soon(lambda: sum(bool(call.ends) for call in calls.values()) >= 20)
    if fault == "goaway":
        await balancer.reload()
    else:
        (behind if fault == "member lost" else before).reset()
    await asyncio.wait_for(writing, 20)

    results = {key: await call for key, call in calls.items()}
    stored = {kv.key: kv.version for kv in (await (await connect(member)).get(prefix, prefix=True)).kvs}
    failed = {key: result for key, result in results.items() if isinstance(result, Failure)}
    assert set(stored.values()) == {1}
    assert results.keys() - failed.keys() <= stored.keys()
    assert not {key for key, failure in failed.items() if failure.never_sent} & stored.keys()
    if (fault, transport) == ("goaway", "native"):
        assert all(failure.never_sent for failure in failed.values())
