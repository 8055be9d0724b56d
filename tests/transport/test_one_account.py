"""JSON clients and gRPC clients on one listener draw on the same memory, and take turns on the loop."""

import asyncio
import json
import time

import pytest

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.address import parse_listener
from etcd_retry_proxy._core.rpc import Unfinished
from etcd_retry_proxy._gateway import Gateway, json_api
from etcd_retry_proxy._gateway import api_pb2 as api
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._share import Share
from etcd_retry_proxy._transport.native import Listener
from tests.etcd.gateway.client import Http, b64, request
from tests.transport import wire as w
from tests.transport.rig import ECHO, Client, Service, settings_with, soon

LARGEST = 100_000


@pytest.fixture
async def service(monkeypatch):
    """Nothing may stay in the account once its clients have gone."""
    monkeypatch.setattr(account, "ARRIVING_BYTES", 3 * LARGEST)
    before, service = (account.arrivals.bytes, account.replies.bytes), Service()
    service.url = f"http://{HOST}:{free_port()}"
    service.address = parse_listener(service.url)
    settings = settings_with(listen=(service.address,), max_request_bytes=LARGEST)
    gateway = Gateway(service, settings)
    await (listener := Listener(service, settings, Pem, gateway.protocol)).start()
    yield service
    await asyncio.gather(listener.close(), gateway.close())
    assert (account.arrivals.bytes, account.replies.bytes) == before


@pytest.mark.parametrize("stalled", ["JSON", "gRPC"])
@pytest.mark.parametrize("healthy", ["JSON", "gRPC"])
async def test_stalled_senders_make_room_for_a_healthy_one(service, start, monkeypatch, stalled, healthy):
    """Each holds less than the healthy one will."""
    before, senders = account.arrivals.bytes, []
    for _ in range(10):
        if stalled == "JSON":
            senders.append(await start(Http(service)))
            senders[-1].send(request("/v3/kv/put", b" " * 30_000)[:-1000])
        else:
            senders.append(await start(await w.Wire.to(service.address)))
            senders[-1].send(w.headers(1, w.request(ECHO)), w.data(1, w.message(bytes(30_000))[:14_505]))
            senders[-1].send(w.data(1, bytes(14_500)))
    await soon(lambda: account.arrivals.bytes - before == 290_000)
    stalled_at = asyncio.get_running_loop().time()
    monkeypatch.setattr(account, "has_stalled", lambda heard_at, _: heard_at < stalled_at)

    if healthy == "JSON":
        await (await start(Http(service))).call("kv/put", {"value": b64(bytes(90_000))})
    else:
        assert await (await start(Client("native", service.address))).call(ECHO, bytes(90_000)) == bytes(
            90_000
        )
    answers = [asyncio.create_task(each.head() if stalled == "JSON" else each.end_of(1)) for each in senders]
    first = await next(asyncio.as_completed(answers))
    for answer in answers:
        answer.cancel()
    assert first.status == 429 if stalled == "JSON" else first.fields["grpc-status"] == "8"


async def test_json_upload_is_counted_even_while_the_loop_has_no_share_for_it(service, start, monkeypatch):
    monkeypatch.setattr(Share, "turn", lambda _: asyncio.Event().wait())
    before = account.arrivals.bytes
    (await start(Http(service))).send(request("/v3/kv/put", b" " * 100_000)[:-1])
    await soon(lambda: account.arrivals.bytes - before == 99_999)


async def test_long_json_requests_are_decoded_one_at_a_time(service, start, monkeypatch):
    order = []

    def decode(kind, body, max_values):
        for _ in range(20):
            order.append(len(body))
            time.sleep(0.002)
            yield
        return b""

    monkeypatch.setattr(json_api, "decode", decode)
    clients = {size: await start(Http(service)) for size in (50_000, 60_000)}
    await asyncio.gather(*(http.call("kv/put", b" " * size) for size, http in clients.items()))
    assert order == [order[0]] * 20 + [order[-1]] * 20


async def test_what_a_json_watcher_has_not_read_counts_toward_cutting(service, start):
    http, before = await start(Http(service)), account.replies.bytes
    http.send(request("/v3/watch", {"create_request": {}}))
    reply = api.WatchReply(events=[{"kv": {"value": bytes(1 << 20)}}] * 20).SerializeToString()
    client = (await service.next()).client
    client.send(reply)
    await http.head()
    assert not client.writable
    assert account.replies.bytes - before > 2 * len(reply)
    assert len((await http.result())["events"]) == 20
    await soon(lambda: client.writable and account.replies.bytes == before)


@pytest.mark.parametrize(("count", "is_one_chunk"), [(4, True), (5, False)])
async def test_watchs_message_in_parts_is_one_line_and_if_short_one_chunk(
    service, start, count, is_one_chunk
):
    http = await start(Http(service))
    http.send(request("/v3/watch", {"create_request": {}}))
    part = api.WatchReply(events=[{"kv": {"value": bytes(1_000_000)}}]).SerializeToString()
    last = api.WatchReply(events=[{"kv": {"key": b"k"}}]).SerializeToString()
    client = (await service.next()).client
    client.send(Unfinished(part, (count - 1) * len(part) + len(last)))
    for _ in range(count - 1):
        client.send(part)
    client.send(last)
    client.send(last)
    await http.head()
    chunks = [await http.chunk()]
    while not chunks[-1].endswith(b"\n"):
        chunks.append(await http.chunk())
    assert len(json.loads(b"".join(chunks))["result"]["events"]) == count + 1
    assert (len(chunks) == 1) == is_one_chunk
    assert len((await http.result())["events"]) == 1


async def test_short_event_overtakes_no_long_one(service, start):
    http = await start(Http(service))
    http.send(request("/v3/watch", {"create_request": {}}))
    client, sizes = (await service.next()).client, (1, 100_000, 2, 3, 5_000, 4)
    for size in sizes:
        client.send(
            api.WatchReply(watch_id=size, events=[{"kv": {"value": bytes(size)}}]).SerializeToString()
        )
        await asyncio.sleep(0)
    await http.head()
    assert tuple([int((await http.result())["watch_id"]) for _ in sizes]) == sizes


@pytest.mark.parametrize("breaks", [False, True])
async def test_long_reply_reaches_a_json_client_in_parts(service, start, breaks):
    http = await start(Http(service))
    http.send(request("/v3/kv/range", {}))
    reply = api.RangeReply(kvs=[{"value": bytes(1000)}] * 100, count=100).SerializeToString()
    parts = (await service.next()).client.reply_in_parts(len(reply), reply[:50_000])
    await http.head()
    first = await http.chunk()
    if breaks:
        parts.end(None)
        with pytest.raises(asyncio.IncompleteReadError):
            _ = [data async for data in http.chunks()]
    else:
        parts.send(reply[50_000:])
        parts.end(None)
        result = json.loads(first + b"".join([data async for data in http.chunks()]))
        assert (len(result["kvs"]), result["count"]) == (100, "100")


@pytest.mark.parametrize("asks_first", [False, True])
async def test_work_in_line_is_not_starved_by_an_event_that_spends_the_slice_of_every_turn(asks_first):
    share, got_time = Share(), []

    def go_on():
        got_time.append(share.has_time(object()))

    for _ in range(5):
        if asks_first:
            share.in_next_slice(go_on)
        share.has_time(object())
        time.sleep(0.002)  # noqa: ASYNC251 - It stands for work that uses up a slice.
        share.in_next_slice(go_on)
        await asyncio.sleep(0)
    assert got_time == [True] * 5


async def test_long_jobs_take_turns_and_leave_the_loop_to_others():
    share, order = Share(), []

    async def job(name):
        for _ in range(3):
            await share.turn()
            order.append(name)
            time.sleep(0.003)  # noqa: ASYNC251 - It stands for work that uses up a slice.

    jobs = [asyncio.create_task(job(name)) for name in "abcd"]
    await asyncio.sleep(0)
    jobs.pop().cancel()
    while not all(each.done() for each in jobs):
        order.append(".")
        await asyncio.sleep(0)
    assert "".join(order).replace(".", "") in ("abcabcabc", "aabcabcbc")
    assert all(len(run) <= 1 for run in "".join(order).split("."))
