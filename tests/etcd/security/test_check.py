"""`etcd-retry-proxy check`, with flags and with manifests."""

import datetime

import yaml

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.security.commands import check
from tests.support import eventually


def pod(*sidecars, volumes=(), apiserver=()):
    containers = [{"name": "kube-apiserver", "command": ["kube-apiserver", *apiserver]}]
    return {"kind": "Pod", "spec": {"initContainers": sidecars, "containers": containers, "volumes": volumes}}


def sidecar(*flags, name="proxy", **fields):
    return {"name": name, "command": ["etcd-retry-proxy", "serve", *flags], **fields}


async def check_manifest(manifest, *flags, **options):
    return await check("--manifest=-", *flags, input=yaml.safe_dump(manifest), **options)


async def test_good_settings_pass_and_each_member_is_named(shared_cluster, prefix):
    checked = await check(
        f"--endpoints={shared_cluster.endpoints}", "--exactly-once", f"--receipt-prefix={prefix}"
    )

    assert checked.code == 0, checked.output
    for member in shared_cluster.members:
        assert f"{member.url} serves: member {member.id:x}" in checked.output
    assert f"may write receipts under {prefix}" in checked.output


async def test_every_problem_is_reported_in_one_run(shared_cluster, connect, prefix):
    first, second, _ = shared_cluster.members
    nothing = f"http://{HOST}:{free_port()}"
    await (await connect(first)).put(prefix + "hidden-name", "hidden-value")

    checked = await check(
        *(f"--endpoints={first.url},{nothing},{second.peer_url}", "--cluster-id=abc", "--timeout=2s"),
        *("--exactly-once", f"--receipt-prefix={prefix}", "--listen=unix:///no/such/folder/etcd.sock"),
        env={"ETCD_RETRY_PROXY_RETRY_WINDW": "hidden-value"},
    )

    folder, variable, down, peer, cluster_id, receipts = checked.lines("PROBLEM")
    assert checked.code == 1
    assert "'/no/such/folder'" in folder
    assert variable.endswith("the nearest is ETCD_RETRY_PROXY_RETRY_WINDOW")
    assert down.startswith(nothing)
    assert peer == f"{second.peer_url} is a peer port, which is for other members; use {second.url}"
    assert f"cluster {(await first.status()).header.cluster_id:x} is at {first.url}" in cluster_id
    assert "choose an unused --receipt-prefix" in receipts
    assert "hidden" not in checked.output


async def test_a_second_cluster_an_alarm_and_a_lost_quorum_are_problems(shared_cluster, make_cluster):
    other = await make_cluster(2, flags=["--heartbeat-interval=30", "--election-timeout=300"])
    survivor, lost = other.members
    await other.call("Maintenance/Alarm", pb.AlarmRequest(action=1, member_id=survivor.id, alarm=1))
    await lost.kill()

    async def leaderless():
        return not (await survivor.status()).leader

    await eventually(leaderless)
    checked = await check(f"--endpoints={shared_cluster.urls[0]},{survivor.url}")

    quorum, alarm, clusters = checked.lines("PROBLEM")
    assert quorum.startswith(f"{survivor.url} has no leader")
    assert "NOSPACE" in alarm
    assert "etcdctl alarm disarm" in alarm
    assert "different clusters" in clusters


async def test_rights_are_tried_and_nothing_is_changed(make_cluster, authority, connect):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    root = await connect(cluster.members[0], tls=authority.issue("root").pem)
    await root.enable_auth(cluster)
    await root.add_user("app", "secret", {"/registry/": "readwrite", "/etcd-retry-proxy/": "read"})
    await root.add_user("probe", "secret", {"/etcd-retry-proxy/": "readwrite"})
    revision = await cluster.revision()

    async def check_as(name, *flags):
        identity = authority.issue(name)
        flags = (f"--endpoints={cluster.endpoints}", "--exactly-once", *identity.client_flags, *flags)
        folder = str(identity.ca.parent)
        mounts = [{"name": "tls", "mountPath": folder}]
        container = sidecar(*flags, "--allow-unauthenticated-clients", volumeMounts=mounts)
        return await check_manifest(pod(container, apiserver=["--etcd-servers=http://127.0.0.1:23790"]))

    assert "--prefix readwrite /etcd-retry-proxy/" in (await check_as("app")).problem
    assert "does not let kube-apiserver read /registry/" in (await check_as("probe")).problem
    assert "cannot log in as --user 'probe'" in (await check_as("root", "--user=probe:wrong")).problem
    assert (await check_as("app", "--user=probe:secret")).code == 0
    assert await cluster.revision() == revision


async def test_a_manifests_files_are_found_through_its_host_paths(authority):
    expired = authority.issue("proxy", lifetime=datetime.timedelta(hours=-1))
    container = sidecar(
        *(f"--endpoints=https://{HOST}:{free_port()}", "--listen=unix:///run/proxy/etcd.sock"),
        *(f"--cert=/tls/{expired.cert.name}", "--key=$(KEY)", f"--cacert={expired.ca}"),
        env=[{"name": "KEY", "value": f"/tls/{expired.key.name}"}],
        volumeMounts=[{"name": "tls", "mountPath": "/tls"}],
    )
    volume = {"name": "tls", "hostPath": {"path": str(expired.cert.parent)}}
    workload = {"kind": "Deployment", "spec": {"template": pod(container, volumes=[volume])}}

    unmounted, old, _, socket = (await check_manifest(workload)).lines("PROBLEM")

    assert unmounted == f"--cacert '{expired.ca}' is in no volume of proxy; mount it"
    assert old.startswith(f"--cert '{expired.cert}' expired at ")
    assert "no volume for its socket" in socket


async def test_containers_that_do_not_fit_together_are_problems(shared_cluster):
    endpoints = f"--endpoints={shared_cluster.endpoints}"
    by_entry_point = {"name": "two", "image": "etcd-retry-proxy:1", "args": ["serve", endpoints]}
    one = sidecar(endpoints, "--listen=127.0.0.1:23792", name="one")

    checked = await check_manifest(pod(one, by_entry_point, apiserver=["--etcd-servers", "http://etcd:2379"]))

    port, unused = checked.lines("PROBLEM")
    assert port.startswith("one and two both listen on 127.0.0.1:23791")
    assert unused.endswith("set --etcd-servers=http://127.0.0.1:23792")


async def test_a_manifest_that_cannot_work_says_why(tmp_path):
    refused = pod(sidecar(f"--endpoints=http://{HOST}:{free_port()}", "--allowed-cn=apiserver"))
    for text, cause in (
        (yaml.safe_dump(refused).replace("\n", "\r\n"), "proxy would not start: --allowed-cn is set but"),
        (yaml.safe_dump(pod()), "were the patches applied?"),
        ("password: 'hidden", "is not YAML"),
        ("containers: [3]", "not as Kubernetes defines them"),
    ):
        checked = await check("--manifest=-", input=text)
        assert cause in checked.problem
        assert "hidden" not in checked.output
    assert "No such file" in (await check(f"--manifest={tmp_path}/absent")).problem
    assert (await check("--manifest=-", "--discover")).code == 2


async def test_running_wants_a_ready_proxy_with_the_same_settings(shared_cluster, make_proxy):
    proxy = await make_proxy(shared_cluster)
    flags = (f"--endpoints={proxy.endpoints}", f"--listen={proxy.url}")
    flags += (f"--metrics-listen={proxy.metrics_listen}",)

    assert (await check_manifest(pod(sidecar(*flags)), "--running=10s")).code == 0
    assert "runs with another --discover" in (await check(*flags, "--discover", "--running=0")).problem
    await proxy.kill()
    assert "read its log" in (await check(*flags, "--running=200ms")).problem
