"""The native listener with uploads that stall, and with calls that cross its shutdown."""

import asyncio

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import DataFrame, GoAwayFrame, PingFrame, WindowUpdateFrame

from etcd_retry_proxy._transport.native import limits
from tests.transport import wire as w
from tests.transport.bare import MAX_REQUEST_BYTES, ServerEnd
from tests.transport.rig import ECHO, HOLD, PATIENCE, Server

_PING, _WINDOW_UPDATE = PingFrame.type, WindowUpdateFrame.type


@pytest.fixture
async def ends(start):
    server = await start(Server("native"))
    wire = await start(await w.Wire.to(server.address))
    assert await wire.catch_up()
    return server, wire


def begin_upload(stream, *fields):
    return w.headers(stream, w.request(ECHO, *fields)) + w.data(stream, b"\0" + MAX_REQUEST_BYTES.to_bytes(4))


class Uploads:
    """Five have begun on one connection, which has room for four."""

    def __init__(self):
        self.end = ServerEnd()
        self.end.receive(w.PREFACE + w.settings() + b"".join(begin_upload(n) for n in (1, 3, 5, 7, 9)))
        self.granted, self._pings = set(), []
        self._read()
        assert self.granted == {1, 3, 5, 7}

    def wait(self, *, answering, sending=b""):
        while answering and self._pings:
            self.end.receive(w.frame(_PING, 1, 0, self._pings.pop()))
        self.end.receive(sending)
        self.end.pass_time(limits.STALLED_SECONDS)
        self._read()

    def _read(self):
        output = self.end.output()
        while output:
            size, kind, stream = int.from_bytes(output[:3]), output[3], int.from_bytes(output[5:9])
            if kind == _PING:
                self._pings.append(output[9:17])
            elif kind == _WINDOW_UPDATE and stream:
                self.granted.add(stream)
            output = output[9 + size :]


@pytest.mark.parametrize("trickle", [b"", w.data(1, b"x")], ids=["stalled", "trickling"])
def test_stalled_uploads_hold_up_no_other(trickle):
    uploads = Uploads()
    uploads.wait(answering=True, sending=trickle)
    assert 9 in uploads.granted
    uploads.end.close()


@pytest.mark.parametrize("client", ["frozen", "slow"])
def test_uploads_keep_their_turns_when_it_is_the_whole_client_that_is_behind(client):
    """All of them would arrive at once, and some be refused for want of memory."""
    uploads = Uploads()
    for _ in range(20):
        if client == "frozen":
            uploads.wait(answering=False)
        else:
            uploads.wait(answering=True, sending=w.data(1, bytes(limits.FRAME_BYTES)))
    assert 9 not in uploads.granted
    uploads.end.close()


async def test_stalled_upload_ends_at_its_deadline(ends):
    _, wire = ends
    wire.send(begin_upload(1, ("grpc-timeout", "50m")))
    assert (await wire.end_of(1)).fields["grpc-status"] == "4"


async def test_call_that_crosses_the_first_goaway_is_served(ends):
    server, wire = ends
    server.listener.stop_accepting()
    assert (await wire.next_of(GoAwayFrame)).last_stream_id == w.LARGEST_ID
    wire.send(w.headers(1, w.request(ECHO)))
    drained = asyncio.create_task(server.listener.drain())
    assert (await wire.next_of(GoAwayFrame)).last_stream_id == 1
    wire.send(w.call(3, ECHO))
    assert (await wire.end_of(3)).error_code == ErrorCodes.REFUSED_STREAM
    assert not (await asyncio.wait([drained], timeout=0.05))[0]
    wire.send(w.data(1, w.message(b""), end=True))
    assert (await wire.end_of(1)).fields["grpc-status"] == "0"
    await asyncio.wait_for(drained, PATIENCE)


async def test_client_that_answers_no_ping_does_not_hold_up_a_shutdown(ends, monkeypatch):
    monkeypatch.setattr(limits, "LAST_CALLS_SECONDS", 0.05)
    server, _ = ends
    server.listener.stop_accepting()
    await asyncio.wait_for(server.listener.drain(), PATIENCE)


async def test_shutdown_waits_for_the_tail_of_a_reply(ends):
    server, wire = ends
    wire.send(w.call(1, HOLD))
    (await server.service.next()).client.reply(bytes(100_000))
    server.listener.stop_accepting()
    await wire.until(lambda found: isinstance(found, GoAwayFrame) and found.last_stream_id == 1)
    drained = asyncio.create_task(server.listener.drain())
    assert not (await asyncio.wait([drained], timeout=0.05))[0]
    wire.send(w.window_update(0, 100_000), w.window_update(1, 100_000))
    await asyncio.wait_for(drained, PATIENCE)
    await wire.end_of(1)
    assert sum(len(found.data) for found in wire.seen if isinstance(found, DataFrame)) == 100_005
