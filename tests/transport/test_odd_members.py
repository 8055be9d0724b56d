"""What each transport's link makes of a member that answers oddly or not at all.

Two mistakes would give a wrong answer: calling a request never sent when it may have been processed, and
taking for a reply what is not one.
"""

import asyncio

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import HeadersFrame, RstStreamFrame

from etcd_retry_proxy._core.rpc import Code, Failure, Origin
from tests.transport.rig import ECHO, PATIENCE, TRANSPORTS, Client, now, soon
from tests.transport.wire import (
    LARGEST_ID,
    OK,
    RESPONSE,
    ScriptedMember,
    data,
    frame,
    goaway,
    headers,
    message,
    reply,
    reset,
    window_update,
)


@pytest.fixture(params=TRANSPORTS)
async def ends(request, start):
    member = await start(ScriptedMember())
    client, wire = await member.accept(start(Client(request.param, member.address)))
    member.stop_listening()
    return client, wire


def head(stream):
    return headers(stream, RESPONSE)


def status(stream, *fields):
    return headers(stream, fields, end=True)


BROKEN = {
    "nothing": lambda s: b"",
    "headers": head,
    "half a message": lambda s: head(s) + data(s, message(b"reply")[:-1]),
    "a message and no status": lambda s: head(s) + data(s, message(b"reply")),
    "half the status": lambda s: reply(s)[:-1],
    "a GOAWAY that names no stream yet": lambda s: goaway(LARGEST_ID),
    "a GOAWAY that names the stream": goaway,
    "a GOAWAY with an error that names the stream": lambda s: goaway(s, ErrorCodes.INTERNAL_ERROR),
    "a header block that cannot be decoded": lambda s: frame(1, 4, s, b"\xff\xff\xff\xff"),
    "a window that overflows": lambda s: window_update(0, LARGEST_ID),
    "HTTP/1.1": lambda s: b"HTTP/1.1 400 Bad Request\r\n\r\n",
}


@pytest.mark.parametrize("answer", BROKEN)
async def test_connection_that_breaks_leaves_its_call_unknown(ends, answer):
    client, wire = ends
    call = client.call(ECHO, b"write")
    wire.send(BROKEN[answer](await wire.next_request()))
    wire.writer.close()
    failure = await call
    assert (failure.code, failure.origin, failure.never_sent) == (Code.UNAVAILABLE, Origin.PROXY, False)
    await asyncio.wait_for(client.link.lost(), PATIENCE)


NO_REPLY = {
    "OK alone": lambda s: status(s, *RESPONSE, *OK),
    "OK and no message": lambda s: head(s) + status(s, *OK),
    "OK after two messages": lambda s: head(s) + data(s, message(b"") * 2) + status(s, *OK),
    "OK after half a message": lambda s: head(s) + data(s, message(b"reply")[:-1]) + status(s, *OK),
    "OK after half a prefix": lambda s: head(s) + data(s, b"\0\0") + status(s, *OK),
    "a message that ends the stream": lambda s: head(s) + data(s, message(b""), end=True),
    "trailers with no status": lambda s: head(s) + data(s, message(b"")) + status(s, ("a", "b")),
    "a status that is no number": lambda s: head(s) + data(s, message(b"")) + status(s, ("grpc-status", "x")),
    "an empty status": lambda s: head(s) + data(s, message(b"")) + status(s, ("grpc-status", "")),
    "an unknown status": lambda s: head(s) + data(s, message(b"")) + status(s, ("grpc-status", "99")),
    "a balancer's error page": lambda s: (
        headers(s, ((":status", "503"), ("content-type", "text/html"))) + data(s, b"<html>", end=True)
    ),
    **{
        f"a reset with {code.name}": lambda s, code=code: head(s) + data(s, message(b"")) + reset(s, code)
        for code in (ErrorCodes.NO_ERROR, ErrorCodes.CANCEL, ErrorCodes.INTERNAL_ERROR)
    },
    "OK in an interim response": lambda s: status(s, (":status", "100"), RESPONSE[1], *OK),
    "data after an interim response": lambda s: (
        headers(s, ((":status", "100"),)) + data(s, message(b"")) + reset(s, ErrorCodes.CANCEL)
    ),
    "a refusal after an answer began": lambda s: head(s) + reset(s, ErrorCodes.REFUSED_STREAM),
}


@pytest.mark.parametrize("answer", NO_REPLY)
async def test_odd_answer_is_no_reply_and_spares_the_next_call(ends, answer):
    client, wire = ends
    call = client.call(ECHO, b"write")
    wire.send(NO_REPLY[answer](await wire.next_request()))
    failure = await call
    assert isinstance(failure, Failure)
    assert (failure.code is Code.OK, failure.never_sent) == (False, False)
    call = client.call(ECHO)
    wire.send(reply(await wire.next_request(), b"next"))
    assert await call == b"next"


@pytest.mark.parametrize("code", list(ErrorCodes), ids=repr)
async def test_reset_is_not_taken_for_the_members_own_verdict(ends, code):
    """RESOURCE_EXHAUSTED or PERMISSION_DENIED from etcd would say that the write was not applied.

    Nor does REFUSED_STREAM prove that, since HAProxy says it of requests that it has forwarded.
    """
    client, wire = ends
    call = client.call(ECHO, b"write")
    wire.send(reset(await wire.next_request(), code))
    failure = await call
    assert (failure.code, failure.origin, failure.never_sent) == (Code.UNAVAILABLE, Origin.PROXY, False)


async def test_refused_call_is_not_sent_again_behind_our_back(ends):
    client, wire = ends
    refused = client.call(ECHO, b"write")
    wire.send(reset(await wire.next_request(), ErrorCodes.REFUSED_STREAM))
    assert not (await asyncio.wait_for(refused, 5)).never_sent
    assert await wire.catch_up()
    assert sum(b"write" in getattr(found, "data", b"") for found in wire.seen) == 1


@pytest.mark.parametrize("ends", ["native"], indirect=True)  # grpcio fails the call, as an unknown outcome.
async def test_interim_responses_are_passed_over(ends):
    client, wire = ends
    call = client.call(ECHO)
    stream = await wire.next_request()
    wire.send(*(headers(stream, ((":status", code),)) for code in ("100", "103")), reply(stream, b"final"))
    assert await call == b"final"


async def test_only_calls_above_the_last_goaway_were_never_sent(ends, request):
    client, wire = ends
    calls, streams = [], []
    for _ in range(3):
        calls.append(client.call(ECHO))
        streams.append(await wire.next_request())
    wire.send(goaway(LARGEST_ID))
    await asyncio.wait_for(client.link.lost(), PATIENCE)
    assert await wire.catch_up()
    assert not any(call.ends for call in calls)
    wire.send(goaway(streams[1]))
    # grpcio does not say which calls a GOAWAY has disowned.
    assert (await calls[2]).never_sent == (request.node.callspec.params["ends"] == "native")
    wire.send(reply(streams[0], b"late"))
    assert await calls[0] == b"late"
    wire.hang_up()
    assert not (await calls[1]).never_sent


@pytest.mark.parametrize("ends", ["native"], indirect=True)  # grpcio takes no padding, and etcd sends none.
async def test_reply_may_come_in_any_frames(ends):
    client, wire = ends
    call = client.call(ECHO)
    stream = await wire.next_request()
    padded = [frame(0, 8, stream, bytes([3, byte, 0, 0, 0])) for byte in message(b"reply")]
    unknown_kind = frame(0x77, 0, stream, b"?")
    wire.send(head(stream), data(stream, b""), *padded, unknown_kind, status(stream, *OK), reset(stream, 0))
    assert await call == b"reply"


async def test_early_status_ends_a_call_whose_request_is_still_being_sent(ends):
    client, wire = ends
    call = client.call(ECHO, bytes(1 << 20))
    stream = (await wire.next_of(HeadersFrame)).stream_id
    too_large = ("grpc-status", "8"), ("grpc-message", "too%20large")
    wire.send(status(stream, *RESPONSE, *too_large), reset(stream, ErrorCodes.NO_ERROR))
    assert await call == Failure(Code.RESOURCE_EXHAUSTED, "too large")


async def test_deadline_is_sent_and_holds_though_the_member_ignores_it(ends):
    client, wire = ends
    call = client.call(ECHO, deadline=now() + 0.3)
    sent = await wire.next_of(HeadersFrame)
    assert "grpc-timeout" in sent.fields
    failure = await call
    assert (failure.code, failure.origin, failure.never_sent) == (Code.DEADLINE_EXCEEDED, Origin.PROXY, False)
    assert (await wire.next_of(RstStreamFrame)).stream_id == sent.stream_id


async def test_answer_to_a_cancelled_call_spares_the_next(ends):
    client, wire = ends
    cancelled = client.call(ECHO)
    stream = await wire.next_request()
    cancelled.upstream.cancel()
    await wire.next_of(RstStreamFrame)
    call = client.call(ECHO)
    wire.send(reply(stream, b"late"), reply(await wire.next_request(), b"next"))
    assert (await call, cancelled.ends) == (b"next", [])


async def test_whole_reply_counts_though_the_connection_closes_behind_it(ends):
    client, wire = ends
    call = client.call(ECHO)
    stream = await wire.next_request()
    assert await wire.catch_up()
    wire.send(reply(stream, b"last"))
    wire.writer.write_eof()
    assert await call == b"last"


async def test_paused_stream_ends_once_resumed_if_its_connection_broke(ends):
    client, wire = ends
    stream = client.stream()
    stream.upstream.pause()
    number = (await wire.next_of(HeadersFrame)).stream_id
    wire.send(head(number), data(number, message(b"1") + message(b"2")))
    assert await wire.catch_up()
    wire.hang_up()
    await asyncio.wait_for(client.link.lost(), PATIENCE)
    stream.upstream.resume()
    await soon(lambda: stream.ends)
    assert stream.messages in ([], [b"1"], [b"1", b"2"])
    assert ((await stream).code, (await stream).never_sent) == (Code.UNAVAILABLE, False)
