"""Which listeners the proxy agrees to open, and who owns its socket."""

import os
import stat
from pathlib import Path

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.etcd.security.refusal import refusal

OVERRIDE = "--allow-unauthenticated-clients"


def socket_of(proxy):
    return Path(proxy.url.removeprefix("unix://"))


async def test_a_port_without_client_certificates_is_refused_before_an_mtls_etcd(authority):
    identity = authority.issue("proxy")
    etcd = (f"--endpoints=https://{HOST}:{free_port()}", *identity.client_flags)
    server_only = (f"--cert-file={identity.cert}", f"--key-file={identity.key}")

    assert OVERRIDE in await refusal(*etcd, f"--listen=http://{HOST}:{free_port()}")
    assert OVERRIDE in await refusal(*etcd, f"--listen=https://{HOST}:{free_port()}", *server_only)
    # The certificate flags protect only the first of these two.
    both = (f"--listen={scheme}://{HOST}:{free_port()}" for scheme in ("https", "http"))
    assert OVERRIDE in await refusal(*etcd, *both, *identity.server_flags)


async def test_a_port_without_client_certificates_is_refused_before_a_socket(tmp_path):
    for endpoints in (f"unix://{tmp_path}/etcd.sock", f"{HOST}:{free_port()},unix://{tmp_path}/etcd.sock"):
        said = await refusal(f"--endpoints={endpoints}")
        assert "open etcd's unix socket to every local user" in said
        assert OVERRIDE in said


async def test_a_port_without_client_certificates_is_refused_beyond_loopback():
    for host in ("0.0.0.0", "[::]"):
        assert OVERRIDE in await refusal(f"--listen=http://{host}:{free_port()}")


async def test_one_proxy_serves_on_every_kind_of_listener(
    shared_cluster, authority, make_proxy, connect, prefix
):
    plain, secure = (f"{scheme}://{HOST}:{free_port()}" for scheme in ("http", "https"))
    flags = (f"--listen={plain}", f"--listen={secure}", *authority.issue("proxy").server_flags)
    proxy = await make_proxy(shared_cluster, *flags, listen="unix")

    for url in (proxy.url, plain, secure):
        client = await connect(url, tls=authority.issue("caller").pem)
        await client.put(prefix + "key")

    assert (await client.kv(prefix + "key")).version == 3


async def test_the_socket_is_owner_only_whatever_the_umask(shared_cluster, make_proxy):
    umask = os.umask(0)
    try:
        proxy = await make_proxy(shared_cluster, listen="unix")
    finally:
        os.umask(umask)

    assert stat.S_IMODE(socket_of(proxy).stat().st_mode) == 0o600


async def test_a_second_proxy_cannot_take_a_live_socket(shared_cluster, make_proxy, connect):
    proxy = await make_proxy(shared_cluster, listen="unix")
    inode = socket_of(proxy).stat().st_ino

    assert str(socket_of(proxy)) in await refusal(f"--listen={proxy.url}")

    assert socket_of(proxy).stat().st_ino == inode
    assert (await (await connect(proxy)).get("key")).header.revision > 0


async def test_a_stale_socket_does_not_block_a_restart(shared_cluster, make_proxy, connect):
    proxy = await make_proxy(shared_cluster, listen="unix")
    await proxy.kill()
    assert socket_of(proxy).is_socket()

    await proxy.start()

    assert (await (await connect(proxy)).get("key")).header.revision > 0


async def test_a_file_at_the_sockets_path_is_left_alone(tmp_path):
    file = tmp_path / "notes"
    file.write_text("mine")

    assert str(file) in await refusal(f"--listen=unix://{file}")
    assert file.read_text() == "mine"
