"""Another cluster, a restored one, and one that `--force-new-cluster` has split."""

import asyncio

import pytest
from grpc.aio import AioRpcError

from tests.etcd.membership.looking import (
    advice,
    endpoints,
    follow_advice,
    printed_status,
    remembered,
    serving,
    wait_for_states,
)
from tests.support import eventually
from tests.support.divergence import diverge
from tests.support.tuned import tuned
from tools import toolchain


async def assert_compacted(watch):
    reply = await watch.receive()
    assert (reply.canceled, reply.compact_revision > 0, list(reply.events)) == (True, True, [])


async def test_foreign_endpoint_gets_no_call_and_is_named(
    shared_cluster, make_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(await make_cluster(1))
    strays = relay.count(prefix.encode())
    our_id = f"{(await shared_cluster.members[0].status()).header.cluster_id:x}"
    tie = [relay.url, shared_cluster.urls[0]]
    balancer = await make_relay(tie, balance=True)
    outvoting, pinned, undecided, mixed = await asyncio.gather(
        make_proxy([relay.url, *shared_cluster.urls]),
        make_proxy(tie, f"--cluster-id={our_id}"),
        make_proxy(tie, ready=False),
        make_proxy(balancer, ready=False),
    )

    for proxy in (outvoting, pinned):
        client = await connect(proxy)
        watch = client.watch()
        replies = [await watch.create(prefix), await client.put(prefix), await client.status()]
        replies += [await client.get(prefix, serializable=flag) for flag in (False, True)]
        assert {f"{reply.header.cluster_id:x}" for reply in replies} == {our_id}
        await eventually(lambda p=proxy: p.metric("endpoint_state", endpoint=relay.url, state="foreign"))
        await eventually(lambda p=proxy: f"endpoint={relay.url} state=foreign" in p.logs())

    for proxy, why in (undecided, "set --cluster-id"), (mixed, "more than one cluster"):

        async def says_why(proxy=proxy, why=why):
            return why in (await proxy.get("/readyz"))[1]

        await eventually(says_why)
        with pytest.raises(AioRpcError):
            await (await connect(proxy)).get(prefix, serializable=True, timeout=0.3)
    assert strays.hits == 0


async def test_restore_under_either_cluster_id_cancels_watches_and_needs_no_restart(
    make_cluster, make_proxy, connect
):
    cluster = await make_cluster(1)
    proxy = await make_proxy(cluster)
    client = await connect(proxy)
    saved = (await client.put("key", "saved")).header
    snapshot = await cluster.snapshot()

    for restores, new_cluster_id in enumerate((False, True), 1):
        for _ in range(5):
            lost = (await client.put("key", "lost")).header.revision
        watch = client.watch()
        await watch.create("key")
        await cluster.restore(snapshot, [toolchain.path("restore-snapshot")], new_cluster_id=new_cluster_id)

        await assert_compacted(watch)
        reply = await client.get("key")
        assert reply.kvs[0].value == b"saved"
        assert (reply.header.cluster_id != saved.cluster_id) == new_cluster_id
        # A client that was away comes back with a revision of the lost history.
        await watch.create("key", start_revision=lost + 1)
        await assert_compacted(watch)
        # One that lists again is served.
        await watch.create("key", start_revision=reply.header.revision + 1)
        revision = (await client.put("key", "new")).header.revision
        assert [event.kv.value for event in await watch.events_until(revision)] == [b"new"]
        assert await proxy.metric("restores_total") == restores
    assert "history was replaced" in proxy.logs()


async def test_diverged_member_is_left_and_named_and_is_no_restore(make_cluster, make_proxy, connect):
    cluster = await make_cluster()
    leader, (diverged, other) = await cluster.leader(), await cluster.followers()
    proxy = await make_proxy([diverged.url, other.url, leader.url])
    client = await connect(proxy)
    for number in range(5):
        revision = (await client.put("key", str(number))).header.revision
    watch = client.watch()
    await watch.create("key")

    diverging = asyncio.create_task(diverge(cluster, diverged, by=-2))
    while not (diverging.done() and await proxy.metric("endpoint_state", state="diverged")):
        assert (await client.kv("key")).value == b"4"
    await diverging
    assert (await (await connect(diverged)).kv("key")).value == b"2"
    await advice(proxy, f"etcdctl member remove {diverged.id:x}")
    assert f"endpoint={diverged.url} state=diverged" in proxy.logs()

    # Its revision passes the one that it lacked, and it is restarted. Neither heals it.
    written = [(await client.put("key", "later")).header.revision for _ in range(5)]
    await diverged.restart()
    await cluster.wait_healthy()
    await wait_for_states(proxy, serving([leader, other]) | {diverged.url: "diverged"})
    assert written[0] == revision + 1
    assert [event.kv.mod_revision for event in await watch.events_until(written[-1])] == written
    assert await proxy.metric("restores_total") == 0


async def test_one_restored_member_is_served_after_a_disaster_and_an_empty_one_is_not(
    make_cluster, make_proxy, connect, tmp_path
):
    cluster, empty = await asyncio.gather(make_cluster(), make_cluster(1))
    first, *others = cluster.members
    options = ("--discover", f"--state-dir={tmp_path}")
    waiting, running, restarted = await asyncio.gather(
        make_proxy(cluster, program=tuned(disaster=600)),
        make_proxy(cluster, program=tuned(disaster=3)),
        make_proxy(cluster, *options, program=tuned(disaster=3)),
    )
    client = await connect(running)
    await client.put("key", "saved")
    snapshot = await cluster.snapshot()
    watch = client.watch()
    await watch.create("key")
    await eventually(lambda: remembered(tmp_path)["revision"] > 1)

    await asyncio.gather(*(member.kill() for member in cluster.members), restarted.stop())
    # A third proxy remembers the same cluster, and finds an empty one, and later the restored one too.
    refusing = await make_proxy([*empty.urls, others[0].url], *options, ready=False)
    await restarted.start(ready=False)
    cluster.members = [first]
    await cluster.restore(snapshot, [toolchain.path("restore-snapshot")], new_cluster_id=True)

    async def gives_the_step(proxy, member, why):
        step = f"etcd-retry-proxy accept {member.url}"
        assert step in await advice(proxy, why)
        assert step in proxy.logs()
        assert step in await printed_status(proxy)

    await gives_the_step(waiting, first, "600 s of silence")
    for proxy in (running, restarted):
        assert (await (await connect(proxy)).kv("key", timeout=45)).value == b"saved"
    await assert_compacted(watch)
    await gives_the_step(refusing, empty.members[0], "it is empty")
    await gives_the_step(refusing, first, "yet another history answers too")


async def test_forced_member_is_not_mixed_with_old_members_that_are_up(cluster, make_proxy, connect):
    proxy = await make_proxy(cluster)
    client, forced = await connect(proxy), await cluster.leader()
    watch = client.watch()
    await watch.create("key")
    old = await cluster.force_new_cluster(forced)
    await (await connect(forced)).put("key", "forced side")

    written = (await client.put("key", "old side")).header
    assert written.member_id in {member.id for member in old}
    assert [event.kv.value for event in await watch.events_until(written.revision)] == [b"old side"]
    await wait_for_states(proxy, serving(old) | {forced.url: "split"})
    assert "--force-new-cluster" in (await endpoints(proxy))[forced.url]["detail"]
    assert await proxy.metric("restores_total") == 0

    # A new proxy comes to the same side, even with the forced member first in its list.
    proxy.endpoints = ",".join(member.url for member in (forced, *old))
    await proxy.restart()
    assert (await (await connect(proxy)).kv("key")).value == b"old side"
    await wait_for_states(proxy, serving(old) | {forced.url: "split"})


async def test_forced_member_is_accepted_and_the_old_members_never_take_over(cluster, make_proxy, connect):
    proxy = await make_proxy(cluster, program=tuned(disaster=600))
    client, forced = await connect(proxy), await cluster.leader()
    await client.put("key", "before")
    # A forced member drops entries past its saved commit index, which reaches the disk with the next entry.
    await client.grant(60)
    watch = client.watch()
    await watch.create("key")
    old = await cluster.followers()
    await asyncio.gather(*(member.kill() for member in old))
    await cluster.force_new_cluster(forced)

    await follow_advice(await advice(proxy, "600 s of silence"))
    await assert_compacted(watch)
    assert (await client.put("key", "forced side")).header.member_id == forced.id

    for member in old:
        member.start()
    await advice(proxy, "has left it")
    await wait_for_states(proxy, {member.url: "split" for member in old} | serving([forced]))
    assert (await client.kv("key")).value == b"forced side"
    assert await proxy.metric("restores_total") == 1
