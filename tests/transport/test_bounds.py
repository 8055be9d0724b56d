"""Each bound that the native listener puts on a client: the offender is told, and a bystander is served.

A bound that would take long to reach is lowered for its test. JSON meets those of HTTP/2 when it comes that
way, and the last tests hold HTTP/1.1 to the same ones.
"""

import asyncio
import gzip
from dataclasses import replace

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame, HeadersFrame, PingFrame, RstStreamFrame, WindowUpdateFrame

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.retry.outcomes import TOO_MANY_REQUESTS
from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._gateway import api_pb2 as api
from etcd_retry_proxy._gateway.limits import Limits
from etcd_retry_proxy._transport.native import limits
from tests.etcd.gateway.client import Http, request
from tests.transport import wire as w
from tests.transport.bare import ServerEnd
from tests.transport.rig import ECHO, HOLD, PATIENCE, STREAM, Client, Server, soon
from tests.transport.wire import Wire

TOO_MANY = Code.RESOURCE_EXHAUSTED, TOO_MANY_REQUESTS
HTTP_LIMITS = Limits(message_bytes=500_000)


class Grpc:
    """The headers of a call that is held, a watch and a call that is answered, and how a body is written."""

    held, watch, quick = map(w.request, (HOLD, STREAM, ECHO))
    body = staticmethod(w.message)

    @staticmethod
    async def outcome(wire, stream):
        return {(Code.OK, ""): "answered", TOO_MANY: "refused"}[await status_of(wire, stream)]


class Json:
    held, watch, quick = (
        [(":method", "POST"), (":scheme", "http"), (":path", f"/v3/{route}"), (":authority", "localhost")]
        for route in ("kv/range", "watch", "kv/put")
    )

    @staticmethod
    def body(padding):
        return b" " * (3 + len(padding)) + b"{}"

    @staticmethod
    async def outcome(wire, stream):
        head = await wire.until(
            lambda f: f.stream_id == stream and isinstance(f, HeadersFrame | RstStreamFrame)
        )
        found = head.fields[":status"] if isinstance(head, HeadersFrame) else head.error_code
        return {"200": "answered", "429": "refused", ErrorCodes.REFUSED_STREAM: "refused"}[found]


both = pytest.mark.parametrize("speech", [Grpc, Json])


def whole(speech, stream, fields):
    return w.headers(stream, fields) + w.data(stream, speech.body(b""), end=True)


@pytest.fixture
def lower(monkeypatch):
    def lower(**values):
        for name, value in values.items():
            monkeypatch.setattr(limits, name, value)

    return lower


@pytest.fixture
async def server(start, monkeypatch):
    """A bystander's call of each kind is open throughout each test, and must still be answered at its end."""
    monkeypatch.setattr(account, "ARRIVING_BYTES", 0)  # It is then twice the largest request.
    server = await start(Server("native", http_limits=HTTP_LIMITS, max_request_bytes=500_000))
    bystander = await start(Client("native", server.address))
    call = bystander.call(HOLD)
    handler = await server.service.next()
    over_json = await start(Http(str(server.address)))
    over_json.send(request("/v3/kv/range", {}))
    json_handler = await server.service.next()
    yield server
    json_handler.client.reply(api.RangeReply(count=7).SerializeToString())
    assert (await over_json.reply()).json == {"count": "7"}
    handler.client.reply(b"undisturbed")
    assert await call == b"undisturbed"
    assert await bystander.call(ECHO, bytes(100)) == bytes(100)


@pytest.fixture
async def wire(server, start):
    wire = await start(await Wire.to(server.address))
    assert await wire.catch_up()
    return wire


def odd(count):
    return range(1, 2 * count, 2)


async def status_of(wire, stream):
    end = await wire.end_of(stream)
    return Code(int(end.fields["grpc-status"])), end.fields.get("grpc-message", "")


async def goaway_of(wire):
    found = await wire.next_of(GoAwayFrame)
    await wire.closed()
    return ErrorCodes(found.error_code), found.additional_data.decode()


def large_headers(stream, fields, *, end=True):
    block = w.block(fields)
    starts = range(0, len(block), limits.FRAME_BYTES)
    return b"".join(
        w.frame(9 if at else 1, 4 * (end and at == starts[-1]), stream, block[at : at + limits.FRAME_BYTES])
        for at in starts
    )


# Sizes


async def test_frame_is_refused_by_its_header_alone(wire):
    wire.send(w.data(1, bytes(limits.FRAME_BYTES + 1))[:9])
    assert await goaway_of(wire) == (ErrorCodes.FRAME_SIZE_ERROR, "a frame is larger than 16384 bytes")


# One field of 4,000 bytes enters the table, and is then named by a single byte.
_BY_INDEX = b"\x40\x01a\x7f\xa1\x1e" + b"x" * 4000
HEADERS = {
    "endless": (large_headers(1, [("a", "x" * (limits.HEADER_LIST_BYTES + 20_000))], end=False), "larger"),
    "many fields": (w.headers(1, w.request(ECHO, *[("a", "")] * limits.HEADER_FIELDS)), "over 256 headers"),
    "many indexes": (w.frame(1, 4, 1, _BY_INDEX + b"\xbe" * 10_000), "over 256 headers"),
}


@pytest.mark.parametrize("kind", HEADERS)
async def test_headers_past_their_limits_end_the_connection(wire, kind):
    frames, words = HEADERS[kind]
    wire.send(frames)
    error, cause = await goaway_of(wire)
    assert (error, words in cause) == (ErrorCodes.ENHANCE_YOUR_CALM, True)


@pytest.mark.parametrize(
    "field", [("a", "x" * limits.METADATA_BYTES), ("a" * 1000 + "-bin", "," * 1000)], ids=["long", "commas"]
)
async def test_large_metadata_fails_its_call_alone(server, wire, field):
    wire.send(large_headers(1, w.request(ECHO, field)), w.data(1, w.message(b""), end=True), w.call(3, ECHO))
    words = "etcd-retry-proxy: the metadata is larger than 262144 bytes"
    assert await status_of(wire, 1) == (Code.RESOURCE_EXHAUSTED, words)
    assert await status_of(wire, 3) == (Code.OK, "")


async def test_large_request_is_refused_by_its_prefix_alone(wire):
    wire.send(w.headers(1, w.request(ECHO)), w.data(1, b"\0\xff\xff\xff\xff"))
    words = "grpc: received message larger than max (4294967295 vs. 500000)"
    assert await status_of(wire, 1) == (Code.RESOURCE_EXHAUSTED, words)


async def test_compressed_request_is_bounded_by_its_real_size(wire):
    for stream, size, code in ((1, 500_001, Code.RESOURCE_EXHAUSTED), (3, 100, Code.OK)):
        message = w.message(gzip.compress(bytes(size)), compressed=True)
        wire.send(
            w.headers(stream, w.request(ECHO, ("grpc-encoding", "gzip"))), w.data(stream, message, end=True)
        )
        assert (await status_of(wire, stream))[0] is code


async def test_data_past_a_paused_streams_window_ends_the_stream(server, wire):
    wire.send(w.headers(1, w.request(STREAM)))
    handler = await server.service.next()
    handler.client.pause()
    wire.send(w.data(1, w.message(bytes(16_000))) * 3)
    assert (await wire.end_of(1)).error_code == ErrorCodes.FLOW_CONTROL_ERROR
    assert (handler.messages, handler.events) == ([], ["cancel"])


# Counts


async def test_stream_past_a_connections_limit_is_refused_unseen(server, wire):
    assert wire.settings[3] == limits.STREAMS_PER_CONNECTION
    *allowed, excess = odd(limits.STREAMS_PER_CONNECTION + 1)
    block = w.block(w.request(STREAM))
    wire.send(*(w.frame(1, 4, stream, block) for stream in (*allowed, excess)))
    refusal = await wire.next_of(RstStreamFrame)
    assert (refusal.stream_id, refusal.error_code) == (excess, ErrorCodes.REFUSED_STREAM)
    assert server.service.waiting.qsize() == len(allowed)


@both
async def test_call_past_the_listeners_limit_is_refused(server, wire, lower, speech):
    lower(STREAMS=10)
    wire.send(*(whole(speech, stream, speech.held) for stream in odd(10)))
    assert await speech.outcome(wire, 19) == "refused"
    await soon(lambda: server.service.waiting.qsize() == 9)


@pytest.mark.parametrize("holder", ["HTTP/2", "HTTP/1.1"])
async def test_connection_past_the_limit_is_closed_until_another_has_gone(server, lower, start, holder):
    async def is_served():
        async with await Wire.to(server.address) as another:
            return await another.catch_up()

    if holder == "HTTP/2":
        assert await (last := await start(await Wire.to(server.address))).catch_up()
    else:
        await (last := await start(Http(str(server.address)))).call("kv/put")
    lower(CONNECTIONS=3)
    assert not await is_served()
    last.hang_up()
    await soon(is_served)


@pytest.mark.parametrize("greeting", [b"", w.PREFACE[:10], w.PREFACE, w.PREFACE + w.settings({3: 1})[:-1]])
async def test_unfinished_preface_is_closed(server, lower, start, greeting):
    lower(HANDSHAKE_SECONDS=0.05)
    await (await start(await Wire.to(server.address, greeting=greeting))).closed()


async def test_unfinished_tls_handshake_is_closed(start, authority, lower):
    server = await start(Server("native", pem=authority.issue("proxy").pem))
    bystander = await start(Client("native", server.address, authority.issue("client").pem))
    lower(HANDSHAKE_SECONDS=0.05)
    await (await start(await Wire.to(server.address, greeting=b"\x16\x03\x01"))).closed()
    assert await bystander.call(ECHO) == b""


# Floods

_OPEN, _OPEN_JSON = w.block(Grpc.held), w.block(Json.held)
FLOODS = {
    "pings": lambda _: w.ping(),
    "settings": lambda _: w.settings(),
    "empty data": lambda n: w.data(1, b"") if n > 1 else w.frame(1, 4, 1, _OPEN),
    "empty continuations": lambda n: w.frame(9 if n > 1 else 1, 0, 1),
    "priorities": lambda _: w.frame(2, 0, 1, bytes(5)),
    "unknown frames": lambda _: w.frame(0x55, 0, 0),
    "hasty resets": lambda n: w.frame(1, 4, n, _OPEN) + w.reset(n, ErrorCodes.CANCEL),
    "hasty resets of JSON": lambda n: w.frame(1, 4, n, _OPEN_JSON) + w.reset(n, ErrorCodes.CANCEL),
    "malformed requests": lambda n: w.frame(1, 4, n, b"\x83"),
}


@pytest.mark.parametrize("kind", FLOODS)
async def test_flood_of_frames_that_carry_no_work_ends_the_connection(wire, lower, kind):
    lower(IDLE_FRAMES=500, IDLE_FRAMES_PER_SECOND=10)
    wire.send(*map(FLOODS[kind], odd(2000)))
    assert await goaway_of(wire) == (ErrorCodes.ENHANCE_YOUR_CALM, "too many resets, pings or empty frames")


MEASURING = bytes([2, 4, 16, 16, 9, 14, 7, 7])


async def test_ping_by_which_grpc_go_measures_a_trickle_is_answered_late_but_always(wire):
    for stream in odd(3):
        wire.send(w.call(stream, ECHO, b"small"))
        await wire.end_of(stream)
        wire.send(w.ping(MEASURING), w.ping(b"an other"))
        answers = [await wire.next_of(PingFrame) for _ in range(2)]
        assert [answer.opaque_data for answer in answers] == [b"an other", MEASURING]


def test_held_ping_is_answered_ahead_of_data_that_would_widen_the_clients_windows():
    end = ServerEnd()
    end.receive(w.PREFACE + w.settings() + w.call(1, ECHO, b"small") + w.call(3, HOLD))
    end.output()
    end.receive(w.ping(MEASURING))
    assert end.output() == b""
    end.parties[1].flow.reply(bytes(40_000))
    answer = w.frame(6, 1, 0, MEASURING)
    assert end.output().startswith(answer)
    end.receive(w.ping(MEASURING))
    assert end.output() == answer
    end.close()


async def test_client_that_gives_up_on_many_calls_is_no_flood(server, wire, lower):
    """In an outage, that is every client."""
    lower(IDLE_FRAMES=500, IDLE_FRAMES_PER_SECOND=10)
    wire.send(*(w.frame(1, 4, stream, _OPEN) for stream in odd(2000)))
    assert await wire.catch_up()
    await asyncio.sleep(limits.HASTY_RESET_SECONDS)
    wire.send(*(w.reset(stream, ErrorCodes.CANCEL) for stream in odd(2000)))
    assert await wire.catch_up()


async def test_client_that_tunes_the_windows_of_many_streams_is_no_flood(wire):
    wire.send(*(w.frame(1, 4, stream, _OPEN) for stream in odd(5000)))
    wire.send(*(w.settings({4: 65_536 * step}) for step in range(1, 20)))
    assert await wire.catch_up()


@both
async def test_client_that_sends_and_never_reads_is_dropped(server, wire, lower, speech):
    lower(IDLE_FRAMES=1 << 40, OWED_BYTES=100_000)
    wire.send(whole(speech, 1, speech.held))
    handler = await server.service.next()
    wire.writer.transport.pause_reading()
    async with asyncio.timeout(3 * PATIENCE):
        while not handler.events:
            wire.send(w.ping() * 5000)
            await asyncio.sleep(0.001)
    assert handler.events == ["cancel"]


async def half_close_without_reading(server, peer):
    handler = await server.service.next()
    peer.writer.transport.pause_reading()
    handler.client.send(api.WatchReply(events=[{"kv": {"value": bytes(32 << 20)}}]).SerializeToString())
    await asyncio.sleep(0.1)  # The socket is then full, unless the machine is busy. The end is the same.
    peer.writer.write_eof()
    await soon(lambda: handler.events[-1:] == ["cancel"])


@both
async def test_client_that_half_closes_and_never_reads_loses_its_calls(server, wire, speech):
    wire.send(w.settings({4: w.LARGEST_ID}), w.window_update(0, 1 << 30))
    wire.send(w.headers(1, speech.watch), w.data(1, speech.body(b"")))
    await half_close_without_reading(server, wire)


# Memory


def begun(stream, size, speech=Grpc):
    return w.headers(stream, speech.quick) + w.data(stream, speech.body(bytes(size))[:-1][:16_005])


async def test_only_a_few_large_requests_are_let_in_at_once(wire):
    def let_in():
        return [f.stream_id for f in wire.seen if isinstance(f, WindowUpdateFrame) and f.stream_id]

    wire.send(*(begun(stream, 500_000) for stream in odd(20)))
    assert await wire.catch_up()
    assert let_in() == list(odd(limits.LARGE_REQUEST_BYTES // 500_000))
    wire.send(w.reset(1, ErrorCodes.CANCEL))
    assert await wire.catch_up()
    assert let_in() == list(odd(limits.LARGE_REQUEST_BYTES // 500_000 + 1))


@both
async def test_unfinished_requests_are_refused_from_the_connection_that_holds_most(
    server, wire, start, monkeypatch, speech
):
    monkeypatch.setattr(account, "has_stalled", lambda *_: False)
    modest = await start(await Wire.to(server.address))
    # JSON is judged request by request, so this one must hold less than any of the others.
    modest.send(begun(1, 1_000, speech))
    assert await modest.catch_up()
    wire.send(*(begun(stream, 20_000, speech) for stream in odd(70)))
    refusal = await wire.next_of(HeadersFrame)
    assert refusal.fields.get("grpc-message") == TOO_MANY_REQUESTS or refusal.fields[":status"] == "429"
    modest.send(w.data(1, b"}", end=True))
    assert await speech.outcome(modest, 1) == "answered"


async def test_call_that_was_served_is_never_told_that_it_was_refused(server, wire):
    """It could be a write that has applied, and a client may send a refused one again."""
    fields = w.request(HOLD, ("a", "x" * 200_000))
    for stream in odd(4):
        wire.send(large_headers(stream, fields), w.data(stream, w.message(b"write"), end=True))
    served = [await server.service.next() for _ in range(4)]
    wire.send(large_headers(9, w.request(HOLD, ("a", "x" * 199_000))))
    assert await status_of(wire, 9) == TOO_MANY
    assert not any(handler.events for handler in served)

    async with await Wire.to(server.address) as other:
        other.send(large_headers(1, w.request(ECHO, ("a", "x" * 250_000))))
        assert (await status_of(wire, 7))[0] is Code.UNAVAILABLE
    await soon(lambda: served[-1].events == ["cancel"])


@both
async def test_client_that_leaves_its_replies_unread_gets_no_new_call(server, wire, lower, speech):
    lower(UNREAD_REPLIES=10, REPLY_BYTES=account.replies.bytes + 10_000)
    wire.send(w.settings({4: 0}))
    for stream in odd(11):
        wire.send(whole(speech, stream, speech.held))
        (await server.service.next()).client.reply(
            api.RangeReply(kvs=[{"key": bytes(2000)}]).SerializeToString()
        )
        await wire.next_of(HeadersFrame)
    wire.send(whole(speech, 23, speech.quick))
    assert await speech.outcome(wire, 23) == "refused"
    wire.send(w.settings({4: 65_535}))
    await wire.end_of(21)
    wire.send(whole(speech, 25, speech.quick))
    assert await speech.outcome(wire, 25) == "answered"


# HTTP/1.1


@pytest.fixture
async def http(server, start):
    return await start(Http(str(server.address)))


async def test_head_past_its_limit_ends_the_connection(http):
    http.send(request("/v3/kv/put", None, headers={"a": "x" * 2 * HTTP_LIMITS.head_bytes})[:-4])
    assert (await http.reply()).status == 431
    assert await http.is_closed()


async def test_large_body_is_refused_by_its_length_alone(http):
    reply = await http.ask("/v3/kv/put", None, headers={"Content-Length": 1 << 32})
    assert (reply.status, "--max-request-bytes" in reply.json["message"]) == (429, True)


@pytest.mark.parametrize("missing", [1, 10], ids=["body", "head"])
async def test_unfinished_request_is_closed(start, missing):
    server = await start(Server("native", http_limits=replace(HTTP_LIMITS, request_seconds=0.05)))
    (http := await start(Http(str(server.address)))).send(request("/v3/kv/put", {})[:-missing])
    assert (await http.reply()).status == 408
    assert await http.is_closed()


async def test_client_that_leaves_a_reply_unread_gets_no_new_call_and_is_dropped(start):
    server = await start(Server("native", http_limits=replace(HTTP_LIMITS, stall_seconds=0.05)))
    (http := await start(Http(str(server.address)))).send(request("/v3/kv/range", {}) * 3)
    http.writer.transport.pause_reading()
    reply = api.RangeReply(kvs=[{"value": bytes(32 << 20)}]).SerializeToString()
    (await server.service.next()).client.reply(reply)
    await soon(lambda: not server.gateway.connections)
    assert server.service.calls == 1


async def test_watcher_that_half_closes_and_never_reads_loses_its_watch(server, http):
    http.send(request("/v3/watch", {}))
    await half_close_without_reading(server, http)
