"""The ways in and out that docs/kubeadm.md describes."""

import shutil
import stat

import yaml

from tests.node import guide, images
from tests.node.machine import CONFIG, MANIFEST, PATCHES, PKI, SIDECAR, address_of
from tests.support.running import eventually

SOCKET = "--etcd-servers=unix:///run/etcd-retry-proxy/etcd.sock\n"


async def assert_writes_pass_the_sidecar(node, load):
    await load.progress()
    before = await node.metric("calls_total", method="KV/Txn")
    await load.progress()
    assert await node.metric("calls_total", method="KV/Txn") > before
    assert await node.metric("receipt_slots") > 0
    assert (await guide.follow(node, guide.NO_BYPASS)).stdout == SOCKET


async def assert_the_check_fails(node):
    check = await guide.follow(node, guide.CHECK.replace("2m", "5s"), check=False)
    assert check.returncode == 1
    assert "no proxy's status" in check.stdout
    assert "FAILED" in check.stderr


async def assert_mistakes_are_named(node):
    write = 'kubeadm-patches --image "$IMAGE"'
    check = f"check --cert {PKI}/apiserver-etcd-client.crt --key {PKI}/apiserver-etcd-client.key"
    check += " --listen unix:///tmp/etcd.sock"
    for mistake, words in (
        (f"{write} --endpoints http://{node.address}:2379", "would not start"),
        (f"{write} --metrics-listen 0.0.0.0:6443", "needed by both"),
        (f"{check} --cacert {PKI}/ca.crt --endpoints https://127.0.0.1:2379", "--cacert"),
        (f"{check} --cacert {PKI}/etcd/ca.crt --endpoints https://{node.address}:2380", "peer"),
    ):
        done = await guide.follow(node, f"etcd-retry-proxy {mistake}", check=False)
        said = [line for line in (done.stdout + done.stderr).splitlines() if not line.startswith("ok")]
        print(mistake, *said, sep="\n  ")
        assert done.returncode == 1
        assert any(words in line for line in said)
    assert not node.file(PATCHES).exists()


async def assert_goes_direct(node, load):
    await eventually(lambda: not node.pids(SIDECAR), 120)
    await load.progress(180)
    bypass = await guide.follow(node, guide.NO_BYPASS, check=False)
    assert bypass.returncode == 1
    assert bypass.stdout.startswith("--etcd-servers=https://127.0.0.1:2379\n")


async def test_one_folder_written_before_init_serves_the_first_node_and_one_that_joins(make_node, users):
    first = await make_node(1)
    first.configure(patched=True)
    await guide.follow(first, guide.INIT, nodes=f"{address_of(1)},{address_of(2)}")

    async with await users(first) as load:
        await assert_writes_pass_the_sidecar(first, load)
        second = await make_node(2)
        shutil.copytree(first.file(PATCHES), second.file(PATCHES))
        key = (await first.sh("kubeadm certs certificate-key")).stdout.strip()
        first.configure(patched=True, certificate_key=key)
        await first.sh(f"kubeadm init phase upload-certs --upload-certs --config {CONFIG}")
        join = await first.sh(f"kubeadm token create --print-join-command --certificate-key {key}")
        await second.sh(f"{join.stdout.strip()} --patches {PATCHES} {second.PREFLIGHT_FLAG}")

        for node in (second, first):
            await guide.follow(node, guide.CHECK)
        async with await users(second) as other_load:
            await assert_writes_pass_the_sidecar(second, other_load)

    assert not other_load.report.errors, other_load.report
    for node in (first, second):
        # Each lists three endpoints, of which two are its own member.
        assert await node.metric("usable_members") == 2


async def test_the_sidecar_is_added_to_a_running_node_and_removed_again(stock_node, users):
    node = stock_node
    stock = node.file(MANIFEST).read_text()
    await assert_mistakes_are_named(node)

    async with await users(node) as load:
        await guide.follow(node, guide.WRITE_PATCHES)
        # As when kubeadm is run without the patches: the API is ready, but has no sidecar.
        await assert_the_check_fails(node)
        status = await guide.follow(node, guide.APPLY, guide.CHECK, guide.STATUS)
        assert status.stdout.startswith("ready")
        await assert_writes_pass_the_sidecar(node, load)

        await guide.follow(node, f"rm {PATCHES}/kube-apiserver_etcd-retry-proxy-*", guide.APPLY)
        await assert_goes_direct(node, load)

    assert node.file(MANIFEST).read_text() == stock


async def test_a_sidecar_that_cannot_start_fails_the_check_and_is_reverted_with_the_api_down(
    stock_node, users
):
    node = stock_node
    stock = yaml.safe_load(node.file(MANIFEST).read_text())

    async with await users(node) as load:
        await guide.follow(node, guide.WRITE_PATCHES)
        # The command would have refused this, so it takes an edit by hand.
        [patch] = node.file(PATCHES).glob("*strategic.yaml")
        patch.write_text(patch.read_text().replace("0.0.0.0:23791", "0.0.0.0:10250"))
        # With a second node to answer it, `kubeadm upgrade` would report success. Alone, it would roll back.
        node.configure(patched=True)
        await node.sh(f"kubeadm init phase control-plane apiserver --config {CONFIG}")
        logs = node.file("/var/log/pods")
        await eventually(lambda: list(logs.glob(f"kube-system_kube-apiserver-*/{SIDECAR}/1.log")), 120)

        await assert_the_check_fails(node)

        await guide.follow(node, guide.REVERT)
        await assert_goes_direct(node, load)

    assert stat.S_IMODE(node.file(MANIFEST).stat().st_mode) == 0o600
    assert not list(node.file(PATCHES).iterdir())
    reverted = yaml.safe_load(node.file(MANIFEST).read_text())
    for pod in (stock, reverted):
        pod["spec"]["containers"][0]["command"].sort()
    assert reverted == stock


async def test_the_released_sidecar_is_upgraded(stock_node, users):
    node, released = stock_node, images.released_proxy()
    await node.load(released)
    write = 'etcd-retry-proxy kubeadm-patches --image "$IMAGE" --exactly-once --metrics-listen 0.0.0.0:23791'

    async with await users(node) as load:
        await guide.follow(node, write, guide.APPLY, image=released)
        await assert_writes_pass_the_sidecar(node, load)
        await node.reports_sidecar(image=released.name)

        await guide.follow(node, guide.WRITE_PATCHES, guide.APPLY, guide.CHECK)
        await assert_writes_pass_the_sidecar(node, load)

    await node.reports_sidecar(image=images.proxy().name)


async def test_kubeadm_upgrade_apply_keeps_the_sidecar(make_node, users):
    node = await make_node(release=images.PREVIOUS)
    node.configure(patched=True)
    await guide.follow(node, guide.INIT, guide.CHECK)

    async with await users(node) as load:
        await node.install(images.CURRENT)
        upgrade = f"{guide.UPGRADE.strip()} --yes {node.PREFLIGHT_FLAG}"
        await guide.follow(node, upgrade, guide.CHECK, VERSION=f"v{images.CURRENT.version}")
        await assert_writes_pass_the_sidecar(node, load)

    assert f'"gitVersion": "v{images.CURRENT.version}' in await node.kubectl("get", "--raw", "/version")
    assert f" {images.CURRENT.etcd}." in (await guide.follow(node, guide.STATUS)).stdout
