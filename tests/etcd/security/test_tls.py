"""TLS toward etcd and toward clients."""

import datetime
from typing import NamedTuple

import grpc
import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._ports import Pem
from tests.support import Authority, reaches
from tests.support.cluster import Cluster
from tests.support.member import Tls
from tests.support.running import eventually
from tools import toolchain

OWN_NAME = {"m0": "127.0.0.2", "m1": "127.0.0.3", "m2": "127.0.0.4"}


class _EveryName(Cluster):
    """Each member answers at all three names, but has a certificate only for its own."""

    async def new_member(self, *flags):
        member = await super().new_member(*flags)
        urls = [member.url, *(at(member, name) for name in OWN_NAME.values())]
        member.flags.append(f"--listen-client-urls={','.join(urls)}")
        return member


class Secured(NamedTuple):
    cluster: Cluster
    authority: Authority


def at(member, name):
    return f"https://{name}:{member.port}"


@pytest.fixture(scope="module")
async def secured(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("tls"))

    def issue(name):
        identity = authority.issue(name, ("127.0.0.1", OWN_NAME[name]))
        return identity.cert, identity.key

    tls = Tls(issue, authority.issue("root").pem, authority.cert)
    async with _EveryName(toolchain.path("etcd"), tls=tls) as cluster:
        yield Secured(cluster, authority)


async def test_each_member_is_checked_against_its_own_name(secured, make_proxy, connect):
    urls = [at(member, OWN_NAME[member.name]) for member in secured.cluster.members]
    proxy = await make_proxy(urls, *secured.authority.issue("proxy").client_flags, listen="unix")
    client = await connect(proxy)
    await reaches(proxy, "usable_members", 3)

    for member, url in zip(secured.cluster.members, urls, strict=True):
        await secured.cluster.move_leader(member)
        await eventually(lambda url=url: proxy.metric("endpoint_is_leader", endpoint=url))
        assert (await client.put("key")).header.member_id == member.id


async def test_a_member_with_another_members_name_gets_no_call(secured, make_proxy, connect):
    m0, m1, m2 = secured.cluster.members
    wrong = at(m0, OWN_NAME["m1"])
    urls = [wrong, at(m1, OWN_NAME["m1"]), at(m2, OWN_NAME["m2"])]
    await secured.cluster.move_leader(m0)
    proxy = await make_proxy(urls, *secured.authority.issue("proxy").client_flags, listen="unix")
    client = await connect(proxy)

    assert (await client.put("key")).header.member_id in (m1.id, m2.id)
    assert (await client.get("key")).header.member_id in (m1.id, m2.id)
    assert await proxy.metric("endpoint_state", endpoint=wrong, state="down") == 1
    [line] = [line for line in proxy.logs().splitlines() if wrong in line and "down" in line]
    assert f"certificate is not valid for '{OWN_NAME['m1']}'" in line


async def test_members_of_another_authority_are_not_used(secured, authority, make_proxy, connect):
    identity = secured.authority.issue("proxy")
    flags = (f"--cacert={authority.cert}", f"--cert={identity.cert}", f"--key={identity.key}")
    proxy = await make_proxy(secured.cluster, *flags, "--retry-window=300ms", listen="unix", ready=False)

    await reaches(proxy, "endpoint_state", 3, state="down")
    with pytest.raises(AioRpcError) as refused:
        await (await connect(proxy)).get("key", timeout=None)
    assert refused.value.code() is grpc.StatusCode.UNAVAILABLE
    assert "certificate is not signed by a CA in" in proxy.logs()


async def test_only_a_caller_with_a_good_certificate_is_served(
    secured, authority, make_proxy, connect, prefix
):
    identity = secured.authority.issue("proxy")
    proxy = await make_proxy(secured.cluster, *identity.client_flags, *identity.server_flags, listen="https")
    stranger = authority.issue("client").pem
    expired = secured.authority.issue("client", lifetime=datetime.timedelta(hours=-1))
    callers = {
        "plaintext": await connect(proxy.url.replace("https", "http")),
        "no certificate": await connect(proxy, tls=secured.authority.pem),
        "another authority": await connect(proxy, tls=Pem(identity.pem.ca, stranger.cert, stranger.key)),
        "expired": await connect(proxy, tls=expired.pem),
    }

    for name, caller in callers.items():
        with pytest.raises(AioRpcError) as refused:
            await caller.put(prefix + name)
        assert refused.value.code() is grpc.StatusCode.UNAVAILABLE, name

    good = await connect(proxy, tls=secured.authority.issue("client").pem)
    await good.put(prefix + "good")
    assert [kv.key for kv in (await good.get(prefix, prefix=True)).kvs] == [f"{prefix}good".encode()]


async def test_an_open_listener_before_mtls_works_once_it_is_allowed(secured, make_proxy, connect):
    flags = (*secured.authority.issue("proxy").client_flags, "--allow-unauthenticated-clients")
    client = await connect(await make_proxy(secured.cluster, *flags))

    assert (await client.put("key")).header.revision > 0
