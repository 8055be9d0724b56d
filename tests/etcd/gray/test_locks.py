"""The proxy never ends a Lock or a Campaign. etcd would delete the caller's key, perhaps much later."""

import asyncio

from tests.support import eventually, reaches
from tests.support.etcd import encode

LOCK, CAMPAIGN = "/v3lockpb.Lock/Lock", "/v3electionpb.Election/Campaign"


class Contest:
    """A lock and an election. Each has a holder, and a rival that waits for it through the proxy."""

    def __init__(self, direct, prefix):
        self._direct, self._prefix = direct, prefix

    async def begin(self, client):
        self._holder, self._rival = await self._direct.grant(600), await self._direct.grant(600)
        names = {method: self._prefix + method[-4:] for method in (LOCK, CAMPAIGN)}
        for method, name in names.items():
            await self._direct.call(method, encode(name, self._holder))
        self.rivals = [
            asyncio.create_task(client.call(method, encode(name, self._rival), timeout=None))
            for method, name in names.items()
        ]

        async def all_have_keys():
            return len(await self._leases()) == 4

        await eventually(all_have_keys)
        return self

    async def release(self):
        assert not any(rival.done() for rival in self.rivals)
        await self._direct.revoke(self._holder)

    async def assert_rivals_win(self):
        await asyncio.wait_for(asyncio.gather(*self.rivals), 20)
        assert await self._leases() == [self._rival] * 2

    async def _leases(self):
        return [kv.lease for kv in (await self._direct.get(self._prefix, prefix=True)).kvs]


async def test_rivals_outlast_a_leader_that_is_frozen_until_the_proxy_gives_its_connections_up(
    make_cluster, make_proxy, connect, prefix
):
    cluster = await make_cluster()
    leader, (follower, _) = await cluster.leader(), await cluster.followers()
    proxy = await make_proxy(cluster, "--drain-timeout=60s")
    contest = await Contest(await connect(follower), prefix).begin(await connect(proxy))
    # A rival reads before it watches the holder's key, and etcd itself fails a read that meets the freeze.
    await reaches(leader, "etcd_debugging_mvcc_watcher_total", 2)

    leader.freeze()
    await eventually(
        lambda: proxy.metric("endpoint_state", endpoint=leader.url, state="down"), 40, interval=0.5
    )
    await contest.release()
    # Not even a shutdown ends them while the member would see that late.
    stopping = asyncio.create_task(proxy.stop())
    await eventually(lambda: "draining" in proxy.logs())
    assert not (await asyncio.wait([stopping], timeout=0.5))[0]
    leader.thaw()
    await contest.assert_rivals_win()
    assert await stopping == 0


async def test_rivals_outlast_a_connection_that_is_taken_for_dead(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay, leader = await make_relay(shared_cluster), await shared_cluster.leader()
    proxy, carrying = await make_proxy(relay), relay.count(prefix.encode())
    client = await connect(proxy)
    contest = await Contest(await connect(leader), prefix).begin(client)

    carrying.silence()
    await eventually(lambda: "died in silence" in proxy.logs())
    await reaches(proxy, "usable_members", 3)
    await contest.release()
    relay.heal()
    await contest.assert_rivals_win()
