"""Whose rights a call has, with etcd's auth on."""

import asyncio

import psutil
import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.support import Etcd, during_an_election, exceeds
from tests.support.cluster import Cluster
from tests.support.running import eventually
from tools import toolchain

ROOT_PASSWORD = "correct horse battery"
NO_LOGIN = "etcdserver: user name is empty"
DENIED = "etcdserver: permission denied"


async def add_users(cluster, tls=None):
    async with Etcd((await cluster.leader()).url, tls=tls) as admin:
        await admin.enable_auth(cluster, ROOT_PASSWORD)
        await admin.add_user("alice", "alice-password", {"/alice/": "readwrite"})
        await admin.add_user("bob", "bob-password", {"/bob/": "readwrite", "/alice/": "read"})


@pytest.fixture(scope="module")
async def guarded():
    async with Cluster(toolchain.path("etcd")) as cluster:
        await add_users(cluster)
        yield cluster


async def outcome(call):
    try:
        await call
    except AioRpcError as error:
        return error.details()
    return "ok"


async def may_watch(client, key):
    try:
        return not (await client.watch().create(key)).canceled
    except AioRpcError:
        return False


async def knows_the_leader(proxy, cluster):
    leader = await cluster.leader()
    await eventually(lambda: proxy.metric("endpoint_is_leader", endpoint=leader.url))


async def test_the_proxys_certificate_is_lent_only_on_the_socket_or_to_an_allowed_name(
    authority, make_cluster, make_proxy, connect
):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    root = authority.issue("root")
    await add_users(cluster, root.pem)
    secure, plain = (f"{scheme}://{HOST}:{free_port()}" for scheme in ("https", "http"))
    listeners = (f"--listen={secure}", f"--listen={plain}", "--allow-unauthenticated-clients")
    flags = (*root.client_flags, *root.server_flags, *listeners, "--allowed-cn=kube-apiserver")
    proxy = await make_proxy(cluster, *flags, listen="unix")

    for trusted in (await connect(proxy), await connect(secure, tls=authority.issue("kube-apiserver").pem)):
        assert await outcome(trusted.put("/secret", "kept")) == "ok"
        assert await may_watch(trusted, "/secret")

    alice = authority.issue("alice", hosts=("kube-apiserver",)).pem
    for other in (
        await connect(plain),
        await connect(secure, tls=alice),
        await connect(secure, tls=alice, metadata=[("token", "")]),
        await connect(secure, tls=alice, metadata=[("authorization", "")]),
        await connect(secure, tls=alice, metadata=[("token", "not.1")]),
    ):
        for call in (other.get("/secret"), other.put("/secret", "lost"), other.call("Auth/UserList")):
            assert await outcome(call) != "ok"
        assert not await may_watch(other, "/secret")

    await other.login("alice", "alice-password")
    assert await outcome(other.put("/alice/key")) == "ok"
    assert await outcome(other.get("/secret")) == DENIED
    assert (await trusted.kv("/secret")).value == b"kept"


async def test_two_users_keep_their_own_rights_across_a_failover(guarded, make_proxy, connect):
    proxy = await make_proxy(guarded, "--user=root", env={"ETCD_RETRY_PROXY_PASSWORD": ROOT_PASSWORD})
    alice, bob, nobody = [await connect(proxy) for _ in range(3)]
    await alice.login("alice", "alice-password")
    await bob.login("bob", "bob-password")
    # Reads and watches go to the first endpoint, so killing it moves everything.
    leader = await guarded.move_leader(guarded.members[0])
    await knows_the_leader(proxy, guarded)
    watch = bob.watch()
    assert not (await watch.create("/alice/key")).canceled

    async def check_rights():
        calls, expected = zip(
            (alice.put("/alice/key"), "ok"),
            (alice.get("/bob/key"), DENIED),
            (alice.put("/bob/key"), DENIED),
            (bob.put("/bob/key"), "ok"),
            (bob.get("/alice/key"), "ok"),
            (bob.put("/alice/key"), DENIED),
            (nobody.get("/alice/key"), NO_LOGIN),
            (nobody.put("/alice/key"), NO_LOGIN),
            strict=True,
        )
        assert tuple(await asyncio.gather(*map(outcome, calls))) == expected

    await check_rights()
    absorbed = await proxy.metric("absorbed_total")
    await during_an_election(guarded, proxy, check_rights)

    await exceeds(proxy, "absorbed_total", absorbed)
    events = await watch.events_until((await alice.put("/alice/key")).header.revision)
    assert [event.kv.version for event in events] == [1, 2, 3]
    assert not await may_watch(alice, "/bob/key")
    assert not await may_watch(nobody, "/bob/key")
    leader.start()
    await guarded.wait_healthy()


async def test_a_retry_carries_its_callers_token(guarded, make_relay, make_proxy, connect):
    relay = await make_relay(guarded)
    proxy = await make_proxy(relay, "--user=root", env={"ETCD_RETRY_PROXY_PASSWORD": ROOT_PASSWORD})
    alice, nobody = await connect(proxy), await connect(proxy)
    await alice.login("alice", "alice-password")

    for caller, key, expected in (
        (alice, "/alice/a", "ok"),
        (alice, "/bob/b", DENIED),
        (nobody, "/c", NO_LOGIN),
    ):
        trap = relay.drop_request(key.encode())
        assert await outcome(caller.get(key)) == expected
        assert trap.hits == 2


async def test_the_password_comes_from_a_file_and_no_secret_is_shown(guarded, tmp_path, make_proxy, connect):
    file = tmp_path / "password"
    file.write_bytes(f"{ROOT_PASSWORD}\r\n".encode())
    proxy = await make_proxy(guarded, "--user=root", f"--password-file={file}", "--log-level=debug")
    await knows_the_leader(proxy, guarded)
    alice = await connect(proxy)
    token = await alice.login("alice", "alice-password")
    await alice.put("/alice/private-key", "private-value")
    assert await outcome(alice.put("/bob/private-key", "private-value")) == DENIED

    pages = [(await proxy.get(path))[1] for path in ("/metrics", "/status", "/readyz")]
    shown = "".join([proxy.logs(), *pages, *psutil.Process(proxy.process.pid).cmdline()])
    assert "log in" not in proxy.logs()
    for secret in (ROOT_PASSWORD, "alice-password", token, "private-key", "private-value"):
        assert secret not in shown


async def test_a_proxy_with_no_credentials_still_serves_and_says_once_what_it_lacks(
    guarded, make_proxy, connect
):
    proxy = await make_proxy(guarded)
    bob = await connect(proxy)
    await bob.login("bob", "bob-password")
    await bob.put("/bob/blind")

    leader = await guarded.leader()
    await leader.kill()
    await eventually(lambda: proxy.metric("endpoint_state", endpoint=leader.url, state="down"))

    assert (await bob.kv("/bob/blind")).version == 1
    await bob.put("/bob/blind")
    assert (await bob.kv("/bob/blind")).version == 2
    leader.start()
    await guarded.wait_healthy()
    # Older releases tell anyone who leads, and then the proxy lacks nothing.
    blind = await outcome((await connect(leader)).status()) != "ok"
    assert proxy.logs().count("--user") == int(blind)


async def test_a_wrong_password_is_reported_and_callers_are_still_served(guarded, make_proxy, connect):
    proxy = await make_proxy(guarded, "--user=root", env={"ETCD_RETRY_PROXY_PASSWORD": "mistyped"})
    bob = await connect(proxy)
    await bob.login("bob", "bob-password")

    assert await outcome(bob.put("/bob/key")) == "ok"
    await eventually(lambda: "authentication failed" in proxy.logs())
    assert "mistyped" not in proxy.logs()
