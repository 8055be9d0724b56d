"""What the real Kustomize makes of the components."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.kubernetes.deploy.node import sidecar
from tests.support import run
from tools import toolchain

DEPLOY = Path(__file__).parents[3] / "deploy"
SOCKET = "--etcd-servers=unix:///run/etcd-retry-proxy/etcd.sock"
TLS = ["--etcd-cafile=/etcd/ca.crt", "--etcd-certfile=/etcd/tls.crt", "--etcd-keyfile=/etcd/tls.key"]
CLEARED = ["--etcd-cafile=", "--etcd-certfile=", "--etcd-keyfile="]


async def build(folder, field, containers, name="kube-apiserver", component="flags"):
    """Uses the manual's own example."""
    manual = (DEPLOY.parent / "docs/deploy.md").read_text()
    example = manual.partition("```yaml\n# kustomization.yaml\n")[2].partition("```")[0]
    example = example.replace("flags-in-command", f"{component}-in-{field}").replace(
        "YOUR_REGISTRY", "example.test"
    )
    (folder / "kustomization.yaml").write_text(example + "namePrefix: tenant-\n")
    shutil.copytree(DEPLOY / "kustomize", folder / "etcd-retry-proxy", dirs_exist_ok=True)
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
    deployment["spec"] = {"template": {"spec": {"containers": containers}}}
    (folder / "kube-apiserver.yaml").write_text(yaml.safe_dump(deployment))
    return await run(toolchain.path("kubectl"), "kustomize", folder, check=False)


@pytest.mark.parametrize("field", ["command", "args"])
async def test_apiserver_is_left_with_the_socket_and_the_sidecar_of_the_hosted_pod(tmp_path, field):
    flags = [
        "--profiling=false",
        "--etcd-servers=https://a:2379,https://b:2379",
        *TLS,
        "--etcd_servers=c:2379",
    ]
    other = {"name": "kube-apiserver-audit", field: ["--etcd-servers=its-own"]}
    containers = [other, {"name": "kube-apiserver", field: flags, "securityContext": {"runAsUser": 1000}}]

    built = await build(tmp_path, field, containers)

    assert built.returncode == 0, built.stderr
    settings, deployment = yaml.safe_load_all(built.stdout)
    pod = deployment["spec"]["template"]
    containers = {container["name"]: container for container in pod["spec"]["containers"]}
    apiserver, proxy = containers["kube-apiserver"], sidecar(pod)
    assert apiserver[field] == [flags[0], SOCKET, *TLS, SOCKET.replace("d-s", "d_s"), *CLEARED]
    assert apiserver["securityContext"]["runAsUser"] == pod["spec"]["securityContext"]["runAsUser"]
    assert containers[other["name"]] == other
    assert proxy.pop("envFrom") == [{"configMapRef": {"name": settings["metadata"]["name"]}}]

    # test_running_pod.py runs that pod.
    hosted = yaml.safe_load((DEPLOY / "hosted/pod.yaml").read_text().replace("YOUR_REGISTRY", "example.test"))
    sidecar(hosted)["command"].remove(f"--endpoints={settings['data']['ETCD_RETRY_PROXY_ENDPOINTS']}")
    assert proxy == sidecar(hosted)
    assert pod["spec"]["volumes"] == hosted["spec"]["volumes"][1:]
    assert apiserver["volumeMounts"] == hosted["spec"]["containers"][0]["volumeMounts"][1:]


@pytest.mark.parametrize("field", ["command", "args"])
async def test_a_pair_differs_only_in_its_socket_port_and_state(tmp_path, field):
    container = {"name": "kube-apiserver", field: ["--etcd-servers=https://a:2379"]}

    built = await build(tmp_path, field, [container], component="pair")

    assert built.returncode == 0, built.stderr
    _, deployment = yaml.safe_load_all(built.stdout)
    pod = deployment["spec"]["template"]["spec"]
    assert pod["containers"][0][field] == [SOCKET, *CLEARED, SOCKET.replace("etcd.sock", "etcd-b.sock")]
    first, second = pod["initContainers"]
    expected = yaml.safe_dump(first)
    for old, new in (
        ("etcd.sock", "etcd-b.sock"),
        ("23791", "23793"),
        ("name: retry-proxy", "name: retry-proxy-2"),
        ("\nname: etcd-retry-proxy", "\nname: etcd-retry-proxy-b"),
        ("dir=/var/lib/etcd-retry-proxy", "dir=/var/lib/etcd-retry-proxy/b"),
    ):
        expected = expected.replace(old, new)
    assert second == yaml.safe_load(expected)


async def test_build_fails_rather_than_leave_a_way_around_the_proxy(tmp_path):
    servers = ["--etcd-servers=https://a:2379"]
    for container, name in (
        ({"name": "kube-apiserver", "command": ["kube-apiserver"], "args": servers}, "kube-apiserver"),
        ({"name": "kube-apiserver", "command": ["--etcd-servers", "https://a:2379"]}, "kube-apiserver"),
        ({"name": "apiserver", "command": servers}, "kube-apiserver"),
        ({"name": "kube-apiserver", "command": servers}, "apiserver"),
    ):
        assert (await build(tmp_path, "command", [container], name)).returncode, (container, name)
