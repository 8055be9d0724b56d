"""Revocation lists, passwords and unusable certificates that change under a running proxy."""

import signal

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from etcd_retry_proxy._lab.process import LocalError
from tests.etcd.security.commands import check
from tests.etcd.security.test_rotation import InPlace, expiry, is_served
from tests.support import eventually, exceeds, reaches
from tests.support.etcd import encode
from tests.support.tuned import tuned


async def test_a_caller_that_etcd_has_revoked_is_refused_by_the_proxy_too(
    tmp_path, authority, make_cluster, make_proxy
):
    first, second, identity = (authority.issue(name) for name in ("first", "second", "proxy"))
    revoked = tmp_path / "revoked.crl"
    revoked.write_bytes(authority.revocation_list(first))
    flag = f"--client-crl-file={revoked}"
    cluster = await make_cluster(1, tls=authority.cluster_tls(), flags=[flag])
    flags = (*identity.client_flags, *identity.server_flags, flag)
    # Only SIGHUP makes this proxy read its files.
    proxy = await make_proxy(cluster, *flags, listen="https", program=tuned(certificate_poll=3600))

    async def served(server):
        return [await is_served(server, caller.pem) for caller in (first, second)]

    assert await served(proxy) == await served(cluster.members[0]) == [False, True]
    assert "has been revoked" in proxy.logs()

    revoked.write_bytes(b"")
    proxy.process.signal(signal.SIGHUP)
    await reaches(proxy, "certificate_rejected", 1, role="client_crl_file")
    assert await served(proxy) == [False, True]

    revoked.write_bytes(authority.revocation_list(second, encoding=Encoding.PEM))
    proxy.process.signal(signal.SIGHUP)
    await reaches(proxy, "certificate_rejected", 0, role="client_crl_file")
    assert await served(proxy) == [True, False]


@pytest.mark.parametrize("transport", ["native", "grpcio"])
async def test_a_renewal_that_could_serve_nobody_is_kept_out(
    transport, tmp_path, authority, shared_cluster, make_proxy
):
    at_proxy, good = InPlace(tmp_path / "proxy"), authority.issue("proxy")
    at_proxy.install(good, authority)
    flags = (*at_proxy.files.server_flags, f"--transport={transport}")
    proxy = await make_proxy(shared_cluster, *flags, listen="https")
    key = (
        rsa.generate_private_key(65537, 1024)
        if transport == "native"
        else ec.generate_private_key(ec.SECP256K1())
    )

    at_proxy.install(authority.issue("proxy", key=key), authority)

    await eventually(lambda: "cannot serve with it" in proxy.logs())
    assert await proxy.metric("certificate_rejected", role="cert_file") == 1
    assert await proxy.metric("certificate_expiry_timestamp_seconds", role="cert_file") == expiry(good)
    assert await is_served(proxy, good.pem)
    # Nor would a new proxy start with it.
    with pytest.raises(LocalError, match=r"(?s)exit code 1.*cannot serve with it"):
        await proxy.restart(kill=True)
    flags += (f"--listen={proxy.url}",)
    assert "cannot serve with it" in (await check(f"--endpoints={shared_cluster.endpoints}", *flags)).problem


async def test_writes_are_settled_through_a_change_of_the_proxys_password(
    tmp_path, make_cluster, make_relay, make_proxy, connect
):
    cluster = await make_cluster(1)
    root, relay = await connect(cluster.members[0]), await make_relay(cluster)
    await root.enable_auth(cluster)
    await root.add_user("proxy", "old", {"": "readwrite"})
    (file := tmp_path / "password").write_text("old\n")
    proxy = await make_proxy(relay, "--exactly-once", "--user=proxy", f"--password-file={file}")
    client = await connect(proxy)
    await client.login("root", "root-password")

    async def settles(key):
        await exceeds(proxy, "receipt_slots", 0)
        trap = relay.lose_reply(key.encode())
        await client.put(key)
        assert trap.has_sprung
        assert (await client.kv(key)).version == 1

    # Setting a password, even the same one, ends the user's tokens. Here the file is ahead of etcd.
    file.write_text("new\r\n")
    await root.call("Auth/UserChangePassword", encode("proxy", "old"))
    await settles("file-first")
    await root.call("Auth/UserChangePassword", encode("proxy", "new"))
    await settles("both-changed")

    file.unlink()
    proxy.process.signal(signal.SIGHUP)
    await eventually(lambda: "password not reloaded" in proxy.logs())
    await root.call("Auth/UserChangePassword", encode("proxy", "new"))
    await settles("file-gone")
