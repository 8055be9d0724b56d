"""Certificates and CA bundles that change under a running proxy."""

import asyncio
import contextlib
import datetime
import itertools
import shutil

import pytest
from cryptography import x509
from grpc.aio import AioRpcError

from etcd_retry_proxy._ports import Pem
from tests.etcd.security.commands import status
from tests.support import Authority, Etcd, reaches
from tests.support.certs import Identity
from tests.support.member import Tls
from tests.support.running import eventually


class InPlace:
    """Files that are overwritten one by one, as kubeadm does it."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.files = Identity(folder / "tls.crt", folder / "tls.key", folder / "ca.crt")

    def install(self, identity, *trusted):
        _write(self.folder, identity, trusted)


class SymlinkSwap(InPlace):
    """Files behind a link that is swapped in one step, as the kubelet does it with a Secret."""

    def __init__(self, folder):
        super().__init__(folder)
        self._versions = itertools.count()
        for name in ("tls.crt", "tls.key", "ca.crt"):
            (folder / name).symlink_to(f"..data/{name}")

    def install(self, identity, *trusted):
        number = next(self._versions)
        version = self.folder / f"..{number}"
        version.mkdir()
        _write(version, identity, trusted)
        (self.folder / "..next").symlink_to(version.name)
        (self.folder / "..next").replace(self.folder / "..data")
        if number:
            shutil.rmtree(self.folder / f"..{number - 1}")


def _write(folder, identity, trusted):
    (folder / "ca.crt").write_bytes(bundle(*trusted))
    shutil.copyfile(identity.cert, folder / "tls.crt")
    shutil.copyfile(identity.key, folder / "tls.key")


def bundle(*authorities):
    return b"".join(authority.cert.read_bytes() for authority in authorities)


def pem(identity, *trusted):
    return Pem(bundle(*trusted), identity.pem.cert, identity.pem.key)


def expiry(identity):
    return x509.load_pem_x509_certificate(identity.cert.read_bytes()).not_valid_after_utc.timestamp()


async def loaded(proxy, identity):
    async def check():
        for role in ("cert", "cert_file"):
            assert await proxy.metric("certificate_expiry_timestamp_seconds", role=role) == expiry(identity)
        return True

    await eventually(check)


async def is_served(proxy, tls):
    """Whether a new connection with `tls` works."""
    async with Etcd(proxy.url, tls=tls) as client:
        try:
            return bool(await client.get("key"))
        except AioRpcError:
            return False


@contextlib.asynccontextmanager
async def load(*calls):
    """Repeats each call until the block ends. One failure fails the test."""
    running = True

    async def repeat(call):
        while running:
            await call()
            await asyncio.sleep(0.005)
        await call()

    async with asyncio.TaskGroup() as group:
        for call in calls:
            group.create_task(repeat(call))
        yield
        running = False


@pytest.mark.parametrize("style", [InPlace, SymlinkSwap])
async def test_moving_to_a_new_authority_under_load_fails_no_call(
    style, tmp_path, make_cluster, make_proxy, connect
):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    at_etcd, at_proxy = InPlace(tmp_path / "etcd"), style(tmp_path / "proxy")
    at_etcd.install(old.issue("member"), old, new)
    first = old.issue("proxy")
    at_proxy.install(first, old)
    member_files = (at_etcd.files.cert, at_etcd.files.key)
    cluster = await make_cluster(
        1, tls=Tls(lambda _: member_files, pem(new.issue("root"), old, new), at_etcd.files.ca)
    )
    proxy = await make_proxy(
        cluster, *at_proxy.files.client_flags, *at_proxy.files.server_flags, listen="https"
    )
    old_caller, new_caller = pem(old.issue("caller"), old, new), pem(new.issue("caller"), old, new)
    client = await connect(proxy, tls=old_caller)
    watch = client.watch()
    start = (await watch.create("key")).header.revision
    assert not await is_served(proxy, new_caller)

    async def connect_anew():
        assert await is_served(proxy, old_caller)

    second = new.issue("proxy", lifetime=datetime.timedelta(days=90))
    async with load(lambda: client.get("key")):
        async with load(connect_anew, *[lambda: client.put("key")] * 4):
            at_proxy.install(first, old, new)
            await eventually(lambda: is_served(proxy, new_caller))
            at_proxy.install(second, old, new)
            await loaded(proxy, second)

        # Now nobody trusts the old authority, and every connection to etcd is made again.
        [member] = cluster.members
        await member.kill()
        at_etcd.install(new.issue("member"), new)
        member.start()
        at_proxy.install(second, new)

        async def old_caller_is_refused():
            return not await is_served(proxy, old_caller)

        await cluster.wait_healthy()
        await eventually(old_caller_is_refused)

    last = await (await connect(proxy, tls=pem(new.issue("caller"), new))).put("key")
    events = await watch.events_until(last.header.revision)
    assert [event.kv.mod_revision for event in events] == list(range(start + 1, last.header.revision + 1))


async def test_a_half_written_pair_is_logged_and_the_last_good_one_kept(
    tmp_path, authority, make_cluster, make_relay, make_proxy
):
    at_proxy = InPlace(tmp_path / "proxy")
    files, good = at_proxy.files, authority.issue("proxy")
    at_proxy.install(good, authority)
    relay = await make_relay(await make_cluster(1, tls=authority.cluster_tls()))
    proxy = await make_proxy(relay, *files.client_flags, *files.server_flags, listen="https")
    caller = authority.issue("caller").pem
    renewed = authority.issue("proxy", lifetime=datetime.timedelta(days=90))

    for file, text, roles in (
        (files.cert, renewed.cert.read_bytes(), ("cert", "cert_file")),
        (files.key, renewed.key.read_bytes()[:100], ("cert", "cert_file")),
        (files.ca, b"", ("cacert", "trusted_ca_file")),
    ):
        before = {role: await proxy.metric("certificate_reload_failures_total", role=role) for role in roles}
        file.write_bytes(text)

        async def noticed(before=before):
            return all(
                [
                    await proxy.metric("certificate_reload_failures_total", role=r) > n
                    for r, n in before.items()
                ]
            )

        await eventually(noticed)
        await eventually(lambda file=file: str(file) in proxy.logs())
        await loaded(proxy, good)
        relay.reset()
        assert await is_served(proxy, caller)
        assert not await is_served(proxy, authority.pem)

    at_proxy.install(renewed, authority)
    await loaded(proxy, renewed)
    relay.reset()
    assert await is_served(proxy, caller)


async def test_a_renewal_that_etcd_would_not_take_is_kept_out_until_it_would(
    tmp_path, authority, make_cluster, make_relay, make_proxy, connect
):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    root = await connect(cluster.members[0], tls=authority.issue("root").pem)
    await root.enable_auth(cluster)
    await root.add_user("proxy", "unused", {"/registry/": "readwrite"})
    at_proxy, good = SymlinkSwap(tmp_path / "proxy"), authority.issue("proxy")
    at_proxy.install(good, authority)
    relay = await make_relay(cluster)
    proxy = await make_proxy(relay, *at_proxy.files.client_flags, listen="unix")
    client = await connect(proxy)
    stranger = Authority(tmp_path, "stranger")
    renamed = authority.issue("renamed", lifetime=datetime.timedelta(days=90))

    for identity, trusted, role, cause in (
        (authority.issue("proxy", lifetime=datetime.timedelta(hours=-1)), authority, "cert", "expired at"),
        (stranger.issue("proxy"), authority, "cert", "where the old one works"),
        (good, stranger, "cacert", "ca.crt': it fails on"),
        (renamed, authority, "cert", "denies its common name"),
    ):
        at_proxy.install(identity, trusted)

        await eventually(lambda cause=cause: cause in proxy.logs())
        assert cause in await status(proxy)
        await reaches(proxy, "certificate_rejected", 1)
        assert await proxy.metric("certificate_rejected", role=role) == 1
        assert await proxy.metric("certificate_expiry_timestamp_seconds", role="cert") == expiry(good)
        relay.reset()
        await client.get("/registry/key")

    await root.add_user("renamed", "unused", {"/registry/": "readwrite"})
    await reaches(proxy, "certificate_expiry_timestamp_seconds", expiry(renamed), role="cert")
    assert "not reloaded" not in await status(proxy)


async def test_a_proxy_that_started_with_an_expired_certificate_says_so_and_takes_its_renewal(
    tmp_path, authority, make_cluster, make_proxy
):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    at_proxy = InPlace(tmp_path / "proxy")
    at_proxy.install(authority.issue("proxy", lifetime=datetime.timedelta(hours=-1)), authority)
    proxy = await make_proxy(cluster, *at_proxy.files.client_flags, listen="unix", ready=False)
    await eventually(lambda: f"--cert '{at_proxy.files.cert}' expired at" in proxy.logs())
    await reaches(proxy, "endpoint_state", 1, state="down")

    at_proxy.install(authority.issue("proxy"), authority)

    await proxy.wait_ready()
