import pytest

from tests.support import Etcd, acquainted
from tests.support.proxy import Proxy


@pytest.fixture(scope="package")
async def shared_proxy(shared_cluster):
    # Nothing listens there, so a proxy that obeyed these would reach no member.
    unreachable = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:1")
    async with Proxy(shared_cluster.endpoints, env=unreachable) as proxy:
        yield await acquainted(proxy)


@pytest.fixture
async def client(shared_proxy, connect):
    return await connect(shared_proxy)


@pytest.fixture
async def direct(shared_cluster, start):
    return await start(Etcd(shared_cluster.urls[0]))


@pytest.fixture
async def relay(shared_cluster, make_relay):
    return await make_relay(shared_cluster)
