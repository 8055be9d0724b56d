"""The pods that we ship or patch, run against an etcd that demands client certificates."""

import asyncio
import json
import shutil
from pathlib import Path

import grpc
import pytest
import yaml
from click.testing import CliRunner
from cryptography import x509

from etcd_retry_proxy._cli import main
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._ports import Pem
from tests.kubernetes.deploy.chart import CHART, helm, manual_values, render
from tests.kubernetes.deploy.kubelet import PodApi, RunningPod
from tests.kubernetes.deploy.node import Node, extra_args, flag_values, sidecar
from tests.support import during_an_election, eventually, exceeds, reaches, run
from tests.support.cluster import Cluster
from tests.support.kubernetes_load import KubernetesLoad
from tests.support.member import Tls
from tools import toolchain

DEPLOY = Path(__file__).parents[3] / "deploy"
STACKED = "https://127.0.0.1:2379"


def hosted_pod():
    return yaml.safe_load((DEPLOY / "hosted/pod.yaml").read_text().replace("YOUR_REGISTRY", "example.test"))


@pytest.fixture(scope="module")
async def etcd(kubeadm_pki):
    folder = kubeadm_pki / "etcd"
    client = (folder / name for name in ("ca.crt", "healthcheck-client.crt", "healthcheck-client.key"))
    tls = Tls(
        lambda _: (folder / "server.crt", folder / "server.key"),
        Pem(*map(Path.read_bytes, client)),
        folder / "ca.crt",
    )
    async with Cluster(toolchain.path("etcd"), tls=tls) as cluster:
        yield cluster


@pytest.fixture(scope="module")
async def static_pod(tmp_path_factory, kubeadm_pki, etcd):
    """The default patches on a stacked node, which knows only its own member."""
    node = Node(tmp_path_factory.mktemp("node"))
    shutil.copytree(kubeadm_pki, node.pki)
    async with RunningPod(node.install(), node, {STACKED: etcd.members[0].url}) as pod:
        yield pod


async def dry_run(static_pod, pod, namespace):
    """What kube-apiserver has against `pod`, unknown fields included."""
    pod = pod | {"metadata": pod["metadata"] | {"namespace": namespace}}
    await static_pod.kubectl("create", "serviceaccount", "default", f"--namespace={namespace}", check=False)
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    result = await static_pod.kubectl("create", *flags, input=json.dumps(pod), check=False)
    assert bool(result.returncode) == bool(result.stderr), result
    return result.stderr


async def test_kubectl_works_through_the_death_of_the_leader_that_was_the_only_endpoint(static_pod, etcd):
    await reaches(static_pod, "usable_members", 3)
    leader = await etcd.move_leader(etcd.members[0])
    await static_pod.kubectl("create", "configmap", "before", "--from-literal=step=1")
    absorbed = await static_pod.metric("absorbed_total")

    create = ("create", "configmap", "during", "--from-literal=step=2")
    await during_an_election(etcd, static_pod, lambda: static_pod.kubectl(*create))
    await static_pod.kubectl("patch", "configmap", "before", '--patch={"data": {"step": "3"}}')

    steps = await static_pod.kubectl("get", "configmap", "before", "during", "-o=jsonpath={..step}")
    assert steps.stdout == "3 2"
    await exceeds(static_pod, "absorbed_total", absorbed)
    assert await static_pod.probe_sidecar() == 200
    leader.start()
    await etcd.wait_healthy()


async def test_the_default_patches_leave_no_key_of_the_proxys_in_etcd(static_pod, etcd, connect, kubeadm_pki):
    files = ("etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key")
    direct = await connect(etcd.members[1], tls=Pem(*((kubeadm_pki / name).read_bytes() for name in files)))

    keys = [kv.key for kv in (await direct.get("", prefix=True, keys_only=True)).kvs]

    assert b"/registry/namespaces/default" in keys
    assert [key for key in keys if not key.startswith((b"/registry", b"compact_rev_key"))] == []


async def test_kubeadm_certs_renew_reaches_the_sidecar_through_its_single_file_mounts(static_pod):
    node = static_pod.node
    old = await static_pod.metric("certificate_expiry_timestamp_seconds", role="cert")
    node.cluster["certificateValidityPeriod"] = "9000h"

    node.kubeadm("certs", "renew", "apiserver-etcd-client", f"--kubeconfig={node.folder}/none")

    renewed = x509.load_pem_x509_certificate((node.pki / "apiserver-etcd-client.crt").read_bytes())
    new = renewed.not_valid_after_utc.timestamp()
    assert new > old
    await reaches(static_pod, "certificate_expiry_timestamp_seconds", new, role="cert")
    await static_pod.kubectl("create", "configmap", "renewed")


@pytest.mark.parametrize(
    "flags", [(), ("--mtls", "--replicas=2", "--exactly-once", "--metrics-listen=[::]:23791")]
)
async def test_patched_manifests_are_valid_pods(static_pod, node, flags):
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides="/events#https://127.0.0.2:2379")
    pod = node.install(*flags)

    assert await dry_run(static_pod, pod, "kube-system") == ""
    sidecar(pod)["livenessProbe"]["periodSecond"] = 1
    assert "unknown field" in await dry_run(static_pod, pod, "kube-system")


async def test_the_hosted_pod_is_valid_under_the_restricted_security_standard(static_pod):
    await static_pod.kubectl("create", "namespace", "hosted")
    await static_pod.kubectl("label", "namespace", "hosted", "pod-security.kubernetes.io/enforce=restricted")
    pod = hosted_pod()
    del sidecar(pod)["securityContext"]

    async def enforced():
        return "violates PodSecurity" in await dry_run(static_pod, pod, "hosted")

    # Admission reads the label from a cache. Until that has it, any pod would pass.
    await eventually(enforced)
    assert await dry_run(static_pod, hosted_pod(), "hosted") == ""


async def test_the_scrape_config_finds_each_sidecar_and_not_the_apiserver(static_pod, node):
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides="/events#https://127.0.0.2:2379")
    await static_pod.kubectl("create", "serviceaccount", "default", "--namespace=kube-system", check=False)
    await static_pod.kubectl("create", "--filename=-", input=json.dumps(node.install("--replicas=2")))
    address = '--patch={"status": {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}}'
    await static_pod.kubectl("patch", "-n=kube-system", "pod/kube-apiserver", "--subresource=status", address)
    config = yaml.safe_load((DEPLOY / "monitoring/scrape.yaml").read_text())
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(static_pod.kubeconfig)
    (node.folder / "scrape.yaml").write_text(yaml.safe_dump(config))

    async def targets():
        check = ("check", "service-discovery", "--timeout=1s", node.folder / "scrape.yaml", "retry-proxy")
        found = json.loads((await run(toolchain.path("promtool"), *check)).stdout)
        return {
            (t["labels"]["instance"], t["labels"]["pod"], t["labels"]["proxy_group"])
            for t in found
            if t["labels"]
        }

    assert await eventually(targets) == {
        (f"127.0.0.1:{port}", "kube-apiserver", f"kube-system/kube-apiserver/etcd-retry-proxy{cluster}")
        for port, cluster in ((23791, ""), (23793, "-2"), (23795, ""), (23797, "-2"))
    }


async def test_the_mtls_patches_work_with_external_etcd(node, etcd, start):
    files = {
        "caFile": "etcd/ca.crt",
        "certFile": "apiserver-etcd-client.crt",
        "keyFile": "apiserver-etcd-client.key",
    }
    node.cluster = {
        "etcd": {
            "external": {"endpoints": etcd.urls, **{k: str(node.pki / name) for k, name in files.items()}}
        },
        "apiServer": extra_args(etcd_prefix="/registry-mtls"),
    }
    pod = await start(RunningPod(node.install("--mtls", "--exactly-once"), node, {}))

    await pod.kubectl("create", "configmap", "over-mtls")

    assert await pod.metric("calls_total", method="KV/Txn") > 0
    assert await pod.metric("receipt_slots") > 0


@pytest.mark.long
async def test_a_pair_serves_while_each_proxy_is_stopped_or_killed_in_turn(node, etcd, start):
    node.cluster["apiServer"] = extra_args(etcd_prefix="/registry-pair")
    patched = node.install("--replicas=2", "--exactly-once")
    pod = await start(RunningPod(patched, node, {STACKED: etcd.members[0].url}))
    api = await start(PodApi(pod))
    manifest = node.folder / "running.yaml"
    text = node.manifest.read_text()
    for index, port in enumerate((23791, 23793)):
        text = text.replace(f"127.0.0.1:{port}", pod.metrics_listen(index))
    manifest.write_text(text)

    async def status():
        done = await asyncio.to_thread(CliRunner().invoke, main, ["status", f"--manifest={manifest}"])
        return done.exit_code, done.output.splitlines()[-1]

    async def serves_writes(index):
        return await pod.metric("calls_total", index=index, method="KV/Txn")

    async def take_each_away(end):
        async with KubernetesLoad(api, users=4) as load:
            for index in (0, 1):
                await end(pod.sidecar_process(index))
                await load.progress()
                assert await status() == (1, "1 of 2 proxies are ready")
                pod.start_sidecar(index)
                await eventually(lambda index=index: serves_writes(index), 60, ignoring=(OSError,))
        assert not load.report.wrong_answers, load.report
        return [request for request in load.report.requests if request.error]

    assert await take_each_away(Process.stop) == []
    failed = await take_each_away(Process.kill)

    # Only a write that was in flight can fail, and each user has one at a time.
    assert len(failed) <= 2 * 4, failed
    assert await status() == (0, "2 of 2 proxies are ready")


async def test_the_hosted_pod_works(node, etcd, start):
    client = node.folder / "etcd-client"
    client.mkdir()
    files = {
        "ca.crt": "etcd/ca.crt",
        "tls.crt": "apiserver-etcd-client.crt",
        "tls.key": "apiserver-etcd-client.key",
    }
    for key, name in files.items():
        shutil.copy(node.pki / name, client / key)
    manifest = hosted_pod()
    [endpoints] = flag_values(sidecar(manifest), "--endpoints")
    manifest["spec"]["containers"][0]["command"] += ["--secure-port=6443", "--etcd-prefix=/registry-hosted"]
    secrets = {"etcd-client": client, "kube-apiserver": node.pki}
    pod = await start(RunningPod(manifest, node, {endpoints: etcd.endpoints}, secrets))

    await pod.kubectl("create", "configmap", "hosted")

    assert await pod.metric("calls_total", method="KV/Txn") > 0
    assert await pod.probe_sidecar() == 200


async def test_the_chart_installs_and_upgrades_under_the_restricted_standard(static_pod, tmp_path):
    await static_pod.kubectl("create", "namespace", "chart")
    await static_pod.kubectl("label", "namespace", "chart", "pod-security.kubernetes.io/enforce=restricted")
    for command, values in (("install", {}), ("upgrade", {"replicas": 3, "etcd": {"discover": True}})):
        words = (command, "shared", CHART, "--namespace=chart")
        await helm(tmp_path, *words, values=[manual_values(), values], kubeconfig=static_pod.kubeconfig)
    got = await static_pod.kubectl("get", "-n=chart", "deployment/shared-etcd-retry-proxy", "-o=json")
    deployment = json.loads(got.stdout)["spec"]
    assert deployment["replicas"] == 3
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p"},
        "spec": deployment["template"]["spec"],
    }

    async def enforced():
        lax = pod | {"spec": pod["spec"] | {"securityContext": {}}}
        return "violates PodSecurity" in await dry_run(static_pod, lax, "chart")

    await eventually(enforced)
    assert await dry_run(static_pod, pod, "chart") == ""


async def test_the_charts_command_serves_only_clients_with_a_certificate(
    etcd, kubeadm_pki, authority, make_proxy, connect, tmp_path
):
    server, client = authority.issue("proxy"), authority.issue("client")
    files = {
        "/etc/etcd-client/ca.crt": kubeadm_pki / "etcd/ca.crt",
        "/etc/etcd-client/tls.crt": kubeadm_pki / "apiserver-etcd-client.crt",
        "/etc/etcd-client/tls.key": kubeadm_pki / "apiserver-etcd-client.key",
        "/etc/listener/ca.crt": server.ca,
        "/etc/listener/tls.crt": server.cert,
        "/etc/listener/tls.key": server.key,
        "/var/lib/etcd-retry-proxy": tmp_path / "state",
    }
    [container] = (await render(tmp_path, {}))["Deployment"]["spec"]["template"]["spec"]["containers"]
    flags = []
    for flag in container["command"][2:]:
        name, _, value = flag.partition("=")
        if name not in ("--endpoints", "--listen", "--metrics-listen"):  # These become loopback's.
            flags.append(f"{name}={files[value]}" if value in files else flag)
    proxy = await make_proxy(etcd, *flags, listen="https")

    assert (await (await connect(proxy, tls=client.pem)).get("/chart")).header.revision
    with pytest.raises(grpc.aio.AioRpcError):
        await (await connect(proxy, tls=Pem(ca=client.pem.ca))).get("/chart")
