"""Members with a low stream limit or hardened TLS. Over TLS, etcd serves gRPC from Go's net/http."""

import asyncio
import ssl

import pytest

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.metadata import MAX_BYTES
from tests.support import STEADY_LEADER, eventually, reaches
from tests.support.member import Tls

AES_128 = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"
AES_256 = "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"


@pytest.fixture
def recent_etcd(etcd_version):
    """The 3.4 that is tested has neither --max-concurrent-streams nor --tls-max-version."""
    return "3.5" if etcd_version < (3, 5) else None


@pytest.mark.parametrize("tls", [False, True], ids=["plaintext", "tls"])
async def test_members_stream_limit_is_not_shared_by_clients(
    make_cluster, make_proxy, connect, authority, recent_etcd, tls
):
    flags = ["--max-concurrent-streams=8", *STEADY_LEADER]
    cluster = await make_cluster(
        1, version=recent_etcd, flags=flags, tls=authority.cluster_tls() if tls else None
    )
    proxy = await make_proxy(cluster, *authority.issue("proxy").client_flags * tls, listen="unix")
    clients = [await connect(proxy) for _ in range(12)]
    watches = [client.watch() for client in clients for _ in range(2)]
    assert all(reply.created for reply in await asyncio.gather(*(watch.create("key") for watch in watches)))

    async def write(client):
        return [(await client.put("key")).header.revision for _ in range(10)]

    written = await asyncio.gather(*(write(client) for client in clients * 4))
    revisions = sorted(revision for each in written for revision in each)
    for watch in watches:
        assert [event.kv.mod_revision for event in await watch.events_until(revisions[-1])] == revisions


async def test_dead_connection_does_not_hide_behind_a_live_one(
    make_cluster, make_relay, make_proxy, connect, recent_etcd
):
    cluster = await make_cluster(1, version=recent_etcd, flags=["--max-concurrent-streams=8", *STEADY_LEADER])
    relay = await make_relay(cluster)
    client = await connect(await make_proxy(relay))
    watches, first = [client.watch() for _ in range(12)], relay.count(b"first")
    for number, watch in enumerate(watches):
        await watch.create("key" if number else "first")
    first.silence()
    revision = (await client.put("key")).header.revision
    for watch in watches[1:]:
        assert [event.kv.mod_revision for event in await watch.events_until(revision, 8)] == [revision]


async def test_tls_flags_decide_which_members_are_used(
    make_cluster, make_proxy, connect, authority, recent_etcd
):
    def issue(name):
        identity = authority.issue(name, ("127.0.0.1", "etcd.test"))
        return identity.cert, identity.key

    tls = Tls(issue, authority.issue("root").pem, authority.cert)
    flags = ["--tls-max-version=TLS1.2", f"--cipher-suites={AES_128}", *STEADY_LEADER]
    member = (await make_cluster(1, version=recent_etcd, tls=tls, flags=flags)).members[0]
    unnamed = member.url.replace("127.0.0.1", "localhost")
    identity = authority.issue("proxy").client_flags

    async def is_refused(url, flag, advice):
        proxy = await make_proxy([url], *identity, flag, listen="unix", ready=False)
        await eventually(lambda: advice in proxy.logs())
        await reaches(proxy, "endpoint_state", 1, state="down")

    await asyncio.gather(
        is_refused(member.url, "--tls-min-version=TLS1.3", "compare --tls-min-version"),
        is_refused(member.url, f"--cipher-suites={AES_256}", "--cipher-suites and --cert with what"),
        is_refused(member.url, "--tls-server-name=other.test", "not valid for 'other.test'"),
        is_refused(unnamed, "--tls-min-version=TLS1.2", "set --tls-server-name"),
    )
    flags = f"--cipher-suites={AES_256},{AES_128}", "--tls-server-name=etcd.test"
    client = await connect(await make_proxy([unnamed], *identity, *flags, listen="unix"))
    for number in range(6):
        await client.put(f"/list/{number}", bytes(1_000_000))
    assert [len(kv.value) for kv in (await client.get("/list/", prefix=True)).kvs] == [1_000_000] * 6
    # The most metadata that a client may send must not make Go's server close the shared connection.
    assert (await client.get("/list/0", metadata=[("large", "x" * (MAX_BYTES - 5))])).count == 1


async def test_tls_flags_decide_which_clients_are_served(make_cluster, make_proxy, connect, authority):
    cluster = await make_cluster(1, tls=authority.cluster_tls(), flags=STEADY_LEADER)
    identity = authority.issue("proxy")

    async def agreed(proxy, highest):
        context = ssl.create_default_context(cafile=identity.ca)
        context.load_cert_chain(identity.cert, identity.key)
        context.maximum_version = highest
        address = parse_endpoint(proxy.url)
        _, writer = await asyncio.open_connection(address.host, address.port, ssl=context)
        suite, version, _ = writer.get_extra_info("cipher")
        writer.transport.abort()
        return suite if version == "TLSv1.2" else version

    modern, narrow = await asyncio.gather(
        *(
            make_proxy(cluster, *identity.client_flags, *identity.server_flags, flag, listen="https")
            for flag in ("--tls-min-version=TLS1.3", f"--cipher-suites={AES_128}")
        )
    )
    with pytest.raises((ssl.SSLError, ConnectionError)):
        await agreed(modern, ssl.TLSVersion.TLSv1_2)
    assert await agreed(modern, ssl.TLSVersion.TLSv1_3) == "TLSv1.3"
    assert await agreed(narrow, ssl.TLSVersion.TLSv1_2) == "ECDHE-ECDSA-AES128-GCM-SHA256"
    for proxy in (modern, narrow):
        assert (await (await connect(proxy, tls=identity.pem)).put("key")).header.revision
