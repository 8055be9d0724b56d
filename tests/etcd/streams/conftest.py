"""One member, a relay and a proxy for the tests whose only fault is a broken connection."""

from typing import NamedTuple

import pytest

from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.member import Member
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tools import toolchain


class Rig(NamedTuple):
    cluster: Cluster
    member: Member
    relay: Relay
    proxy: Proxy

    async def resumes(self):
        return await self.proxy.metric("stream_resumes_total")

    async def failover(self):
        """Break the proxy's connections, and wait until it has resumed a stream."""
        before = await self.resumes()
        self.relay.reset()

        async def resumed():
            return await self.resumes() > before

        await eventually(resumed)


@pytest.fixture(scope="package")
async def shared_rig(etcd_version):
    """Not the shared cluster, because these tests compact and count watchers."""
    flag = f"--{'experimental-' * (etcd_version < (3, 6))}watch-progress-notify-interval=200ms"
    async with (
        Cluster(toolchain.path("etcd"), 1, flags=[flag]) as cluster,
        Relay(cluster.urls) as relay,
        Proxy(relay.endpoints) as proxy,
    ):
        yield Rig(cluster, cluster.members[0], relay, proxy)


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.relay.heal()


@pytest.fixture
async def client(rig, connect):
    client = await connect(rig.proxy)
    await client.get("ready")
    return client


@pytest.fixture
async def direct(rig, connect):
    return await connect(rig.member)


@pytest.fixture(scope="session")
def old_etcd(etcd_version):
    """The 3.4 under test is 3.4.16, from before the fixes to progress, compaction and renewals."""
    return etcd_version == (3, 4)
