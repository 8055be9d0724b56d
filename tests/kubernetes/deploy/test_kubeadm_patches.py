"""What the real kubeadm makes of the patches. test_running_pod.py runs the result."""

import os
import re
import shutil
import socket
import stat
from pathlib import Path

import pytest
import yaml

from etcd_retry_proxy._check.pods import read_pods
from etcd_retry_proxy._check.wiring import check_wiring
from etcd_retry_proxy._cli.flags import settings_of
from etcd_retry_proxy._cli.kubeadm_patches import command
from tests.kubernetes.deploy.node import (
    IMAGE,
    NODE_IP,
    KubeadmError,
    apiserver,
    extra_args,
    flag_values,
    sidecar,
)

RELEASED = Path(__file__).parent / "released"
SOCKET = "unix:///run/etcd-retry-proxy/etcd.sock"
EXTERNAL = ["https://127.0.0.2:2379", "https://127.0.0.3:2379", "https://127.0.0.4:2379"]
EVENTS = ["https://127.0.0.5:2379", "https://127.0.0.6:2379"]
# kubeadm 1.34 sorts these in. 1.37 puts them last, and takes the one that it has too out of its place.
SORTED_BEFORE_ETCD = extra_args(
    allow_privileged="true", audit_log_maxage="30", audit_log_path="-", anonymous_auth="true"
)


def etcd_flags(pod):
    return [word for word in apiserver(pod)["command"] if word.startswith("--etcd-")]


def other_flags(pod):
    return [word for word in apiserver(pod)["command"] if not word.startswith("--etcd-")]


def host_paths(pod, container):
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounted = (volumes[mount["name"]] for mount in container["volumeMounts"])
    return {Path(volume["hostPath"]["path"]) for volume in mounted if "hostPath" in volume}


def use_external_etcd(node, endpoints=EXTERNAL):
    """Returns the folder of its client files."""
    folder = node.folder / "etcd-client"
    folder.mkdir(exist_ok=True)
    files = {
        "caFile": "etcd/ca.crt",
        "certFile": "apiserver-etcd-client.crt",
        "keyFile": "apiserver-etcd-client.key",
    }
    external = {field: str(shutil.copy(node.pki / name, folder)) for field, name in files.items()}
    node.cluster["etcd"] = {"external": {"endpoints": endpoints, **external}}
    return folder


def refusal(node, *flags, **options):
    result = node.run_command(*flags, **options)
    assert result.exit_code != 0
    assert not node.patches.exists()
    return result.stderr.splitlines()[-1]


def edit_manifest(node, change):
    pod = yaml.safe_load(node.manifest.read_text())
    change(pod)
    node.manifest.write_text(yaml.safe_dump(pod))


def test_apiserver_is_left_with_the_socket_as_its_only_way_to_etcd(node):
    stock = node.write_manifest()
    pod = node.install()

    assert etcd_flags(pod) == [f"--etcd-servers={SOCKET}"]
    assert other_flags(pod) == other_flags(stock)
    assert flag_values(sidecar(pod), "--listen") == [SOCKET]
    assert flag_values(sidecar(pod), "--endpoints") == ["https://127.0.0.1:2379"]


def test_sidecar_is_native_locked_down_and_writes_nothing_to_etcd_by_default(node):
    proxy = sidecar(node.install())

    assert (proxy["image"], proxy["restartPolicy"]) == (IMAGE, "Always")
    assert "startupProbe" not in proxy
    assert proxy["livenessProbe"]["httpGet"] == {"host": "127.0.0.1", "port": 23791, "path": "/livez"}
    assert proxy["resources"].keys() == {"requests"}
    assert proxy["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert proxy["securityContext"]["readOnlyRootFilesystem"] is True
    assert proxy["securityContext"]["allowPrivilegeEscalation"] is False
    assert "--discover" in proxy["command"]
    assert "--exactly-once" not in proxy["command"]


@pytest.mark.parametrize(
    ("flags", "more"),
    [((), ()), (("--mtls",), ("etcd/server.crt", "etcd/server.key"))],
    ids=["socket", "mtls"],
)
def test_sidecar_sees_no_ca_key_and_no_service_account_key(node, flags, more):
    pod = node.install(*flags)

    needed = ("etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key", *more)
    state = Path("/var/lib/etcd-retry-proxy")
    assert host_paths(pod, sidecar(pod)) == {state, *(node.pki / name for name in needed)}
    assert all(mount["readOnly"] for mount in sidecar(pod)["volumeMounts"] if "-tls-" in mount["name"])


def test_options_reach_the_sidecar(node):
    pod = node.install(
        "--exactly-once",
        "--metrics-listen= 0.0.0.0:9100 ",
        "--memory-request=1Gi",
        f"--endpoints={NODE_IP}, HTTPS://192.0.2.2:2379/,\r\n192.0.2.3:2379,",
        *("--", "--log-format", "json", "--max-held-bytes=64MiB"),
    )

    proxy = sidecar(pod)
    assert proxy["command"][-4:] == ["--exactly-once", "--log-format", "json", "--max-held-bytes=64MiB"]
    assert proxy["livenessProbe"]["httpGet"] == {"host": "127.0.0.1", "port": 9100, "path": "/livez"}
    assert proxy["resources"]["requests"]["memory"] == "1Gi"
    # This node's member comes first, and its address stays for the other nodes.
    assert flag_values(proxy, "--endpoints") == [
        "https://127.0.0.1:2379,https://192.0.2.1:2379,https://192.0.2.2:2379,https://192.0.2.3:2379"
    ]


@pytest.mark.parametrize(("before", "after"), [({}, SORTED_BEFORE_ETCD), (SORTED_BEFORE_ETCD, {})])
def test_patches_still_fit_when_an_upgrade_shifts_the_flags(node, before, after):
    node.cluster["apiServer"] = before
    old = apiserver(node.write_manifest())["command"]
    node.write_patches()
    node.cluster["apiServer"] = after
    stock = node.write_manifest()
    servers = "--etcd-servers=https://127.0.0.1:2379"
    assert apiserver(stock)["command"].index(servers) != old.index(servers)

    pod = node.write_manifest(patched=True)

    assert etcd_flags(pod) == [f"--etcd-servers={SOCKET}"]
    assert other_flags(pod) == other_flags(stock)


@pytest.mark.parametrize(
    "flags", [(), ("--mtls", "--cert-file={etcd}/server.crt", "--key-file={etcd}/server.key")]
)
def test_kubeadm_stops_rather_than_leave_a_changed_endpoint_beside_the_proxy(node, flags):
    use_external_etcd(node)
    node.install(*(flag.format(etcd=node.pki / "etcd") for flag in flags))
    use_external_etcd(node, EXTERNAL[:2])

    with pytest.raises(KubeadmError, match="test failed"):
        node.write_manifest(patched=True)


def test_the_users_own_patches_apply_first_and_keep_their_positions(node):
    position = apiserver(node.write_manifest())["command"].index("--secure-port=6443")
    node.write_patches()
    own = [{"op": "replace", "path": f"/spec/containers/0/command/{position}", "value": "--secure-port=7443"}]
    (node.patches / "kube-apiserver9+json.yaml").write_text(yaml.safe_dump(own))

    pod = node.write_manifest(patched=True)

    assert flag_values(apiserver(pod), "--secure-port") == ["7443"]
    assert etcd_flags(pod) == [f"--etcd-servers={SOCKET}"]


def test_external_etcd_becomes_the_sidecars_endpoints(node):
    folder = use_external_etcd(node)
    pod = node.install()

    assert etcd_flags(pod) == [f"--etcd-servers={SOCKET}"]
    assert flag_values(sidecar(pod), "--endpoints") == [",".join(EXTERNAL)]
    assert flag_values(sidecar(pod), "--key") == [str(folder / "apiserver-etcd-client.key")]


def test_external_etcd_without_tls_needs_no_files(node):
    node.cluster["etcd"] = {"external": {"endpoints": ["http://127.0.0.2:2379"]}}
    pod = node.install()

    assert etcd_flags(pod) == [f"--etcd-servers={SOCKET}"]
    assert host_paths(pod, sidecar(pod)) == {Path("/var/lib/etcd-retry-proxy")}


def test_a_file_is_found_on_the_node_through_apiservers_own_mount(node):
    volume = {"name": "etcd-ca", "hostPath": str(node.pki / "etcd"), "mountPath": "/inside"}
    node.cluster["apiServer"] = {**extra_args(etcd_cafile="/inside/ca.crt"), "extraVolumes": [volume]}

    assert flag_values(sidecar(node.install()), "--cacert") == [str(node.pki / "etcd/ca.crt")]


def test_each_overridden_cluster_gets_a_proxy_of_its_own(node):
    events = ";".join(EVENTS)
    overrides = f"/events#{events},coordination.k8s.io/leases#{events},/pods#https://127.0.0.1:2379"
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides=overrides)
    pod = node.install()

    first, second = pod["spec"]["initContainers"]
    [listener] = flag_values(second, "--listen")
    assert etcd_flags(pod) == [
        f"--etcd-servers={SOCKET}",
        f"--etcd-servers-overrides=/events#{listener},coordination.k8s.io/leases#{listener},/pods#{SOCKET}",
    ]
    assert flag_values(second, "--endpoints") == [",".join(EVENTS)]
    for flag in ("--listen", "--metrics-listen", "--state-dir"):
        assert flag_values(first, flag) != flag_values(second, flag)


@pytest.mark.parametrize("flags", [(), ("--mtls",)], ids=["socket", "mtls"])
def test_each_cluster_gets_its_replicas_which_share_no_port_or_state(node, flags):
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides=f"/events#{EVENTS[0]}")
    stock = node.write_manifest()
    node.write_patches(*flags)
    single = node.write_manifest(patched=True)["spec"]["initContainers"]
    node.write_patches("--replicas=2", *flags)

    pod = node.write_manifest(patched=True)

    sidecars = pod["spec"]["initContainers"]
    assert sidecars[:2] == single
    assert [one["name"].removeprefix("etcd-retry-proxy") for one in sidecars] == ["", "-2", "-b", "-2-b"]
    settings = {one["name"]: settings_of(one["command"][2:], {}) for one in sidecars}
    main, events, main_b, events_b = proxies = list(settings.values())
    assert (main.endpoints, events.endpoints) == (main_b.endpoints, events_b.endpoints)
    assert etcd_flags(pod)[-2:] == [
        f"--etcd-servers={main.listen[0]},{main_b.listen[0]}",
        f"--etcd-servers-overrides=/events#{events.listen[0]};{events_b.listen[0]}",
    ]
    for field in ("listen", "metrics_listen", "state_dir"):
        assert len({getattr(proxy, field) for proxy in proxies}) == 4
    reverted = yaml.safe_load(node.run_command("--revert").stdout)
    for one in (stock, reverted):
        apiserver(one)["command"].sort()
    assert reverted == stock

    [checked] = read_pods(node.manifest.read_bytes(), {})
    assert list(check_wiring(checked, settings)) == []
    checked.etcd_servers[1] = EXTERNAL[0]
    bypass, unused = (finding.text for finding in check_wiring(checked, settings))
    assert f"also dials {EXTERNAL[0]}" in bypass
    assert "does not dial etcd-retry-proxy-b" in unused


def test_flags_are_read_as_kube_apiserver_reads_them(node):
    """It takes an underscore for a dash, and a list as a line of CSV."""
    spelled = {
        "etcd_servers": f'"{EXTERNAL[0]}",{EXTERNAL[1]}',
        "etcd_servers_overrides": f'"/events#{";".join(EVENTS)}"',
        "etcd_cafile": f"{node.pki}/ca.crt",
    }
    node.cluster["apiServer"] = {
        "extraArgs": [{"name": name, "value": text} for name, text in spelled.items()]
    }
    stock = node.write_manifest()
    patches = node.write_patches()
    assert node.write_patches(f"--kubeadm-config={node.folder}/kubeadm.yaml") == patches

    pod = node.write_manifest(patched=True)

    first, second = pod["spec"]["initContainers"]
    [listener] = flag_values(second, "--listen")
    assert [word for word in apiserver(pod)["command"] if word.startswith("--etcd")] == [
        f"--etcd-servers={SOCKET}",
        f"--etcd-servers-overrides=/events#{listener}",
    ]
    assert flag_values(first, "--endpoints") == [",".join(["https://127.0.0.1:2379", *EXTERNAL[:2]])]
    assert flag_values(first, "--cacert") == [spelled["etcd_cafile"]]
    assert flag_values(second, "--endpoints") == [",".join(EVENTS)]
    reverted = yaml.safe_load(node.run_command("--revert").stdout)
    assert sorted(apiserver(reverted)["command"]) == sorted(apiserver(stock)["command"])
    # `check` reads them alike.
    stock["spec"]["initContainers"] = [first]
    [checked] = read_pods(yaml.safe_dump(stock).encode(), {})
    assert checked.etcd_servers == ["https://127.0.0.1:2379", *EXTERNAL[:2], *EVENTS]


def test_mtls_carries_etcds_revocation_list(node, authority):
    etcds, other = node.pki / "etcd/revoked.crl", node.folder / "other.crl"
    node.cluster["etcd"] = {"local": extra_args(client_crl_file=str(etcds))}
    node.write_manifest()
    dry_run = {"KUBEADM_INIT_DRYRUN_DIR": str(node.folder / "etcd-manifest")}
    node.kubeadm("init", "phase", "etcd", "local", "--dry-run", env=dry_run)
    shutil.copy(node.folder / "etcd-manifest/etcd.yaml", node.manifest.parent)
    etcds.write_text("not a list")
    assert "holds no valid revocation list" in refusal(node, "--mtls")
    assert "only used with --mtls" in refusal(node, f"--client-crl-file={other}")

    for file in (etcds, other):
        file.write_bytes(authority.revocation_list())
    for flags, file in (
        ((), etcds),
        ((f"--kubeadm-config={node.folder}/kubeadm.yaml",), etcds),
        ((f"--client-crl-file={other}",), other),
    ):
        node.write_patches("--mtls", *flags)
        pod = node.write_manifest(patched=True)
        assert flag_values(sidecar(pod), "--client-crl-file") == [str(file)]
        assert file in host_paths(pod, sidecar(pod))
    # On the socket, etcd itself judges kube-apiserver's certificate.
    assert "crl" not in "".join(node.write_patches().values()).replace(str(node.folder), "")


@pytest.mark.parametrize("flags", [(), ("--mtls",)], ids=["socket", "mtls"])
def test_a_patched_manifest_gives_the_same_patches_and_can_be_reverted(node, flags):
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides=f"/events#{';'.join(EVENTS)}")
    stock = node.write_manifest()
    patches = node.write_patches(*flags)
    node.write_manifest(patched=True)

    assert node.write_patches(*flags) == patches
    reverted = yaml.safe_load(node.run_command("--revert").stdout)
    for pod in (stock, reverted):
        apiserver(pod)["command"].sort()
    assert reverted == stock


def test_reverting_in_place_keeps_the_mode_and_leaves_no_other_file(node):
    node.install()
    printed = node.run_command("--revert").stdout

    for mode in (0o640, 0o600):
        node.write_manifest(patched=True)
        node.manifest.chmod(mode)
        assert node.run_command("--revert", "--in-place").exit_code == 0
        assert node.manifest.read_text() == printed
        assert stat.S_IMODE(node.manifest.stat().st_mode) == mode
    assert list(node.manifest.parent.iterdir()) == [node.manifest]
    assert "has no sidecar" in node.run_command("--revert", "--in-place").stdout


@pytest.mark.parametrize("release", sorted(folder.name for folder in RELEASED.iterdir()))
def test_released_patches_still_apply_run_upgrade_and_revert(node, release):
    """Each folder holds what the commit in its name wrote."""
    expected = [f"--etcd-servers={SOCKET}"]
    if release.endswith("-mtls"):
        node.cluster["apiServer"] = extra_args(etcd_servers_overrides=f"/events#{';'.join(EVENTS)}")
        expected = ["--etcd-servers=https://127.0.0.1:23790"]
        expected += ["--etcd-servers-overrides=/events#https://127.0.0.1:23792"]
    stock = node.write_manifest()
    fresh = node.write_patches()
    shutil.rmtree(node.patches)
    node.patches.mkdir()
    for file in (RELEASED / release).iterdir():
        (node.patches / file.name).write_text(file.read_text().replace("/etc/kubernetes/pki", str(node.pki)))

    pod = node.write_manifest(patched=True)

    assert [flag for flag in etcd_flags(pod) if flag.startswith("--etcd-servers")] == expected
    assert all(settings_of(one["command"][2:], {}).exactly_once for one in pod["spec"]["initContainers"])
    # The old files are replaced, and none is left beside the new ones.
    assert node.write_patches() == fresh
    reverted = yaml.safe_load(node.run_command("--revert").stdout)
    for one in (stock, reverted):
        apiserver(one)["command"].sort()
    assert reverted == stock


def test_every_node_writes_the_same_patches(node):
    flags = ("--endpoints=192.0.2.1,192.0.2.2,192.0.2.3",)
    node.write_manifest()
    first = node.write_patches(*flags)
    node.manifest.write_text(node.manifest.read_text().replace(NODE_IP, "192.0.2.2"))

    assert node.write_patches(*flags) == first
    assert "fit only the node" in node.run_command("--metrics-listen=192.0.2.2:23791").stderr


@pytest.mark.parametrize("layout", ["stacked", "advertised", "external", "extra flags"])
def test_patches_from_kubeadms_configuration_are_those_from_its_manifest(node, layout):
    match layout:
        case "advertised":
            node.cluster["etcd"] = {"local": extra_args(advertise_client_urls=EXTERNAL[0])}
        case "external":
            use_external_etcd(node)
        case "extra flags":
            volume = {"name": "etcd-ca", "hostPath": str(node.pki / "etcd"), "mountPath": "/inside"}
            flags = extra_args(etcd_cafile="/inside/ca.crt", etcd_servers_overrides=f"/events#{EVENTS[0]}")
            node.cluster["apiServer"] = {**flags, "extraVolumes": [volume]}
    node.write_manifest()
    expected = node.write_patches()
    node.manifest.unlink()

    assert node.write_patches(f"--kubeadm-config={node.folder}/kubeadm.yaml") == expected


@pytest.mark.parametrize("flags", [(), ("--mtls",)], ids=["socket", "mtls"])
def test_patches_need_no_file_of_the_node_before_init(node, flags):
    node.write_manifest()
    expected = node.write_patches(*flags)
    node.manifest.unlink()
    shutil.rmtree(node.pki)

    assert node.write_patches(f"--kubeadm-config={node.folder}/kubeadm.yaml", *flags) == expected
    assert node.write_patches("--before-init", *flags) == {
        name: text.replace(str(node.pki), "/etc/kubernetes/pki") for name, text in expected.items()
    }


def test_a_configuration_that_is_not_kubeadms_is_refused(node):
    config = node.folder / "config.yaml"
    for text, cause in {
        "kind: JoinConfiguration": "holds no ClusterConfiguration",
        "kind: ClusterConfiguration\netcd: {external: {caFile: /ca.crt}}": "the wrong shape",
        "kind: ClusterConfiguration\napiServer: {extraArgs: [audit]}": "the wrong shape",
        "kind: ClusterConfiguration\nkubernetesVersion: 1.28.3": "1.29 or later",
        "kind: [": "is not YAML",
    }.items():
        config.write_text(text)
        assert cause in refusal(node, f"--kubeadm-config={config}"), text


@pytest.mark.parametrize(
    "flags", [("--cluster-id= CDF8 ",), ("--", "--cluster-id=CDF8"), ("--", "--cluster-id", "CDF8")]
)
def test_the_cluster_id_pins_the_main_cluster_only(node, flags):
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides=f"/events#{EVENTS[0]}")
    sidecars = node.install(*flags)["spec"]["initContainers"]

    assert [settings_of(one["command"][2:], {}).cluster_id for one in sidecars] == [0xCDF8, None]


def test_whatever_serve_would_refuse_is_refused(node):
    node.write_manifest()

    for flags, cause in {
        ("--endpoints=http://192.0.2.2:2379",): "is plaintext, but --cacert",
        ("--mtls", "--endpoints=127.0.0.1:23790"): "would call itself",
        ("--cluster-id=main",): "is not a cluster ID",
        ("--", "--receipt-prefix=/registry/"): "would mix receipts with data",
        ("--", "--transport=grpcio", "--tls-min-version=TLS1.3"): "cannot honour",
    }.items():
        assert cause in refusal(node, *flags), flags
    shutil.copy(node.pki / "apiserver.key", node.pki / "apiserver-etcd-client.key")
    assert "is not the key of" in refusal(node)


def test_ports_that_a_sidecar_would_not_get_are_refused(node):
    node.cluster["apiServer"] = extra_args(etcd_servers_overrides=f"/events#{EVENTS[0]}")
    node.write_manifest()

    for flags, cause in {
        (
            "--mtls",
            "--metrics-listen=0.0.0.0:23792",
        ): "needed by both --metrics-listen of etcd-retry-proxy and",
        ("--metrics-listen=0.0.0.0:6443",): "needed by both kube-apiserver and",
        (
            "--metrics-listen=0.0.0.0:10255",
        ): "kube-controller-manager and --metrics-listen of etcd-retry-proxy-2",
        ("--metrics-listen=0.0.0.0:65535",): "outside 1 to 65535",
        ("--metrics-listen=0.0.0.0:80",): "no capabilities",
    }.items():
        assert cause in refusal(node, *flags), flags


def test_a_port_in_use_is_refused_unless_the_running_sidecar_has_it(node):
    node.write_manifest()
    with socket.create_server(("127.0.0.1", 0)) as other:
        flag = f"--metrics-listen=127.0.0.1:{other.getsockname()[1]}"
        assert "another program has that port" in refusal(node, flag, try_ports=True)

        node.install(flag)
        assert node.run_command(flag, try_ports=True).exit_code == 0


def test_sidecar_runs_as_the_user_of_a_rootless_apiserver(node):
    uid = os.getuid() or 998
    os.chown(node.pki / "apiserver-etcd-client.key", uid, -1)
    node.patches.mkdir()
    rootless = {"spec": {"securityContext": {"runAsUser": uid, "runAsGroup": 997}}}
    (node.patches / "kube-apiserver.yaml").write_text(yaml.safe_dump(rootless))
    node.write_manifest(patched=True)
    node.write_patches()

    pod = node.write_manifest(patched=True)

    context = sidecar(pod)["securityContext"]
    assert (context["runAsUser"], context["runAsGroup"]) == (uid, 997)
    # It could not write to a host folder that the kubelet made.
    assert Path("/var/lib/etcd-retry-proxy") not in host_paths(pod, sidecar(pod))


def test_a_key_that_the_sidecar_could_not_read_is_refused(node):
    node.write_manifest()
    edit_manifest(node, lambda pod: apiserver(pod).update(securityContext={"runAsUser": os.getuid() + 1}))

    assert f"could not read {node.pki}/apiserver-etcd-client.key" in refusal(node)


def test_folders_are_mounted_only_if_they_hold_no_other_key(node):
    node.write_manifest()
    assert "a private key that it does not need" in refusal(node, "--mount-folders")

    folder = use_external_etcd(node)
    pod = node.install("--mount-folders")
    assert host_paths(pod, sidecar(pod)) == {folder, Path("/var/lib/etcd-retry-proxy")}


def test_a_link_that_leaves_the_mounted_folder_is_refused(node):
    link = use_external_etcd(node) / "ca.crt"
    link.unlink()
    link.symlink_to(node.pki / "etcd/ca.crt")
    node.write_manifest()

    assert f"would not reach {node.pki}/etcd/ca.crt" in refusal(node, "--mount-folders")


def test_mtls_needs_a_certificate_that_apiserver_will_accept(node):
    use_external_etcd(node)
    node.write_manifest()
    client = node.pki / "apiserver-etcd-client"

    assert "pass --cert-file and --key-file" in refusal(node, "--mtls")
    pair = (f"--cert-file={client}.crt", f"--key-file={client}.key")
    assert "is not valid for 127.0.0.1" in refusal(node, "--mtls", *pair)


def test_flags_that_would_break_the_pod_are_refused(node):
    node.write_manifest()

    for flags, cause in {
        ("--image=my proxy",): "--image",
        ("--image=https://example.test/proxy",): "--image",
        ("--memory-request=256m",): "256Mi",
        ("--cpu-request=two",): "250m",
        ("--replicas=0",): "--replicas",
        ("--metrics-listen=unix:///tmp/metrics",): "plain HTTP",
        ("--endpoints=192.0.2.2 192.0.2.3",): "is not a host and a port",
        ("--cert-file=server.crt",): "pass both",
        (f"--output={node.manifest.parent}",): "takes every file for a pod",
        (f"--manifest={node.folder}/missing.yaml",): "pass --before-init",
        ("--in-place",): "only used with --revert",
        (f"--manifest={node.pki}/ca.crt",): "is not kubeadm's static pod",
        ("--", "--retry-window=10"): "is not a duration",
        ("--", "--listen=http://127.0.0.1:1"): "After --, the patches take",
    }.items():
        assert cause in refusal(node, *flags), flags


def test_manifests_that_the_patches_cannot_fit_are_refused(node):
    for change, cause in (
        (lambda pod: apiserver(pod).update(image="kube-apiserver:v1.28.9"), "1.29 or later"),
        (lambda pod: apiserver(pod)["command"].extend(["--etcd-servers", "x:1"]), "kubeadm did not write"),
        (lambda pod: apiserver(pod)["command"].append('--etcd-servers="x:1'), "is not a list"),
        (lambda pod: apiserver(pod)["command"].append("--etcd-cafile=/nowhere/ca"), "none of its hostPath"),
        (lambda pod: pod["spec"].update(initContainers=[{"name": "etcd-retry-proxy"}]), "annotation"),
        (lambda _: (node.pki / "etcd/ca.crt").unlink(), "run this on the node itself"),
    ):
        node.write_manifest()
        edit_manifest(node, change)
        assert cause in refusal(node)


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[3] / "docs/kubeadm.md").read_text()
    cells = " ".join(re.findall(r"^\| (`--.*?) \|", manual, re.MULTILINE))

    options = {name for param in command.params for name in param.opts if name.startswith("--")}
    assert set(re.findall(r"--[\w-]+", cells)) == options
