"""What works directly works through the proxy, with the same bytes, code and message."""

import asyncio
import os
import resource

import grpc
import pytest
from grpc import aio

from etcd_retry_proxy._lab.ports import free_port
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import STEADY_LEADER, Etcd, compare_mod, get_op, put_op, reaches
from tests.support.etcd import encode


async def outcome(call):
    try:
        return await call
    except aio.AioRpcError as error:
        return error.code(), error.details()


async def test_replies_and_errors_are_etcds_own(make_cluster, make_proxy, prefix, connect):
    cluster = await make_cluster(flags=STEADY_LEADER)
    client, direct = await connect(await make_proxy(cluster)), await connect(cluster.members[0])
    key, leader = prefix.encode(), await connect(await cluster.leader())
    lease = await client.grant(600)
    written = await client.put(key, "v", lease=lease)
    future = written.header.revision + 10**6
    for member, method, request in [
        (direct, "KV/Range", pb.RangeRequest(key=key).SerializeToString() + b"\xf8\x07\x01"),  # Field 127.
        (direct, "KV/Range", pb.RangeRequest()),
        (direct, "KV/Range", pb.RangeRequest(key=key, revision=future)),
        (direct, "KV/Range", pb.RangeRequest(key=key, revision=future, serializable=True)),
        (leader, "KV/Range", pb.RangeRequest(key=key, serializable=True)),
        (direct, "KV/Txn", pb.TxnRequest(success=[get_op(key)])),
        (leader, "KV/Txn", pb.TxnRequest(compare=[compare_mod(key, 1)], success=[put_op(key)])),
        (leader, "KV/Txn", pb.TxnRequest(success=[put_op(key), put_op(key)])),
        (leader, "KV/Txn", b"\xff"),
        (leader, "KV/Put", pb.PutRequest(key=key, lease=404)),
        (leader, "KV/Put", pb.PutRequest(key=key, value=bytes(1_600_000))),
        (leader, "KV/Put", pb.PutRequest(key=key, value=bytes(3_000_000))),
        (leader, "KV/Compact", pb.CompactionRequest(revision=future)),
        (leader, "Lease/LeaseGrant", pb.LeaseGrantRequest(ttl=5, id=lease)),
        (leader, "Lease/LeaseRevoke", pb.LeaseRequest(id=404)),
        (leader, "Cluster/MemberList", b""),
        (leader, "Cluster/MemberAdd", pb.MemberAddRequest(peer_urls=["not a url"])),
        (leader, "Maintenance/Alarm", b""),
        (leader, "Maintenance/MoveLeader", pb.MemberRequest(id=404)),
        (leader, "Auth/UserGet", encode("nobody")),
        (leader, "Auth/Authenticate", encode("nobody", "x")),
        (direct, "/v3electionpb.Election/Leader", encode(prefix + "none")),
        (direct, "/grpc.health.v1.Health/Check", b""),
        (direct, "/grpc.health.v1.Health/Check", encode("other")),
        (leader, "KV/MethodOfTheFuture", b"x"),
        (leader, "/service.of.The/Future", b""),
    ]:
        assert await outcome(client.call(method, request)) == await outcome(member.call(method, request)), (
            method
        )


async def test_stream_that_etcd_refuses_at_once_keeps_etcds_status(client):
    # The request races the refusal. kube-apiserver needs this one to fall back from RangeStream.
    for _ in range(200):
        assert (await outcome(client.call("KV/MethodOfTheFuture", b"x")))[0] is grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.long
async def test_large_values_and_a_60_mb_list(make_cluster, make_proxy, connect):
    cluster = await make_cluster(1)
    client, direct = await connect(await make_proxy(cluster)), await connect(cluster.members[0])
    for n in range(40):
        await client.put(f"/big/{n}", os.urandom(1_500_000))
    everything = get_op("/big/", prefix=True).range
    listed = await client.call("KV/Range", everything)
    assert len(listed) > 60_000_000
    assert listed == await direct.call("KV/Range", everything)


async def test_request_over_the_limit_is_refused_with_both_sizes(client, prefix):
    code, message = await outcome(client.put(prefix, bytes(17 << 20)))
    assert code is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "larger than max" in message
    assert str(16 << 20) in message
    assert await client.kv(prefix) is None


async def test_burst_of_4000_calls(client, prefix):
    replies = await asyncio.gather(*(client.put(prefix, timeout=60) for _ in range(4000)))
    assert len({reply.header.revision for reply in replies}) == (await client.kv(prefix)).version == 4000


async def test_2000_connections(shared_proxy, client, prefix, start):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    await client.put(prefix, "v")
    clients = [await start(Etcd(shared_proxy.url)) for _ in range(2000)]
    for batch in range(0, 2000, 200):
        found = await asyncio.gather(*(each.kv(prefix) for each in clients[batch : batch + 200]))
        assert {kv.value for kv in found} == {b"v"}
    assert await shared_proxy.metric("process_open_fds") > 2000


async def test_client_that_pings_often_keeps_its_quiet_watch(shared_proxy, client, connect, prefix):
    # gRPC's default server hangs up at the third early ping, whether they come each 5 s or each second.
    pinging = {"grpc.keepalive_time_ms": 1000, "grpc.http2.max_pings_without_data": 0}
    watch = (await connect(shared_proxy, options=pinging)).watch()
    await watch.create(prefix)
    with pytest.raises(TimeoutError):
        await watch.receive(timeout=5.5)
    await client.put(prefix, "v")
    assert (await watch.receive()).events[0].kv.value == b"v"


@pytest.mark.parametrize("ending", ["deadline", "cancel"])
async def test_lock_waits_and_its_callers_end_reaches_etcd(client, direct, prefix, ending):
    lock = "/v3lockpb.Lock/Lock"
    await client.call(lock, encode(prefix + "lock", await client.grant(60)))
    # A poll could miss a contender that comes and goes.
    contenders = direct.watch()
    await contenders.create(prefix, prefix=True)
    request = encode(prefix + "lock", await client.grant(60))
    rival = asyncio.create_task(client.call(lock, request, timeout=1.5 if ending == "deadline" else None))
    (came,) = (await contenders.receive()).events
    if ending == "cancel":
        rival.cancel()
    else:
        assert (await outcome(rival))[0] is grpc.StatusCode.DEADLINE_EXCEEDED
    (went,) = (await contenders.receive()).events
    assert (came.type, went.type, went.kv.key) == (pb.Event.PUT, pb.Event.DELETE, came.kv.key)
    assert (await direct.get(prefix, prefix=True)).count == 1


async def test_unknown_method_is_relayed_both_ways_with_its_token_and_deadline(
    shared_cluster, make_proxy, direct, connect
):
    """A stand-in for a later etcd: a real member, plus one method."""

    async def tally(requests, context):
        await context.write(b"".join([request async for request in requests]))
        await context.write(dict(context.invocation_metadata())["token"].encode())
        await context.write(b"%d" % round(context.time_remaining(), -1))
        await context.abort(grpc.StatusCode.ABORTED, "as planned", (("why", "trailer"),))

    def to_member(path):
        async def forward(requests, context):
            async for reply in direct.channel.stream_stream(path)(requests):
                await context.write(reply)

        return forward

    class Later(grpc.GenericRpcHandler):
        def service(self, details):
            if details.method == "/later.Service/Tally":
                return grpc.stream_stream_rpc_method_handler(tally)
            return grpc.stream_stream_rpc_method_handler(to_member(details.method))

    server, address = aio.server(handlers=[Later()]), f"127.0.0.1:{free_port()}"
    server.add_insecure_port(address)
    await server.start()
    try:
        client = await connect(await make_proxy(address), metadata=[("token", "mine")])
        stream = client.stream("/later.Service/Tally", timeout=300)
        for request in (b"a", b"", b"b"):
            await stream.send(request)
        await stream.half_close()
        assert [await stream.receive() for _ in range(3)] == [b"ab", b"mine", b"300"]
        assert await outcome(stream.receive()) == (grpc.StatusCode.ABORTED, "as planned")
        assert (await stream.call.trailing_metadata())["why"] == "trailer"
    finally:
        await server.stop(None)


async def test_defragment_is_refused_with_advice(client):
    code, message = await outcome(client.call("Maintenance/Defragment"))
    assert code is grpc.StatusCode.FAILED_PRECONDITION
    assert "address each member directly" in message


async def test_health_watch_follows_readiness(make_cluster, make_proxy, connect):
    cluster = await make_cluster(1)
    proxy = await make_proxy(cluster, "--retry-window=1s")
    open_watch = (await connect(proxy)).channel.unary_stream(
        "/grpc.health.v1.Health/Watch", response_deserializer=pb.HealthResponse.FromString
    )
    watch, other = open_watch(b"", timeout=60), open_watch(encode("other"), timeout=60)
    assert (await other.read()).status == pb.HealthResponse.SERVICE_UNKNOWN
    assert (await watch.read()).status == pb.HealthResponse.SERVING
    await cluster.members[0].kill()
    assert (await watch.read()).status == pb.HealthResponse.NOT_SERVING
    cluster.members[0].start()
    assert (await watch.read()).status == pb.HealthResponse.SERVING
    watch.cancel()
    other.cancel()
    await reaches(proxy, "open_streams", 0)


async def test_malformed_health_request_gets_an_error_and_no_traceback(shared_proxy, client, direct):
    ours, theirs = [
        await outcome(it.call("/grpc.health.v1.Health/Check", b"\xff")) for it in (client, direct)
    ]
    assert ours[0] is theirs[0] is grpc.StatusCode.INTERNAL
    assert "internal error" not in shared_proxy.logs()
    assert "Traceback" not in shared_proxy.logs()
