"""What the grpcio transport assumes of grpcio, beyond the contract."""

import time
import weakref

import grpc

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import Code, Failure
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._transport.grpcio import dial, link, listener, statuses
from tests.transport.rig import ECHO, Server, Sink, no_cycle_collector, soon


async def test_grpc_still_words_a_call_that_found_no_connection_as_we_expect():
    """The one text of grpcio's from which we conclude that a write was never sent."""
    nowhere, sink = dial(parse_endpoint(f"{HOST}:{free_port()}")), Sink()
    nowhere._channel = grpc.aio.insecure_channel(f"{HOST}:{free_port()}", link._OPTIONS)
    nowhere._connected = lambda: True  # As if the connection were lost just after the check.
    nowhere.call(ECHO, (), None, b"", sink)
    failure = await sink
    await nowhere.close()
    assert failure.never_sent
    assert "refused" in failure.message


async def test_grpc_still_reads_the_option_that_keeps_a_slow_burst_from_being_cancelled(start, monkeypatch):
    """The default of 30 s is too long to wait for, so this shortens it to show that the name is right."""
    name, options = "grpc.server_max_unrequested_time_in_server", dict(listener._OPTIONS)
    assert options[name] >= 3600
    monkeypatch.setattr(listener, "_OPTIONS", tuple((options | {name: 1}).items()))
    server = await start(Server("grpcio"))
    with grpc.insecure_channel(server.address.authority, [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result(20)
        calls = [channel.unary_unary(ECHO).future(b"") for _ in range(20)]
        time.sleep(2)  # noqa: ASYNC251 - The loop is to be too busy to take them.
        await soon(lambda: all(call.done() for call in calls))
    assert grpc.StatusCode.CANCELLED in {call.code() for call in calls}


async def test_stream_whose_write_met_its_end_keeps_its_status_and_no_cycle():
    """The order of events is grpcio's, forced here: the real status, and then its own in place of it."""

    class Call:
        status = grpc.StatusCode.NOT_FOUND, "real"

        async def code(self):
            return self.status[0]

        async def details(self):
            return self.status[1]

        async def trailing_metadata(self):
            return None

    with no_cycle_collector():
        call, first = Call(), []
        held = weakref.ref(call)
        link._keep_status(first, call)
        call.status = grpc.StatusCode.INTERNAL, statuses.WRITE_FAILED
        assert await link._true_status(call, first) == Failure(Code.NOT_FOUND, "real")
        del call
        assert held() is None
