"""A balancer's connection carries everybody's calls, so neither a caller nor routine may disturb it."""

import asyncio

import pytest
from hyperframe.frame import GoAwayFrame

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.metadata import MAX_BYTES, MAX_ENTRIES
from etcd_retry_proxy._core.retry.methods import RANGE
from etcd_retry_proxy._core.rpc import Code
from tests.support import get_op
from tests.transport import wire as w

ODD_CALLS = {
    "the longest token": (RANGE.path, [("a", "x" * (MAX_BYTES - 64))], Code.OK),
    "the most entries": (RANGE.path, [(f"a{n}", "x" * 80) for n in range(MAX_ENTRIES)], Code.OK),
    "spaces around a value": (RANGE.path, [("a", " x ")], Code.OK),
    "an empty value": (RANGE.path, [("a", "")], Code.OK),
    "an odd name": (RANGE.path, [("a!#$%&'*+.^_`|~", "x")], Code.OK),
    "an expectation": (RANGE.path, [("expect", "100-continue")], Code.OK),
    "a 12 KB token": (RANGE.path, [("token", "x" * 12_000)], Code.RESOURCE_EXHAUSTED),
    "many entries": (RANGE.path, [(f"a{n}", "") for n in range(120)], Code.RESOURCE_EXHAUSTED),
    "a space in the path": ("/etcdserverpb.KV/Ra nge", [], Code.UNIMPLEMENTED),
    "no slash": ("etcdserverpb.KV/Range", [], Code.UNIMPLEMENTED),
    "a long path": ("/a/" + "b" * 12_000, [], Code.UNIMPLEMENTED),
    "an escape": ("/etcdserverpb.Maintenance/%44efragment", [], Code.UNIMPLEMENTED),
}


async def test_odd_calls_leave_the_shared_connection_alone(member, make_balancer, make_proxy, start):
    proxy = await make_proxy(await make_balancer(member.url))
    wire = await start(await w.Wire.to(parse_endpoint(proxy.url)))
    request, codes = get_op("key").range.SerializeToString(), {}
    for number, (name, (path, fields, _)) in enumerate(ODD_CALLS.items()):
        wire.send(w.call(2 * number + 1, path, request, ("grpc-timeout", "1S"), *fields))
        end = await wire.end_of(2 * number + 1)
        assert not isinstance(end, GoAwayFrame)
        codes[name] = Code(int(end.fields["grpc-status"]))
    assert codes == {name: code for name, (_, _, code) in ODD_CALLS.items()}
    assert "down" not in proxy.logs()


@pytest.mark.parametrize("flags", [(), ("--exactly-once",)], ids=["default", "exactly once"])
async def test_routine_goaway_disturbs_nothing(member, make_balancer, make_proxy, connect, prefix, flags):
    balancer = await make_balancer(member.url, calls=40)
    proxy = await make_proxy(balancer, *flags)
    client = await connect(proxy)
    watch = client.watch()
    await watch.create(prefix, prefix=True)

    async def write(key):
        return [(await client.put(key)).header.revision for _ in range(50)][-1]

    for _ in range(2):
        *revisions, _ = await asyncio.gather(*(write(f"{prefix}{n}") for n in range(4)), balancer.reload())
    assert len(await watch.events_until(max(revisions))) == 400
    assert [kv.version for kv in (await client.get(prefix, prefix=True)).kvs] == [100] * 4
    await asyncio.sleep(3)  # Long enough for the watch's old connection to be taken for dead, if it could be.
    assert "down" not in proxy.logs()
    assert "silence" not in proxy.logs()
