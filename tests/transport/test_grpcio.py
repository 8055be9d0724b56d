"""What the grpcio transport assumes of grpcio, beyond the contract."""

import weakref

import grpc

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import Code, Failure
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._transport.grpcio import dial, link, statuses
from tests.transport.rig import ECHO, Sink, no_cycle_collector


async def test_grpc_still_words_a_call_that_found_no_connection_as_we_expect():
    """The one text of grpcio's from which we conclude that a write was never sent."""
    nowhere, sink = dial(parse_endpoint(f"{HOST}:{free_port()}")), Sink()
    nowhere._connected = lambda: True  # As if the connection were lost just after the check.
    nowhere.call(ECHO, (), None, b"", sink)
    failure = await sink
    await nowhere.close()
    assert failure.never_sent
    assert "refused" in failure.message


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
