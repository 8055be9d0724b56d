"""What the transport assumes of grpcio's batch layer. These run in one process, to see both ends."""

import asyncio
import contextlib
import gc
import random
import socket
import time
import weakref

import grpc
import psutil
import pytest
from grpc import aio

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.admission import CALLS_PER_TURN, Admission
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, RpcError
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._transport import batches, upstream
from etcd_retry_proxy._transport.batches import Incoming
from etcd_retry_proxy._transport.listener import Listener
from etcd_retry_proxy._transport.upstream import dial
from tests.support import eventually

PUT = "/etcdserverpb.KV/Put"
REFUSAL = Failure(Code.NOT_FOUND, "etcdserver: ünknown", trailers=(("why-bin", b"\0\xff"),))


class Echo:
    def __init__(self):
        self.seen, self.cancelled, self.refused = [], [], 0

    def refused_unread(self, path, calls):
        self.refused += calls

    def unary_handler(self, path):
        return self._handle if path == PUT else None

    def stream_handler(self, path):
        async def end_at_once(caller, stream):
            pass

        return end_at_once

    async def _handle(self, caller, request):
        self.seen.append(request)
        if request == b"refuse":
            raise RpcError(REFUSAL)
        if request == b"crash":
            raise ValueError
        if request == b"hang":
            try:
                await asyncio.Future()
            finally:
                self.cancelled.append(request)
        return request


class Served:
    def __init__(self, make_service, **settings):
        self.address = parse_endpoint(f"http://{HOST}:{free_port()}")
        # The endpoint is never dialled.
        settings = Settings(endpoints=(parse_endpoint(f"{HOST}:1"),), listen=(self.address,), **settings)
        self.service = make_service(settings)
        self.listener = Listener(self.service, settings, pem=None)
        self.link = dial(self.address)

    async def __aenter__(self):
        await self.listener.start()
        await self.link.connect(20)
        return self

    async def __aexit__(self, *_):
        await self.listener.close()
        await self.link.close()

    def put(self, request):
        return self.link.unary(PUT, request, (), 20)

    async def catch_up(self):
        """Return once the server has read all that was sent on the connection."""
        stream = self.link.stream("/any/stream", (), 20)
        await stream.receive()
        stream.cancel()


@pytest.fixture
async def echo(start):
    return await start(Served(lambda _: Echo()))


async def failure_of(call):
    try:
        await call
    except RpcError as error:
        return error.failure
    pytest.fail("the call succeeded")


def alive(*types):
    return [thing for thing in gc.get_objects() if type(thing) in types]


@contextlib.contextmanager
def no_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def test_empty_messages_and_statuses_pass_whole(echo):
    assert await echo.put(b"") == b""
    assert await failure_of(echo.put(b"refuse")) == REFUSAL


async def test_no_caller_hangs_on_a_crash_or_for_want_of_a_request(echo, connect):
    assert (await failure_of(echo.put(b"crash"))).code is Code.INTERNAL
    client = await connect(str(echo.address))
    with pytest.raises(aio.AioRpcError, match="has no request") as raised:
        await client.channel.stream_unary(PUT)(iter(()), timeout=20)
    assert raised.value.code() is grpc.StatusCode.INTERNAL


async def test_cancelling_a_call_cancels_its_handler(echo):
    call = echo.put(b"hang")
    await eventually(lambda: echo.service.seen)
    call.cancel()
    await eventually(lambda: echo.service.cancelled)


async def test_call_cancelled_while_it_waited_never_reaches_its_handler(echo, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Admission, "turn_ended", lambda admission, now: ([], []))
        await asyncio.gather(*(echo.put(b"first") for _ in range(CALLS_PER_TURN)))
        abandoned, kept = [echo.put(b"abandoned") for _ in range(50)], echo.put(b"kept")
        await eventually(lambda: echo.listener._admission.waiting == 51)
        for call in abandoned:
            call.cancel()
        await echo.catch_up()
    assert await kept == b"kept"
    assert b"abandoned" not in echo.service.seen


async def test_refusals_reach_their_callers_and_are_freed_though_other_callers_have_gone(start, monkeypatch):
    echo = await start(Served(lambda _: Echo(), max_held_calls=1))
    # Both leave some states behind once: those that await calls to come, and grpc.aio's last stream's.
    await echo.put(b"first")
    await echo.catch_up()
    with no_cycle_collector():
        before = len(alive(batches._core.RPCState))
        with monkeypatch.context() as patch:
            patch.setattr(Admission, "turn_ended", lambda admission, now: ([], []))
            await asyncio.gather(*(echo.put(b"first") for _ in range(CALLS_PER_TURN - 1)))
            queued, excess = echo.put(b"queued"), [echo.put(b"excess") for _ in range(40)]
            await eventually(lambda: len(echo.listener._admission._excess) == 40)
            for call in excess[1::2]:
                call.cancel()
            await echo.catch_up()
        too_many = Failure(Code.RESOURCE_EXHAUSTED, "etcdserver: too many requests")
        assert {await failure_of(call) for call in excess[::2]} == {too_many}
        assert await queued == b"queued"
        assert (echo.service.refused, b"excess" in echo.service.seen) == (40, False)
        await eventually(lambda: len(alive(batches._core.RPCState)) <= before, 5)


async def test_one_pass_of_the_loop_reads_all_the_wake_ups_that_gathered(echo):
    hanging = echo.put(b"hang")
    await eventually(lambda: echo.service.seen)
    loop = asyncio.get_running_loop()
    marker = next(call for call in alive(Incoming) if call.context and call._loop is loop).turn_marker()
    bound = (holder.read_socket for holder in alive(batches._core._BoundEventLoop) if holder.loop is loop)
    wake_ups = next(end for end in bound if end.fileno() >= 0)

    def unread():
        with contextlib.suppress(BlockingIOError):
            return len(socket.socket.recv(wake_ups, 1000, socket.MSG_PEEK))
        return 0

    handled = asyncio.Queue()
    for _ in range(100):
        marker(handled.put_nowait)
    give_up = time.monotonic() + 20
    while unread() < 100:  # The loop must not run meanwhile.
        assert time.monotonic() < give_up
    await handled.get()
    assert unread() < 50
    hanging.cancel()


@pytest.mark.parametrize("closed", ["listener", "link"])
async def test_closing_ends_an_open_call_as_unknown(echo, closed):
    call = echo.put(b"hang")
    await eventually(lambda: echo.service.seen)
    closing = asyncio.create_task(getattr(echo, closed).close())
    if closed == "link":
        await asyncio.sleep(0)
        closing.cancel()
    failure = await failure_of(call)
    assert (failure.code, failure.never_sent) == (Code.UNAVAILABLE, False)
    await eventually(lambda: echo.service.cancelled and closing.done())


async def test_ended_calls_do_not_keep_a_closed_links_socket_open(echo):
    """etcd hands over its leadership only when its clients have gone, and a held write waits for that."""

    def sockets():
        return [c for c in psutil.Process().net_connections() if c.raddr[1:] == (echo.address.port,)]

    kept = answered, refused, cancelled = [echo.put(request) for request in (b"", b"refuse", b"hang")]
    await answered
    await failure_of(refused)
    cancelled.cancel()
    assert sockets()
    await echo.link.close()
    await eventually(lambda: not sockets(), 5)
    assert all(call.done() for call in kept)


async def test_stream_whose_write_met_its_end_keeps_its_status_and_no_cycle():
    """The order of events is grpcio's, forced here: the real status, and then its own in place of it."""

    class Call:
        def add_done_callback(self, callback):
            pass

        async def read(self):
            raise aio.AioRpcError(grpc.StatusCode.INTERNAL, None, None, "Internal error from Core")

    call = Call()
    stream, held = upstream._Stream(call, link=None), weakref.ref(call)
    stream._first_status.append(aio.AioRpcError(grpc.StatusCode.NOT_FOUND, None, None, "real"))
    with no_cycle_collector():
        assert await failure_of(stream.receive()) == Failure(Code.NOT_FOUND, "real")
        del stream, call
        assert held() is None


async def test_closed_listener_frees_its_port(echo):
    await echo.put(b"")
    await echo.listener.close()
    with socket.socket() as client, pytest.raises(ConnectionRefusedError):
        client.connect((HOST, echo.address.port))


async def test_refused_and_cancelled_calls_are_freed_without_the_cycle_collector(start):
    """The collector runs seldom, and each such call can hold megabytes."""

    def with_no_member(settings):
        proxy = Proxy(settings, dial, lambda _: None, random.Random(0))
        proxy.stream_handler = Echo().stream_handler  # Or the link's first call would be held.
        return proxy

    served = await start(Served(with_no_member, max_held_calls=1))
    with no_cycle_collector():
        before = len(alive(Caller, Incoming))
        held = served.put(b"")
        await eventually(lambda: served.service.levels().held_calls)
        for _ in range(5):
            assert (await failure_of(served.put(b""))).code is Code.RESOURCE_EXHAUSTED
        assert len(alive(Caller, Incoming)) > before
        held.cancel()
        await eventually(lambda: len(alive(Caller, Incoming)) <= before, 5)
