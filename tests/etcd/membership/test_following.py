"""The proxy follows the members as they come and go, behind URLs, names and balancers."""

import asyncio
import json
import random

import pytest

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._lab.load import Load
from etcd_retry_proxy._transport.grpcio import dial
from tests.etcd.membership.looking import NO_HEALTH_WAIT, endpoints, serving, wait_for_states
from tests.support import eventually


@pytest.mark.long
async def test_every_member_is_replaced_under_load(make_cluster, make_proxy, connect):
    cluster = await make_cluster(flags=NO_HEALTH_WAIT)
    seed = await cluster.leader()
    founders = [seed, *await cluster.followers()]
    proxy = await make_proxy([seed.url], "--discover")
    await wait_for_states(proxy, serving(founders))
    client = await connect(proxy)
    watch = client.watch()
    first = (await watch.create("/load-", prefix=True)).header.revision + 1

    async with Load([proxy.url], users=3) as load:
        for old in founders:
            new = await cluster.new_member()
            added = await client.add_member(new.peer_url)
            await asyncio.gather(cluster.join(new), client.promote_member(added.member.id))
            await client.remove_member(old.id)
            cluster.members.remove(old)
            await wait_for_states(proxy, {seed.url: "removed"} | serving(cluster.members))
        await eventually(lambda: len(load.report.requests) > 100)

    report = load.report
    assert not report.wrong_answers
    # A create that was with a leader at its removal is of unknown outcome, and says so.
    assert {(e.operation, e.error) for e in report.errors if not e.is_write} == set(), report
    # etcd's own timeout may go on with its guess at the cause.
    assert {e.error.partition(",")[0] for e in report.errors} <= {"etcdserver: request timed out"}, report
    last = (await client.put("/load-end")).header.revision
    assert [event.kv.mod_revision for event in await watch.events_until(last)] == list(range(first, last + 1))
    assert await proxy.metric("restores_total") == 0


async def test_saved_members_serve_while_the_only_seed_is_a_learner_or_dead(
    make_cluster, make_proxy, connect, tmp_path
):
    cluster = await make_cluster(1)
    (voter,) = cluster.members
    file = tmp_path / "members.json"
    file.write_text('{"format": 1, "clus')
    proxy = await make_proxy(cluster, "--discover", f"--state-dir={tmp_path}")
    assert "ignoring the saved member list" in proxy.logs()
    learner = await cluster.add_learner()
    await wait_for_states(proxy, {voter.url: "serving", learner.url: "learner"})
    await eventually(lambda: learner.url in json.loads(file.read_text())["endpoints"], ignoring=[ValueError])

    client = await connect(proxy)
    proxy.endpoints = learner.url
    await proxy.restart()
    assert (await client.put("key")).header.member_id == voter.id
    await wait_for_states(proxy, {voter.url: "serving", learner.url: "learner"})

    await learner.kill()
    await proxy.restart()
    assert (await (await connect(proxy)).get("key")).count == 1
    await wait_for_states(proxy, {voter.url: "serving", learner.url: "down"})


async def test_without_discover_it_writes_through_the_follower_it_was_given(
    shared_cluster, make_proxy, connect, prefix
):
    follower, _ = await shared_cluster.followers()
    proxy = await make_proxy([follower.url])
    assert (await (await connect(proxy)).put(prefix)).header.member_id == follower.id
    assert list(await endpoints(proxy)) == [follower.url]


async def test_member_under_two_urls_counts_once(shared_cluster, make_relay, make_proxy):
    relay = await make_relay(shared_cluster.urls[:1])
    proxy = await make_proxy(relay, "--discover")
    await wait_for_states(proxy, {relay.url: "serving"} | serving(shared_cluster.members))
    assert await proxy.metric("usable_members") == 3


async def test_balancer_is_never_taken_for_one_member(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(shared_cluster, balance=True)
    proxy = await make_proxy(relay)
    client = await connect(proxy)
    watch = client.watch()
    await watch.create(prefix)
    leader, revisions = await shared_cluster.leader(), []

    async def write():
        """Returns the member that answered, which must be the one that the probes describe."""
        header = (await client.put(prefix)).header
        revisions.append(header.revision)
        assert (await client.get(prefix)).header.member_id == header.member_id
        endpoint = (await endpoints(proxy))[relay.url]
        assert endpoint["member_id"] == f"{header.member_id:x}"
        assert endpoint["is_leader"] == (header.member_id == leader.id)
        return next(member for member in shared_cluster.members if member.id == header.member_id)

    # The backend in use goes silent, and then the next one refuses.
    used = [await write()]
    for fault in (relay.blackhole, relay.cut):
        fault(used[-1].url)
        await client.get(prefix)
        used.append(await write())
    assert len(set(used)) == 3
    assert [event.kv.mod_revision for event in await watch.events_until(revisions[-1])] == revisions


async def test_balancer_with_a_dead_backend_serves(shared_cluster, make_relay, make_proxy, connect, prefix):
    alive, dead, _ = shared_cluster.members
    relay = await make_relay([alive.url, dead.url], balance=True)
    relay.cut(dead.url)
    assert (await (await connect(await make_proxy(relay))).put(prefix)).header.member_id == alive.id


async def test_name_is_looked_up_again_when_its_connection_fails(shared_cluster, make_relay):
    """A test cannot change DNS, so the lookup is ours. Like gRPC's, it happens once for each link."""
    relay = await make_relay(shared_cluster)
    old, new, _ = shared_cluster.members
    name = parse_endpoint("http://localhost:2379")
    addresses, records = {name: relay.url_of(old.url)}, []

    def reached(member):
        described = [record.endpoints[0] for record in records if hasattr(record, "endpoints")]
        return (described[-1].state, described[-1].member_id) == ("serving", f"{member.id:x}")

    proxy = Proxy(
        Settings(endpoints=(name,)),
        lambda address: dial(parse_endpoint(addresses[address])),
        records.append,
        random.Random(0),
    )
    running = asyncio.create_task(proxy.run())
    try:
        await eventually(lambda: reached(old))
        addresses[name] = relay.url_of(new.url)
        relay.cut(old.url)
        await eventually(lambda: reached(new))
    finally:
        running.cancel()
        await asyncio.wait([running])
