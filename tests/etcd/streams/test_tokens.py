"""A token is honoured, on calls and on streams, wherever one connection to one member would honour it."""

import asyncio
import contextlib
import secrets
from typing import NamedTuple

import grpc
import pytest

from etcd_retry_proxy._core.versions import SOUND_PROGRESS, has, parse_version
from tests.support import STEADY_LEADER, Etcd, compare_mod, eventually, put_op, reaches
from tests.support.cluster import Cluster
from tests.support.etcd import encode
from tests.support.member import Member
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tools import toolchain

PASSWORD = "password"
INVALID_TOKEN = "etcdserver: invalid auth token"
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
async def guarded(*token_flags, follower_only=False):
    flags = [*STEADY_LEADER, "--bcrypt-cost=4", *token_flags]
    async with Cluster(toolchain.path("etcd"), flags=flags) as cluster:
        leader, followers = await cluster.leader(), await cluster.followers()
        urls = [followers[0].url] if follower_only else [followers[0].url, leader.url]
        async with Etcd(leader.url) as admin, Relay(urls) as relay:
            await admin.enable_auth(cluster, PASSWORD)
            await admin.add_user("app", PASSWORD, {"/": "readwrite"})
            env = {"ETCD_RETRY_PROXY_PASSWORD": PASSWORD}
            async with Proxy(relay.endpoints, "--user=root", env=env) as proxy:
                yield Guarded(followers[0], leader, relay, proxy, admin)


@pytest.fixture(scope="module")
async def simple():
    async with guarded(f"--auth-token-ttl={TOKEN_SECONDS}") as rig:
        yield rig


def jwt_flag(folder, seconds):
    (folder / "key").write_text(secrets.token_hex())
    return f"--auth-token=jwt,priv-key={folder / 'key'},sign-method=HS256,ttl={seconds}s"


@pytest.fixture(scope="module")
async def jwt(tmp_path_factory):
    async with guarded(jwt_flag(tmp_path_factory.mktemp("jwt"), TOKEN_SECONDS)) as rig:
        yield rig


@pytest.fixture
async def lasting_jwt(start, tmp_path):
    return await start(guarded(jwt_flag(tmp_path, 600)))


@pytest.fixture(params=["simple", "jwt"])
def either(request, simple, jwt):
    return {"simple": simple, "jwt": jwt}[request.param]


async def logged_in(rig, connect):
    """A client of the proxy and one of the leader, with the same token."""
    await reaches(rig.proxy, "usable_members", 2)
    direct = await connect(rig.leader)
    await direct.login("app", PASSWORD)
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


async def every_kind_of_call(client, prefix):
    """Each result is checked, and each write must have applied once."""
    await client.put(prefix, "put")
    assert (await client.kv(prefix, serializable=True)).value == b"put"
    guard = compare_mod(prefix, (await client.kv(prefix)).mod_revision)
    assert (await client.txn([guard], [put_op(prefix, "updated")])).succeeded
    assert (await client.kv(prefix)).version == 2
    assert (await client.delete(prefix)).deleted == 1
    lease = await client.grant(60)
    assert prefix.encode() in await client.call("/v3lockpb.Lock/Lock", encode(prefix, lease))
    await client.revoke(lease)


async def test_a_token_that_lives_on_one_member_alone_serves_every_call(simple, make_proxy, connect, prefix):
    env = {"ETCD_RETRY_PROXY_PASSWORD": PASSWORD}
    with_receipts = await make_proxy(simple.relay, "--user=root", "--exactly-once", env=env)
    (writer, at_leader), (reader, _) = await logged_in(simple, connect), await logged_in(simple, connect)
    at_follower = await connect(simple.follower, metadata=reader.metadata)
    clients = [writer, reader, *[await connect(with_receipts, metadata=c.metadata) for c in (writer, reader)]]
    async with in_steady_use(at_leader, at_follower):
        for member, client in ((simple.follower, writer), (simple.leader, reader)):
            with pytest.raises(grpc.aio.AioRpcError, match=INVALID_TOKEN):
                await (await connect(member, metadata=client.metadata)).get(prefix)
        for number, client in enumerate(clients):
            await every_kind_of_call(client, f"{prefix}{number}")


async def test_calls_with_an_expired_token_get_etcds_refusal(either, connect, prefix):
    client, _ = await logged_in(either, connect)
    await client.put(prefix, "in time")
    await asyncio.sleep(EXPIRED_SECONDS)
    for call in (client.get, client.put):
        with pytest.raises(grpc.aio.AioRpcError) as refused:
            await call(prefix)
        assert (refused.value.code(), refused.value.details()) == (
            grpc.StatusCode.UNAUTHENTICATED,
            INVALID_TOKEN,
        )
    await client.login("app", PASSWORD)
    assert (await client.kv(prefix)).value == b"in time"


async def test_a_jwt_resumes_a_watch_on_another_member(lasting_jwt, connect, prefix):
    client, direct = await logged_in(lasting_jwt, connect)
    await every_kind_of_call(client, f"{prefix}calls")
    stream = client.watch()
    assert not (await stream.create(prefix)).canceled
    lasting_jwt.relay.cut(lasting_jwt.follower.url)
    revision = (await direct.put(prefix)).header.revision
    assert [event.kv.mod_revision for event in await stream.events_until(revision)] == [revision]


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
async def lagging(rig, usable=1, log_in=True):
    """The follower misses what the body does, and gets the body's requests as it begins to catch up.

    On a busy machine this takes seconds. So the rig needs tokens that last, and no other member to go to.
    """
    await reaches(rig.proxy, "usable_members", usable)
    rig.admin.metadata = ()
    if log_in:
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


@pytest.mark.parametrize("kind", ["simple", "jwt"])
async def test_a_watch_right_after_a_grant_and_a_login_is_accepted(kind, start, connect, prefix, tmp_path):
    flags = [jwt_flag(tmp_path, 600)] if kind == "jwt" else []
    rig = await start(guarded(*flags, follower_only=True))
    async with lagging(rig):
        await rig.admin.add_user("newcomer", PASSWORD, {prefix: "read"})
        direct = await connect(rig.leader)
        await direct.login("newcomer", PASSWORD)
        client = await connect(rig.proxy, metadata=direct.metadata)
        reply = await reply_to_a_create(rig, client.watch(), prefix)
    assert (reply.created, reply.cancel_reason) == (True, "")


async def test_a_watch_right_after_its_rights_were_revoked_is_refused(start, connect, prefix):
    rig = await start(guarded(follower_only=True))
    await rig.admin.add_user("leaver", PASSWORD, {prefix: "read"})
    client = await connect(rig.proxy)
    await client.login("leaver", PASSWORD)
    stream = client.watch()
    assert not (await stream.create(f"{prefix}before")).canceled
    async with lagging(rig):
        await rig.admin.call("Auth/UserRevokeRole", encode("leaver", "leaver"))
        reply = await reply_to_a_create(rig, stream, f"{prefix}after")
    assert reply.cancel_reason.endswith("etcdserver: permission denied")


async def test_a_revoked_token_works_on_no_member_that_lags(start, connect, prefix):
    rig = await start(guarded())
    await rig.admin.call("Auth/UserGrantRole", encode("app", "root"))
    client, _ = await logged_in(rig, connect)
    async with lagging(rig, usable=2):
        await rig.admin.call("Auth/UserChangePassword", encode("app", "another"))
        calls = asyncio.gather(
            client.get(prefix, serializable=True),
            client.put(prefix),
            client.call("Auth/UserAdd", encode("intruder", PASSWORD)),
            client.call("Maintenance/HashKV"),
            client.keepalive().renew(await rig.admin.grant(60)),
            return_exceptions=True,
        )
        await asyncio.sleep(0.1)  # Long enough to reach the follower, and too short for it to be ejected.
    *unary, renewal = await calls
    # In etcd 3.4, HashKV's refusal has another prefix.
    refusals = [getattr(result, "details", lambda: "served")().rpartition(": ")[2] for result in unary]
    assert refusals == ["invalid auth token"] * 4
    assert isinstance(renewal, grpc.aio.AioRpcError) or not await checks_renewals(rig.leader)


async def checks_renewals(member):
    version = parse_version((await member.status()).version)
    return has(version, ((3, 4, 42), (3, 5, 28), (3, 6, 9)))


async def test_an_anonymous_watch_right_after_auth_was_enabled_is_refused(start, connect, prefix):
    rig = await start(guarded(follower_only=True))
    await rig.admin.call("Auth/AuthDisable")
    stream = (await connect(rig.proxy)).watch()
    assert not (await stream.create(f"{prefix}before")).canceled
    async with lagging(rig, log_in=False):
        await rig.admin.call("Auth/AuthEnable")
        reply = await reply_to_a_create(rig, stream, f"{prefix}after")
    assert reply.canceled


async def test_a_renewal_with_no_login_or_a_bad_token_gets_etcds_own_answer(simple, connect):
    async def outcome(to, metadata):
        try:
            return await (await connect(to)).keepalive(metadata=metadata).renew(lease)
        except grpc.aio.AioRpcError as error:
            return error.code(), error.details()

    lease = await (await logged_in(simple, connect))[1].grant(60)
    for metadata in ((), [("token", "unknown.1")]):
        assert await outcome(simple.proxy, metadata) == await outcome(simple.leader, metadata)


async def test_a_quiet_watch_survives_compaction_though_auth_hides_the_version(simple, make_proxy, connect):
    client, direct = await connect(await make_proxy(simple.relay)), await connect(simple.leader)
    await client.login("root", PASSWORD)
    direct.metadata = client.metadata
    sound = has(parse_version((await direct.status()).version), SOUND_PROGRESS)
    stream = client.watch()
    await stream.create("/quiet")
    for _ in range(3):
        revision = (await client.put("/busy")).header.revision
    await stream.request_progress()
    assert (await stream.receive()).header.revision >= revision
    await direct.compact(revision)
    simple.relay.reset()
    await direct.put("/quiet")
    assert (await stream.receive()).canceled != sound


async def test_a_watch_that_is_older_than_its_token_outlasts_a_pause_of_its_member(jwt, connect, prefix):
    client, _ = await logged_in(jwt, connect)
    stream = client.watch()
    assert not (await stream.create(prefix)).canceled
    await asyncio.sleep(EXPIRED_SECONDS)
    asked = jwt.relay.count(prefix.encode())
    jwt.follower.freeze()
    try:
        await eventually(lambda: asked.hits)
    finally:
        jwt.follower.thaw()
    await jwt.admin.login("root", PASSWORD)
    assert await stream.events_until((await jwt.admin.put(prefix)).header.revision)
