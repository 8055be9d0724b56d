"""A stream's token is honoured wherever one connection to one member would honour it."""

import asyncio
import contextlib
import secrets
from typing import NamedTuple

import grpc
import pytest

from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.member import Member
from etcd_retry_proxy._lab.proxy import Proxy
from etcd_retry_proxy._lab.relay import Relay
from tests.support import STEADY_LEADER, Etcd, eventually, reaches
from tests.support.etcd import encode
from tools import toolchain

PASSWORD = "password"
TOKEN_SECONDS = 2
EXPIRED_SECONDS = TOKEN_SECONDS + 1.5
"""etcd looks for expired tokens once a second. A test cannot ask, since any use prolongs a simple token."""


class Guarded(NamedTuple):
    follower: Member
    """Listed first, so watches go to it."""
    leader: Member
    relay: Relay
    proxy: Proxy
    admin: Etcd


@contextlib.asynccontextmanager
async def guarded(*token_flags):
    flags = [*STEADY_LEADER, "--bcrypt-cost=4", *token_flags]
    async with Cluster(toolchain.path("etcd"), flags=flags) as cluster:
        leader, followers = await cluster.leader(), await cluster.followers()
        async with Etcd(leader.url) as admin, Relay([followers[0].url, leader.url]) as relay:
            await admin.add_user("app", PASSWORD, {"/": "readwrite"})
            await admin.enable_auth(cluster, PASSWORD)
            env = {"ETCD_RETRY_PROXY_PASSWORD": PASSWORD}
            async with Proxy(relay.endpoints, "--user=root", env=env) as proxy:
                yield Guarded(followers[0], leader, relay, proxy, admin)


@pytest.fixture(scope="module")
async def simple():
    async with guarded(f"--auth-token-ttl={TOKEN_SECONDS}") as rig:
        yield rig


@pytest.fixture(scope="module")
async def jwt(tmp_path_factory):
    key = tmp_path_factory.mktemp("jwt") / "key"
    key.write_text(secrets.token_hex())
    async with guarded(f"--auth-token=jwt,priv-key={key},sign-method=HS256,ttl={TOKEN_SECONDS}s") as rig:
        yield rig


@pytest.fixture(params=["simple", "jwt"])
def either(request, simple, jwt):
    return {"simple": simple, "jwt": jwt}[request.param]


async def logged_in(rig, connect, name="app"):
    """A client of the proxy and one of the leader, with the same token."""
    await reaches(rig.proxy, "usable_members", 2)
    direct = await connect(rig.leader)
    await direct.login(name, PASSWORD)
    return await connect(rig.proxy, metadata=direct.metadata), direct


@contextlib.asynccontextmanager
async def in_steady_use(*clients):
    """Keep each client's token in use. The body begins once it has expired on every other member."""

    async def use():
        while True:
            for client in clients:
                await client.get("/in-use")
            await asyncio.sleep(0.2)

    using = asyncio.create_task(use())
    try:
        await asyncio.sleep(EXPIRED_SECONDS)
        yield
    finally:
        using.cancel()


async def test_a_token_that_lives_on_one_member_alone_opens_and_resumes_streams(simple, connect, prefix):
    client, direct = await logged_in(simple, connect)
    other, at_leader = await logged_in(simple, connect)
    at_follower = await connect(simple.follower, metadata=other.metadata)
    lease = await at_leader.grant(60)
    extended, resumed = client.watch(), client.watch()
    for stream in (extended, resumed):
        assert not (await stream.create(prefix)).canceled

    async with in_steady_use(direct, at_follower):
        new = client.watch()
        assert not (await new.create(prefix)).canceled
        assert not (await extended.create(f"{prefix}another")).canceled
        assert await other.keepalive().renew(lease) == 60
        simple.relay.reset(simple.follower.url)
        revision = (await direct.put(prefix)).header.revision
        for stream in (new, extended, resumed):
            assert [event.kv.mod_revision for event in await stream.events_until(revision)] == [revision]


async def test_an_expired_token_is_refused_as_etcd_refuses_it_and_older_watches_go_on(
    either, connect, prefix
):
    streams = [etcd.watch() for etcd in await logged_in(either, connect)]
    for stream in streams:
        assert not (await stream.create(prefix)).canceled
    await asyncio.sleep(EXPIRED_SECONDS)

    ours, etcds = [await stream.create(prefix) for stream in streams]
    assert ours.canceled
    assert (ours.watch_id, ours.cancel_reason) == (etcds.watch_id, etcds.cancel_reason)
    await either.admin.login("root", PASSWORD)
    assert await streams[0].events_until((await either.admin.put(prefix)).header.revision)

    # No member would resume the watch, so the client must log in again and resume it.
    either.relay.reset()
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        await streams[0].receive()
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE


@contextlib.asynccontextmanager
async def lagging(rig):
    """The follower misses what the body does, and gets the body's requests as it begins to catch up."""
    await reaches(rig.proxy, "usable_members", 2)
    await rig.admin.login("root", PASSWORD)
    rig.follower.freeze()
    try:
        for _ in range(4):
            await rig.admin.put("/backlog", bytes(1 << 20))
        yield
    finally:
        rig.follower.thaw()


async def reply_to_a_create(rig, stream, key):
    """Ask for a watch from a given revision, and thaw the follower once the request is on its way."""
    sent = rig.relay.count(key.encode())
    creating = asyncio.create_task(stream.create(key, start_revision=1))
    with contextlib.suppress(AssertionError):  # It may rightly be waiting in the proxy.
        await eventually(lambda: sent.hits, 0.1, interval=0.01)
    rig.follower.thaw()
    return await creating


async def test_a_watch_right_after_a_grant_and_a_login_is_accepted(either, connect, prefix):
    async with lagging(either):
        await either.admin.add_user("newcomer", PASSWORD, {prefix: "read"})
        direct = await connect(either.leader)
        await direct.login("newcomer", PASSWORD)
        client = await connect(either.proxy, metadata=direct.metadata)
        reply = await reply_to_a_create(either, client.watch(), prefix)
    assert (reply.created, reply.cancel_reason) == (True, "")


async def test_a_watch_right_after_its_rights_were_revoked_is_refused(simple, connect, prefix):
    await simple.admin.login("root", PASSWORD)
    await simple.admin.add_user("leaver", PASSWORD, {prefix: "read"})
    client, _ = await logged_in(simple, connect, "leaver")
    stream = client.watch()
    assert not (await stream.create(f"{prefix}before")).canceled
    async with lagging(simple):
        await simple.admin.call("Auth/UserRevokeRole", encode("leaver", "leaver"))
        reply = await reply_to_a_create(simple, stream, f"{prefix}after")
    assert reply.cancel_reason.endswith("etcdserver: permission denied")
