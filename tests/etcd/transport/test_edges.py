"""What a direct client gets in rare moments, the proxy's client gets too."""

import asyncio
import hashlib
import signal

import grpc
import pytest
from grpc.aio import AioRpcError

from tests.etcd.gateway.client import Http
from tests.etcd.streams.test_server_streams import SMALL_WINDOW, begin, field, read_all
from tests.support import eventually


async def test_create_outlasts_a_silence_of_its_connection(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay)
    client = await connect(proxy)
    relay.silence_on(b"waited out")
    create = asyncio.ensure_future(client.put(prefix + "first", "waited out"))
    await eventually(lambda: "died in silence" in proxy.logs())
    await client.put(prefix + "later")
    assert not create.done()
    relay.heal()
    await create
    assert (await client.kv(prefix + "first")).version == 1


async def test_read_that_keeps_breaking_its_connection_is_given_up(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(shared_cluster)
    client = await connect(await make_proxy(relay))
    traps = [relay.drop_request(prefix.encode()) for _ in range(10)]
    with pytest.raises(AioRpcError, match="broke each time") as raised:
        await client.get(prefix, prefix=True)
    assert (raised.value.code(), sum(trap.has_sprung for trap in traps)) == (grpc.StatusCode.INTERNAL, 5)


async def test_sigterm_lets_a_backup_finish(make_cluster, make_proxy, connect):
    proxy = await make_proxy(await make_cluster(1), "--drain-timeout=5m")
    client = await connect(proxy, options=SMALL_WINDOW)
    for number in range(24):
        await client.put(f"key{number}", bytes(1 << 20))
    backup = await begin(client, "Maintenance/Snapshot", b"")
    first = await backup.receive()
    async with Http(proxy) as http:
        await http.open_stream("maintenance/snapshot", {})
        proxy.process.signal(signal.SIGTERM)
        await eventually(lambda: "draining" in proxy.logs())
        await asyncio.sleep(1.5)  # Longer than the last answers get when the listener closes.
        *blobs, checksum = [field(message, 3) for message in (first, *await read_all(backup))]
        assert hashlib.sha256(b"".join(blobs)).digest() == checksum
        assert all([line.startswith(b'{"result"') async for line in http.chunks()])
    assert await proxy.process.wait() == 0


async def test_version_is_etcds_own_during_a_downgrade(make_cluster, make_proxy):
    cluster = await make_cluster(1, version="3.6")
    async with Http(cluster.members[0]) as direct, Http(await make_proxy(cluster)) as proxied:

        async def storage_is(version):
            return (await direct.get("/version")).json["storage"] == version

        await eventually(lambda: storage_is("3.6.0"))
        await direct.call("maintenance/downgrade", {"action": "ENABLE", "version": "3.5"})
        await eventually(lambda: storage_is("3.5.0"))
        assert (await proxied.get("/version")).json == (await direct.get("/version")).json
