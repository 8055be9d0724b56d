import pytest

from tests.etcd.gateway.client import Http
from tests.support import acquainted
from tests.support.proxy import Proxy


@pytest.fixture
def http(start):
    """`await http(to)`: an `Http` connection to a proxy, a member or a URL."""
    return lambda to, **options: start(Http(to, **options))


@pytest.fixture(scope="module")
async def proxy(shared_cluster):
    async with Proxy(shared_cluster.endpoints) as shared:
        yield await acquainted(shared)
