"""HTTP/1.1 has no GOAWAY: only a reply can tell a client that its connection is about to close."""

import asyncio

import pytest

from etcd_retry_proxy._gateway import Gateway
from etcd_retry_proxy._gateway.limits import Limits
from tests.etcd.gateway.client import Http


@pytest.fixture
def stopping(start):
    """`await stopping(seconds)`: a gateway that stopped between two requests, its drain and its client."""

    async def make(next_request_seconds):
        # OPTIONS is answered without the service.
        gateway = Gateway(None, None, Limits(message_bytes=100, next_request_seconds=next_request_seconds))
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: gateway.protocol(False), "127.0.0.1", 0)
        client = await start(Http(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        assert "connection" not in (await client.ask("/", method="OPTIONS")).headers
        server.close()
        gateway.stop_accepting()
        return gateway, asyncio.create_task(gateway.drain()), client

    return make


async def test_a_client_between_two_requests_is_answered_once_more_and_told_to_leave(stopping):
    _, drain, client = await stopping(600)
    await asyncio.sleep(0)
    assert not drain.done()

    reply = await client.ask("/", method="OPTIONS")

    assert (reply.status, reply.headers["connection"]) == (200, "close")
    assert await client.is_closed()
    await asyncio.wait_for(drain, 30)


async def test_a_client_that_has_gone_quiet_is_not_waited_for(stopping):
    gateway, drain, client = await stopping(0.01)

    await asyncio.wait_for(drain, 30)
    await gateway.close()

    assert await client.is_closed()
