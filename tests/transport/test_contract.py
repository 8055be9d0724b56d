"""The rules of `_ports.py`, for each transport's link against each transport's listener.

These run in one process, to see both ends. What only a scripted peer can show is in `test_odd_members.py`.
"""

import asyncio
import itertools
import socket
import stat
import sys
import weakref

import grpc
import psutil
import pytest
from grpc import aio

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._ports import Pem
from tests.support import Authority
from tests.transport.rig import (
    CRASH,
    ECHO,
    END_AT_ONCE,
    HOLD,
    PATIENCE,
    REFUSAL,
    REFUSE,
    TRANSPORTS,
    Client,
    Server,
    Sink,
    no_cycle_collector,
    now,
    soon,
    transport,
)

CHUNK = bytes(256 << 10)
MORE_THAN_ANY_WINDOW = 96 << 20
LONG_REPLY = bytes(range(256)) * (80 << 10)


@pytest.fixture(params=itertools.product(TRANSPORTS, repeat=2), ids="-to-".join)
def names(request):
    return request.param


@pytest.fixture
def serve(start, names):
    return lambda *args, **options: start(Server(names[1], *args, **options))


@pytest.fixture
def dial(start, names):
    return lambda server, *args, **options: start(Client(names[0], server.address, *args, **options))


@pytest.fixture
async def server(serve):
    return await serve()


@pytest.fixture
async def client(dial, server):
    return await dial(server)


@pytest.fixture
def service(server):
    return server.service


def verdict(failure):
    return failure.code, failure.origin, failure.never_sent


UNKNOWN = Code.UNAVAILABLE, Origin.PROXY, False
NEVER_SENT = Code.UNAVAILABLE, Origin.PROXY, True


async def refusal_of(dialling):
    """Why a link cannot be used. With TLS 1.3, a server may turn a client down after the handshake."""
    try:
        return await (await dialling).call(ECHO)
    except RpcError as error:
        return error.failure


# Unary calls


@pytest.mark.parametrize("size", [0, 1, 16_379, 16_380, 65_536, 3 << 20])
async def test_message_passes_whole(client, size):
    reply = await client.call(ECHO, LONG_REPLY[:size])
    assert (type(reply), reply) == (bytes, LONG_REPLY[:size])


async def test_status_passes_whole(client):
    assert await client.call(REFUSE) == REFUSAL


async def test_every_code_keeps_its_origin(client, service):
    for code in list(Code)[1:]:
        call, failure = client.call(HOLD), Failure(code, "etcdserver: some words")
        (await service.next()).client.fail(failure)
        assert await call == failure


async def test_concurrent_calls_get_their_own_replies(client, service):
    calls = [client.call(HOLD, b"%d" % number) for number in range(300)]
    for handler in reversed([await service.next() for _ in calls]):
        handler.client.reply(handler.request)
    assert [await call for call in calls] == [b"%d" % number for number in range(300)]


async def test_metadata_passes_in_order_and_with_nothing_added(client, service):
    metadata = (
        ("token", "a.b"),
        ("x-bin", b"\0\xff,"),
        ("y", "1"),
        ("y", "2"),
        ("z", ""),
        ("w", "x" * 40_000),
    )
    for sent in (metadata, (), metadata):
        client.call(HOLD, metadata=sent)
        assert (await service.next()).caller.metadata == sent
        client.stream(metadata=sent)
        assert (await service.next()).caller.metadata == sent


async def test_deadline_reaches_the_service(client, service):
    client.call(HOLD)
    assert (await service.next()).caller.deadline is None
    deadline = now() + 100
    client.call(HOLD, deadline=deadline)
    # A timeout is rounded up, and the time on the way is added to it.
    assert deadline - 0.01 <= (await service.next()).caller.deadline <= deadline + 5
    client.call(HOLD, deadline=now() + 1e11)
    assert (await service.next()).caller.deadline > now() + 86_400


@pytest.mark.parametrize("timeout", [-1, 0.1])
async def test_deadline_ends_a_call_and_a_stream_and_spares_the_link(client, timeout):
    deadline = now() + timeout
    for sink in (client.call(HOLD, deadline=deadline), client.stream(deadline=deadline)):
        assert verdict(await sink)[:2] == (Code.DEADLINE_EXCEEDED, Origin.PROXY)
        assert now() >= deadline - 0.002
    assert await client.call(ECHO) == b""


async def test_cancelling_a_call_reaches_its_handler_and_not_its_sink(client, service):
    call = client.call(HOLD)
    handler = await service.next()
    call.upstream.cancel()
    await soon(lambda: handler.events)
    handler.client.reply(b"late")
    await client.catch_up()
    assert (handler.events, call.ends) == (["cancel"], [])


async def test_call_cancelled_at_once_leaves_no_handler_waiting(client, service):
    calls = [client.call(HOLD) for _ in range(50)]
    for call in calls:
        call.upstream.cancel()
    await client.catch_up()
    while not service.waiting.empty():
        handler = await service.next()
        await soon(lambda handler=handler: handler.events == ["cancel"])
    assert not any(call.ends for call in calls)


async def test_refusals_reach_their_callers_though_other_callers_have_gone(client, service):
    calls = [client.call(HOLD) for _ in range(40)]
    handlers = [await service.next() for _ in calls]
    for call in calls[1::2]:
        call.upstream.cancel()
    for handler in handlers:
        handler.client.fail(REFUSAL)
    assert {await call for call in calls[::2]} == {REFUSAL}


async def test_call_ends_once(client, service):
    call = client.call(HOLD)
    handler = await service.next()
    handler.client.reply(b"first")
    handler.client.reply(b"second")
    handler.client.fail(REFUSAL)
    assert handler.client.reply_in_parts(10, b"third") is None
    assert await call == b"first"
    call.upstream.cancel()
    call.upstream.keep_open()
    await client.catch_up()
    assert (call.ends, handler.events) == ([b"first"], [])


async def test_no_caller_hangs_on_a_crash(client):
    assert (await client.call(CRASH)).code is Code.INTERNAL
    assert await client.call(ECHO) == b""


async def test_no_caller_hangs_for_want_of_a_request(server):
    async with aio.insecure_channel(server.address.authority) as channel:
        with pytest.raises(aio.AioRpcError, match="has no request") as raised:
            await channel.stream_unary(ECHO)(iter(()), timeout=PATIENCE)
    assert (raised.value.code(), server.service.calls) == (grpc.StatusCode.INTERNAL, 0)


async def test_request_past_the_limit_is_refused_unseen(serve, dial):
    server = await serve(max_request_bytes=100_000)
    client = await dial(server)
    assert (await client.call(ECHO, bytes(100_001))).code is Code.RESOURCE_EXHAUSTED
    assert server.service.calls == 0
    assert await client.call(ECHO, bytes(100_000)) == bytes(100_000)


async def test_stream_that_ends_well_with_no_message_or_two_is_no_reply(client, service):
    """An empty reply would read as a Txn that did not succeed."""
    for count in (0, 2):
        call = client.call("/test.Stream/Open")
        stream = (await service.next()).client
        for _ in range(count):
            stream.send(b"")
        stream.end(None)
        assert verdict(await call)[1:] == (Origin.PROXY, False)


async def test_message_before_a_failure_is_no_reply(client, service):
    call = client.call("/test.Stream/Open")
    stream = (await service.next()).client
    stream.send(b"reply")
    stream.end(REFUSAL)
    assert await call == REFUSAL


# Long replies


@pytest.mark.parametrize("takes_parts", [False, True])
async def test_long_reply_arrives_gathered_or_in_parts(client, service, takes_parts):
    call = client.call(HOLD, takes_parts=takes_parts)
    responder = (await service.next()).client
    if parts := responder.reply_in_parts(len(LONG_REPLY), LONG_REPLY[:7]):
        for offset in range(7, len(LONG_REPLY), 1_000_003):
            parts.send(LONG_REPLY[offset : offset + 1_000_003])
        parts.end(None)
    else:
        responder.reply(LONG_REPLY)
    result = await call
    assert call.long_reply in (None, len(LONG_REPLY))
    if call.long_reply and takes_parts:
        assert result is None
        result = b"".join(call.messages)
    assert result == LONG_REPLY


@pytest.mark.parametrize("takes_parts", [False, True])
async def test_long_reply_that_breaks_is_a_failure(client, service, takes_parts):
    call, broken = client.call(HOLD, takes_parts=takes_parts), Failure(Code.UNAVAILABLE, "etcdserver: broken")
    responder = (await service.next()).client
    if parts := responder.reply_in_parts(len(LONG_REPLY), LONG_REPLY[:7]):
        parts.send(LONG_REPLY[7:-1000])
        parts.end(broken)
    else:
        responder.fail(broken)
    failure = await call
    assert (failure.code, failure.never_sent) == (Code.UNAVAILABLE, False)


# Streams


@pytest.mark.parametrize("status", [None, REFUSAL])
async def test_stream_carries_messages_both_ways_and_then_its_status(client, service, status):
    messages = [b"", b"a", LONG_REPLY[:100_000], b"", b"b"]
    stream = client.stream()
    for message in messages:
        stream.upstream.send(message)
    stream.upstream.half_close()
    handler = await service.next()
    await soon(lambda: handler.events)
    assert (handler.messages, handler.events) == (messages, ["half-close"])
    for message in messages:
        handler.client.send(message)
    handler.client.end(status)
    handler.client.send(b"late")
    handler.client.end(Failure(Code.ABORTED, "late"))
    assert await stream == status
    assert stream.messages == messages
    await client.catch_up()
    assert handler.events == ["half-close"]


async def test_server_may_speak_first_and_end_first(client, service):
    stream = client.stream()
    handler = await service.next()
    handler.client.send(b"first")
    await soon(lambda: stream.messages == [b"first"])
    handler.client.end(None)
    assert await stream is None
    stream.upstream.send(b"late")
    stream.upstream.half_close()
    await client.catch_up()
    assert (handler.messages, handler.events, stream.ends) == ([], [], [None])


async def test_unknown_method_is_served_as_a_stream(client):
    assert await client.call("/any/Thing") == Failure(Code.UNIMPLEMENTED, "unknown method /any/Thing")


async def test_stream_whose_write_meets_its_end_keeps_its_status(client):
    for _ in range(50):
        stream = client.stream(END_AT_ONCE)
        for _ in range(20):
            stream.upstream.send(b"x")
        assert await stream == REFUSAL


async def test_cancelling_a_stream_reaches_its_handler_and_not_its_sink(client, service):
    stream = client.stream()
    handler = await service.next()
    handler.client.send(b"on its way")
    stream.upstream.cancel()
    await soon(lambda: "cancel" in handler.events)
    await client.catch_up()
    # A transport may take the start of a cancellation for a half-close.
    assert handler.events in (["cancel"], ["half-close", "cancel"])
    assert (stream.messages, stream.ends) == ([], [])


async def test_pause_holds_back_messages_and_the_status_behind_them(client, service):
    stream = client.stream()
    stream.upstream.pause()
    handler = await service.next()
    handler.client.send(b"1")
    handler.client.send(b"2")
    handler.client.end(REFUSAL)
    await client.catch_up()
    stream.upstream.resume()
    assert (stream.messages, stream.ends) == ([], [])
    assert (await stream, stream.messages) == (REFUSAL, [b"1", b"2"])


async def test_pause_holds_back_a_clients_messages_and_its_half_close(client, service):
    stream = client.stream()
    handler = await service.next()
    handler.client.pause()
    stream.upstream.send(b"1")
    stream.upstream.half_close()
    await client.catch_up()
    handler.client.resume()
    assert (handler.messages, handler.events) == ([], [])
    await soon(lambda: (handler.messages, handler.events) == ([b"1"], ["half-close"]))


@pytest.mark.parametrize("action", ["pause", "cancel"])
async def test_sink_can_stop_its_stream_from_inside_a_callback(client, service, action):
    stream = client.stream()

    def on_message(message):
        stream.messages.append(message)
        getattr(stream.upstream, action)()

    stream.on_message = on_message
    handler = await service.next()
    for message in (b"1", b"2", b"3"):
        handler.client.send(message)
    handler.client.end(None)
    await soon(lambda: stream.messages)
    await client.catch_up()
    assert (stream.messages, stream.ends) == ([b"1"], [])


async def test_paused_handler_still_hears_that_its_client_has_gone(client, service):
    stream = client.stream()
    handler = await service.next()
    handler.client.pause()
    stream.upstream.send(b"1")
    await client.catch_up()
    stream.upstream.cancel()
    await soon(lambda: handler.events == ["cancel"])


@pytest.mark.parametrize("reader", ["client", "server"])
async def test_paused_stream_holds_its_sender_back_and_no_other_call(client, service, reader):
    stream = client.stream()
    handler = await service.next()
    if reader == "client":
        sender, paused, received = handler.client, stream.upstream, stream.messages
    else:
        sender, paused, received = stream.upstream, handler.client, handler.messages

    def times_writable():
        return handler.events.count("writable") + stream.times_writable

    paused.pause()
    sent = 0
    while sender.writable:
        while sender.writable:
            sender.send(CHUNK)
            sent += 1
            assert sent * len(CHUNK) < MORE_THAN_ANY_WINDOW
        await client.catch_up()
    assert await client.call(ECHO, CHUNK) == CHUNK
    before = times_writable()
    sender.send(CHUNK)  # It still queues.
    paused.resume()
    await soon(lambda: len(received) == sent + 1 and sender.writable and times_writable() > before)


async def test_many_paused_streams_leave_room_for_other_calls(client, service):
    for _ in range(12):
        client.stream().upstream.pause()
        sender = (await service.next()).client
        for _ in range(24):
            sender.send(CHUNK)
    await client.catch_up()
    assert await client.call(ECHO, CHUNK) == CHUNK


# The life of a link


async def test_heard_at_moves_only_when_the_server_speaks(client, service):
    stream = client.stream()
    handler = await service.next()
    await asyncio.sleep(0.02)
    before = now()
    assert client.link.heard_at < before
    handler.client.send(b"")
    await soon(lambda: stream.messages)
    assert before <= client.link.heard_at <= now()


async def test_connect_names_a_refused_connection(names):
    with pytest.raises(RpcError, match=r"(?i)refused") as raised:
        async with Client(names[0], parse_endpoint(f"{HOST}:{free_port()}")):
            pass
    assert verdict(raised.value.failure) == NEVER_SENT


async def test_connect_gives_up_on_a_server_that_says_nothing(names):
    with socket.create_server((HOST, free_port())) as silent:
        link = transport(names[0]).dial(parse_endpoint(f"{HOST}:{silent.getsockname()[1]}"))
        with pytest.raises(RpcError):
            await asyncio.wait_for(link.connect(0.05), PATIENCE)
        await link.close()


async def test_lost_link_stays_lost_and_sends_nothing(serve, server, client):
    lost = asyncio.create_task(client.link.lost())
    await client.catch_up()
    assert not lost.done()
    await server.listener.close()
    await asyncio.wait_for(lost, PATIENCE)
    successor = await serve(str(server.address))
    for _ in range(2):
        assert verdict(await client.call(ECHO)) == verdict(await client.stream()) == NEVER_SENT
    await asyncio.wait_for(client.link.lost(), PATIENCE)
    assert successor.service.calls == 0


async def test_call_on_a_lost_link_can_be_cancelled(client):
    client.link.abandon()
    cancelled = client.call(ECHO)
    cancelled.upstream.cancel()
    await client.call(ECHO)
    assert cancelled.ends == []


async def test_abandoning_fails_every_call_but_those_kept_open(client, service):
    kept = client.call(HOLD)
    kept.upstream.keep_open()
    write = await service.next()
    others = client.call(HOLD), client.stream()
    handlers = [await service.next() for _ in others]
    client.link.abandon()
    assert not any(sink.ends for sink in others)
    assert [verdict(await sink) for sink in others] == [UNKNOWN, UNKNOWN]
    await asyncio.wait_for(client.link.lost(), PATIENCE)
    assert verdict(await client.call(ECHO)) == NEVER_SENT
    await soon(lambda: all("cancel" in handler.events for handler in handlers))
    write.client.reply(b"written")
    assert (await kept, write.events) == (b"written", [])


async def test_closing_a_link_waits_for_its_calls(client, service):
    call = client.call(HOLD)
    handler = await service.next()
    closing = asyncio.create_task(client.link.close())
    await asyncio.sleep(0)
    assert verdict(await client.call(ECHO)) == NEVER_SENT
    assert not closing.done()
    handler.client.reply(b"done")
    assert await call == b"done"
    await asyncio.wait_for(closing, PATIENCE)


@pytest.mark.parametrize("closed", ["listener", "link"])
async def test_closing_ends_open_calls_as_unknown(server, client, closed):
    sinks = client.call(HOLD), client.stream()
    handlers = [await server.service.next() for _ in sinks]
    await (server.listener.close() if closed == "listener" else client.close_at_once())
    for sink in sinks:
        failure = await sink
        assert (failure.code, failure.never_sent) == (Code.UNAVAILABLE, False)
    await soon(lambda: all("cancel" in handler.events for handler in handlers))


async def test_ended_calls_do_not_keep_a_closed_links_socket_open(server, client):
    """etcd hands over its leadership only when its clients have gone, and a held write waits for that."""

    def sockets():
        return [c for c in psutil.Process().net_connections() if c.raddr[1:] == (server.address.port,)]

    with no_cycle_collector():
        answered, refused, cancelled = (client.call(path) for path in (ECHO, REFUSE, HOLD))
        ended, dropped = client.stream(END_AT_ONCE), client.stream()
        ended.upstream.send(b"")
        assert (await answered, await refused, await ended) == (b"", REFUSAL, REFUSAL)
        cancelled.upstream.cancel()
        dropped.upstream.cancel()
        assert sockets()
        await client.link.close()
        await soon(lambda: not sockets(), 5)


@pytest.mark.parametrize("ending", ["reply", "fail", "cancel", "abandon"])
@pytest.mark.parametrize("shape", ["call", "stream"])
async def test_ended_call_is_freed_without_the_cycle_collector(client, service, shape, ending):
    """The collector runs seldom, and each call can hold megabytes."""
    with no_cycle_collector():
        sink, request = Sink(), bytes(100_000)
        alone = sys.getrefcount(request)
        if shape == "call":
            upstream = client.link.call(HOLD, (), now() + 100, request, sink)
        else:
            upstream = client.link.stream("/test.Stream/Open", (), now() + 100, sink)
            upstream.send(request)
        handler = await service.next()
        await soon(lambda handler=handler: handler.request or handler.messages)
        served, received = handler.client, handler.request or handler.messages[0]
        if ending == "cancel":
            upstream.cancel()
        elif ending == "abandon":
            client.link.abandon()
        elif shape == "stream":
            served.end(None if ending == "reply" else REFUSAL)
        else:
            served.reply(b"") if ending == "reply" else served.fail(REFUSAL)
        freed = weakref.ref(sink), weakref.ref(handler)
        del sink, handler
        await soon(lambda: [reference() for reference in freed] == [None, None], 5)
        await soon(lambda: sys.getrefcount(request) == sys.getrefcount(received) == alone, 5)


# The life of a listener


async def test_listener_that_stops_accepting_finishes_its_calls(server, client, dial):
    call, stream = client.call(HOLD), client.stream()
    handlers = {handler.path: handler for handler in [await server.service.next() for _ in range(2)]}
    server.listener.stop_accepting()
    await asyncio.wait_for(client.link.lost(), PATIENCE)
    assert verdict(await client.call(ECHO)) == NEVER_SENT
    assert verdict(await refusal_of(dial(server))) == NEVER_SENT
    handlers.pop(HOLD).client.reply(b"done")
    handlers.popitem()[1].client.send(b"more")
    assert await call == b"done"
    await soon(lambda: stream.messages == [b"more"])


async def test_call_that_races_a_drain_is_answered_or_never_served(server, client, names):
    calls = []
    for turn in range(40):
        calls.append(client.call(ECHO))
        if turn == 20:
            server.listener.stop_accepting()
        await asyncio.sleep(0)
    if names[1] == "grpcio":
        # As it stops, grpc.aio can keep one call from its handlers. That ends with the close after a drain.
        await soon(lambda: sum(not call.ends for call in calls) <= 1)
        await server.listener.close()
    results = [await call for call in calls]
    unsent = sum(result != b"" and result.never_sent for result in results)
    assert results.count(b"") <= server.service.calls <= len(calls) - unsent


async def test_reply_given_just_before_stopping_is_delivered(server, client):
    call = client.call(HOLD)
    (await server.service.next()).client.reply(CHUNK)
    await server.listener.close()
    assert await call == CHUNK


async def test_closed_listener_frees_its_port(server, client):
    await client.call(ECHO)
    await server.listener.close()
    with socket.socket() as late, pytest.raises(ConnectionRefusedError):
        late.connect((HOST, server.address.port))


async def test_taken_port_is_named(serve, server):
    with pytest.raises(OSError, match=f"cannot listen on '{server.address}': .*(?i:in use)"):
        await serve(str(server.address))


async def test_unix_socket_is_private_and_has_one_owner(serve, dial, tmp_path):
    path = tmp_path / "s"
    server = await serve(f"unix://{path}", cert="-", key="-")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(OSError, match="another proxy"):
        await serve(f"unix://{path}")
    (await dial(server)).call(HOLD)
    assert (await server.service.next()).caller.trusted


# TLS


async def test_only_an_allowed_name_is_trusted_with_our_identity(serve, dial, authority):
    server = await serve(pem=authority.issue("proxy").pem, cert="-", key="-", allowed_cn={"apiserver"})
    for name, trusted in (("apiserver", True), ("other", False), ("apiserver2", False)):
        (await dial(server, authority.issue(name).pem)).call(HOLD)
        assert (await server.service.next()).caller.trusted is trusted


async def test_plaintext_caller_is_trusted_only_if_we_have_no_identity(serve, dial):
    for settings, trusted in (({}, True), ({"cert": "-", "key": "-"}, False)):
        server = await serve(allow_unauthenticated_clients=True, **settings)
        (await dial(server)).call(HOLD)
        assert (await server.service.next()).caller.trusted is trusted


async def test_certificate_of_another_authority_or_none_is_turned_down(serve, dial, authority, tmp_path):
    server = await serve(pem=authority.issue("proxy").pem)
    ours, theirs = authority.issue("client").pem, Authority(tmp_path, "other").issue("client").pem
    for pem in (Pem(ours.ca), Pem(ours.ca, theirs.cert, theirs.key), Pem(theirs.ca, ours.cert, ours.key)):
        assert (await refusal_of(dial(server, pem))).code is Code.UNAVAILABLE
    assert server.service.calls == 0
    assert await (await dial(server, ours)).call(ECHO, CHUNK) == CHUNK


async def test_servers_name_is_checked_and_can_be_given(serve, dial, authority):
    identity = authority.issue("proxy", hosts=["etcd.test"]).pem
    server = await serve(pem=Pem(None, identity.cert, identity.key))
    for name in (None, "other.test"):
        assert verdict(await refusal_of(dial(server, authority.pem, tls_server_name=name))) == NEVER_SENT
    assert await (await dial(server, authority.pem, tls_server_name="etcd.test")).call(ECHO) == b""


async def test_new_connections_get_a_new_certificate_and_old_ones_go_on(serve, dial, authority, tmp_path):
    server = await serve(pem=authority.issue("proxy").pem)
    old, successor = await dial(server, authority.issue("client").pem), Authority(tmp_path, "next")
    server.pem = successor.issue("proxy").pem
    assert await (await dial(server, successor.issue("client").pem)).call(ECHO) == b""
    assert await old.call(ECHO) == b""
    assert (await refusal_of(dial(server, authority.issue("client").pem))).code is Code.UNAVAILABLE
