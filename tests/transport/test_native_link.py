"""What the native link does beyond the contract, before a scripted member."""

import asyncio

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import HeadersFrame, SettingsFrame

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.retry.outcomes import ANSWER, verdict_of
from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._transport.native import limits
from tests.transport import wire as w
from tests.transport.bare import ClientEnd
from tests.transport.rig import ECHO, PATIENCE, Client, now, soon


@pytest.fixture
def meet(start):
    async def meet(settings=None):
        member = await start(w.ScriptedMember(settings))
        return member, *await member.accept(start(Client("native", member.address)))

    return meet


async def test_metadata_past_the_members_own_limit_fails_its_call_alone(meet):
    _, client, wire = await meet({6: 2000})
    failure = await client.call(ECHO, metadata=(("token", "x" * 1700),))
    assert (failure.code, verdict_of(failure)) == (Code.RESOURCE_EXHAUSTED, ANSWER)
    client.call(ECHO, metadata=(("token", "x" * 1550),), deadline=now() + 90_000)
    sent = await wire.next_of(HeadersFrame)
    assert 1900 < sum(len(name) + len(value) + 32 for name, value in sent.fields.items()) <= 2000


async def test_link_is_as_silent_as_its_most_silent_connection(meet):
    member, client, first = await meet({3: 1})
    for _ in range(2):
        client.stream()
    second = await member.next()
    await second.next_of(HeadersFrame)
    asked_at = now()
    client.link.poke()
    await second.next_of(SettingsFrame)
    assert await second.catch_up()
    assert client.link.heard_at < asked_at
    await first.until(lambda found: isinstance(found, SettingsFrame) and not found.flags)
    await soon(lambda: client.link.heard_at >= asked_at)


async def is_the_same(link):
    return await ask(link, ECHO, b"who", (), None) == b"same"


async def test_routine_goaway_costs_the_link_nothing(meet):
    member, client, old = await meet()
    client.link.renew_if(is_the_same)
    lost = asyncio.create_task(client.link.lost())
    taken, crossing = client.call(ECHO), asyncio.create_task(ask(client.link, ECHO, b"", (), None))
    last, _ = await old.next_request(), await old.next_request()
    old.send(w.goaway(last))
    new = await member.next()
    new.send(w.reply(await new.next_request(), b"same"))
    new.send(w.reply(await new.next_request(), b"new"))
    old.send(w.reply(last, b"old"))
    assert (await taken, await crossing) == (b"old", b"new")
    await old.closed()
    assert not lost.done()
    lost.cancel()


@pytest.mark.parametrize("then", ["refuses", "is another", "says nothing", "had an error"])
async def test_link_is_lost_after_a_goaway_unless_the_same_server_is_there(meet, then):
    member, client, old = await meet()
    client.link.renew_if(is_the_same)
    if then == "refuses":
        member.stop_listening()
    old.send(w.goaway(w.LARGEST_ID, ErrorCodes.INTERNAL_ERROR if then == "had an error" else 0))
    await old.catch_up()
    waiting = client.call(ECHO, b"write")
    if then == "is another":
        new = await member.next()
        new.send(w.reply(await new.next_request(), b"another"))
        await new.closed()
        assert not any(b"write" in getattr(found, "data", b"") for found in new.seen)
    assert (await waiting).never_sent
    await asyncio.wait_for(client.link.lost(), PATIENCE)


async def test_goaway_does_not_disown_a_call_that_was_answered(meet):
    _, client, wire = await meet()
    call = client.call(ECHO)
    wire.send(w.headers(await wire.next_request(), w.RESPONSE), w.goaway(0))
    assert not (await call).never_sent


def test_only_a_call_whose_bytes_stayed_with_us_was_never_sent():
    end = ClientEnd()
    end.receive(w.settings())
    left = end.open(b"left")
    assert b"left" in end.output()
    stayed = end.open(b"stayed")
    end.receive(w.window_update(0, 0))  # It breaks the connection, whose last output is still to be taken.
    assert [party.heard[0][1].never_sent for party in (left, stayed)] == [False, True]
    assert b"stayed" not in end.output()


async def test_call_that_meets_the_members_close_is_not_sent_after_it(meet):
    _, client, wire = await meet()
    call = client.call(ECHO, b"write")
    (ours,) = client.link._wires.values()
    ours.eof_received()  # In the same turn of the loop, before the call's bytes are written.
    assert (await call).never_sent
    await wire.closed()
    assert not any(isinstance(frame, HeadersFrame) for frame in wire.seen)


async def test_full_connection_gets_a_second_beside_it(meet):
    member, client, first = await meet({3: 1})
    calls = [client.call(ECHO, b"%d" % number) for number in range(2)]
    second = await member.next()
    for wire, reply in ((second, b"1"), (first, b"0")):
        wire.send(w.reply(await wire.next_request(), reply))
    assert [await call for call in calls] == [b"0", b"1"]


async def test_call_that_waited_for_a_connection_in_vain_was_never_sent(meet):
    member, client, wire = await meet({3: 1})
    member.stop_listening()
    sent, waiting = client.call(ECHO), client.call(ECHO, deadline=now() + 100)
    failure = await waiting
    assert (failure.code, failure.never_sent) == (Code.UNAVAILABLE, True)
    wire.send(w.reply(await wire.next_request(), b"still answered"))
    assert await sent == b"still answered"


async def test_connection_is_replaced_when_its_stream_ids_run_out(meet):
    member, client, old = await meet()
    client.link._current.last_id = w.LARGEST_ID - 2
    last, next_ = client.call(ECHO), client.call(ECHO)
    new = await member.next()
    assert (await old.next_request(), await new.next_request()) == (w.LARGEST_ID, 1)
    old.send(w.reply(w.LARGEST_ID, b"last"))
    new.send(w.reply(1, b"next"))
    assert (await last, await next_) == (b"last", b"next")
    await old.closed()
    call = client.call(ECHO)
    new.send(w.reply(await new.next_request()))
    assert await call == b""


async def test_late_answers_to_cancelled_calls_never_close_the_connection(meet):
    """It may carry writes."""
    _, client, wire = await meet()
    cancelled = client.call(ECHO)
    late = w.reply(await wire.next_request())
    cancelled.upstream.cancel()
    kept = client.call(ECHO)
    wire.send(late * limits.IDLE_FRAMES, w.reply(await wire.next_request(), b"kept"))
    assert await kept == b"kept"


async def test_token_is_marked_as_never_to_be_indexed(meet):
    _, client, wire = await meet()
    client.call(ECHO, metadata=(("token", "secret"),))
    assert b"\x10\x05token\x06secret" in (await wire.next_of(HeadersFrame)).data


def test_long_reply_gets_a_wide_window_though_streams_have_taken_all_theirs():
    def feed(party, body):
        for at in range(0, len(body), 16_000):
            end.receive(w.data(party.number, body[at : at + 16_000]))

    end = ClientEnd()
    end.receive(w.settings())
    for _ in range(10):
        stream = end.open()
        end.receive(w.headers(stream.number, w.RESPONSE))
        feed(stream, w.message(bytes(10_000)) * 250)
    assert stream.flow.window < limits.WIDEST_WINDOW_BYTES
    call = end.open(b"", takes_parts=True)
    end.receive(w.headers(call.number, w.RESPONSE))
    feed(call, w.message(bytes(5 << 20)))
    assert call.flow.window == limits.WIDEST_WINDOW_BYTES
    end.close()
