"""What grpcio's client will not send, but etcd takes from others."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import pytest
from h2 import events
from h2.connection import H2Connection

from etcd_retry_proxy._wire import etcd_pb2 as pb


class Http2:
    def __init__(self, url):
        self._url = urlsplit(url)
        self.connection = H2Connection()

    async def __aenter__(self):
        self._reader, self._writer = await asyncio.open_connection(self._url.hostname, self._url.port)
        self.connection.initiate_connection()
        return self

    async def __aexit__(self, *_):
        self._writer.close()
        with contextlib.suppress(ConnectionError):
            await self._writer.wait_closed()

    async def put(self, key, value=b"", headers=()):
        """The call's status, as a number in text."""
        connection, stream = self.connection, self.connection.get_next_available_stream_id()
        fixed = {":method": "POST", ":scheme": "http", ":path": "/etcdserverpb.KV/Put", ":authority": "etcd"}
        connection.send_headers(
            stream, [*fixed.items(), ("content-type", "application/grpc"), ("te", "trailers"), *headers]
        )
        message = pb.PutRequest(key=key.encode(), value=value).SerializeToString()
        unsent = memoryview(b"\0" + len(message).to_bytes(4) + message)
        async with asyncio.timeout(20):
            while True:
                while unsent and (size := min(connection.local_flow_control_window(stream), 16_384)) > 0:
                    connection.send_data(stream, bytes(unsent[:size]), end_stream=len(unsent) <= size)
                    unsent = unsent[size:]
                self._writer.write(connection.data_to_send())
                for event in connection.receive_data(await self._reader.readexactly(1)):
                    if isinstance(event, events.TrailersReceived | events.ResponseReceived) and (
                        status := dict(event.headers).get(b"grpc-status")
                    ):
                        return status.decode()


@pytest.mark.parametrize("header", [("who", "Zoë"), ("who", "a\tb"), ("grpc-timeout", "2562047H")], ids=str)
async def test_odd_header_works_as_it_does_directly(
    shared_cluster, shared_proxy, start, direct, prefix, header
):
    for url in (shared_cluster.urls[0], shared_proxy.url):
        assert await (await start(Http2(url))).put(prefix, headers=[header]) == "0"
    assert (await direct.kv(prefix)).version == 2


async def test_large_requests_never_earn_a_client_room_to_send_more_unread(shared_proxy, start, prefix):
    """Otherwise gRPC widens the window to megabytes, and holds that much for each queued call."""
    client = await start(Http2(shared_proxy.url))
    for _ in range(3):
        assert await client.put(prefix, bytes(500_000)) == "0"
    assert client.connection.remote_settings.initial_window_size == 32 << 10
