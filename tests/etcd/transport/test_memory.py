"""Requests count against a limit while they are in flight. `bench/footprint.py` measures the memory."""

import asyncio

import grpc
import pytest

from tests.support import STEADY_LEADER, eventually


@pytest.mark.parametrize("flags", [(), ("--exactly-once",)], ids=["default", "exactly-once"])
async def test_writes_to_a_frozen_member_are_refused_past_the_limit(make_cluster, make_proxy, connect, flags):
    cluster = await make_cluster(1, flags=STEADY_LEADER)
    proxy = await make_proxy(cluster, "--max-held-bytes=4MiB", "--max-request-bytes=2MiB", *flags)
    client = await connect(proxy)
    await client.put("warm")
    cluster.members[0].freeze()
    puts = [asyncio.ensure_future(client.put(f"/{number}", bytes(1_000_000))) for number in range(12)]
    await eventually(lambda: sum(put.done() for put in puts) == 8)
    refused = [put.exception() for put in puts if put.done()]
    cluster.members[0].thaw()
    await asyncio.wait(puts)

    too_many = grpc.StatusCode.RESOURCE_EXHAUSTED, "etcdserver: too many requests"
    assert {(error.code(), error.details()) for error in refused} == {too_many}
    assert await proxy.metric("shed_total", reason="held_bytes") == 8
    applied = {kv.key for kv in (await client.get("/", prefix=True, keys_only=True)).kvs}
    assert not applied & {b"/%d" % number for number, put in enumerate(puts) if put.exception() in refused}
    await asyncio.gather(*(client.put("again", bytes(1_000_000)) for _ in range(4)))
