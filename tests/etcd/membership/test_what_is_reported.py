"""What `status` and a client's Status call say of members that are away."""

from tests.etcd.membership.looking import NO_HEALTH_WAIT, endpoints, printed_status, serving, wait_for_states
from tests.support import exceeds
from tools import toolchain


async def test_old_member_sets_the_version_while_it_is_down_and_until_it_is_removed(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster(version="3.5", flags=NO_HEALTH_WAIT)
    old, *new = cluster.members
    for member in new:
        await member.restart(toolchain.path("etcd-3.6"))
        await cluster.wait_healthy()
    await cluster.move_leader(new[0])
    proxy = await make_proxy(cluster)
    await wait_for_states(proxy, serving(cluster.members))
    client, version = await connect(proxy), (await old.status()).version

    old.freeze()
    for _ in range(20):
        await client.put("key")
    await exceeds(proxy, "endpoint_raft_lag_entries", 19, endpoint=old.url)
    await old.kill()
    await wait_for_states(proxy, serving(new) | {old.url: "down"})
    assert (await client.status()).version == version
    rows = await endpoints(proxy)
    assert rows[old.url]["state_seconds"] < rows[new[0].url]["state_seconds"]
    assert (rows[new[0].url]["raft_lag"], rows[new[0].url]["errors"]) == (0, 0)
    assert 0 < rows[new[0].url]["write_seconds"] < 20

    await cluster.remove(old)
    await wait_for_states(proxy, serving(new) | {old.url: "removed"})
    assert (await client.status()).version == (await new[0].status()).version
    assert "no longer in the member list" in await printed_status(proxy)
    assert f"endpoint={old.url} state=removed" in proxy.logs()
