"""The Helm chart, as the real Helm renders it. test_running_pod.py installs and runs it."""

import json
from pathlib import Path

import pytest
import yaml

from etcd_retry_proxy._cli.flags import settings_of
from etcd_retry_proxy._version import VERSION
from tests.kubernetes.deploy.chart import CHART, helm, manual_values, render

MONITORING = CHART.parents[1] / "monitoring"
PROMETHEUS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
EVERYTHING = {
    "etcd": {
        "endpoints": [" HTTPS://Etcd-0.etcd:2379/ ", "https://192.0.2.1:2379", "https://[2001:db8::1]:2379"],
        "tlsServerName": "etcd.example",
        "clusterID": "0012e4",
        "discover": True,
        "user": "proxy",
        "passwordSecret": "etcd-password",
    },
    "listener": {"crlSecret": "revoked", "allowedCN": ["one: #two", 'a "$(HOME)"']},
    "moveLeader": True,
    "retryWindow": 0,
    "maxHeldCalls": 1_000_000,
    "maxHeldBytes": "2047Mi",
    "networkPolicy": {"scrapers": PROMETHEUS},
    "monitoring": {"podMonitor": True, "prometheusRule": True, "dashboard": True, "labels": {"release": "p"}},
}


def container_of(objects):
    [container] = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    return container


def settings_in(objects, folder):
    """What `serve` makes of the command. Each file that it names must be in a mounted Secret."""
    (folder / "password").write_text("secret")
    container = container_of(objects)
    flags = [word.replace("$$", "$") for word in container["command"][2:]]
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    for path in (Path(flag.partition("=")[2]) for flag in flags if "=/etc/" in flag or "=/var/" in flag):
        assert any(path.is_relative_to(mount) for mount in mounts), path
    return settings_of([flag.replace("/etc/etcd-password", str(folder)) for flag in flags], {})


async def test_defaults_are_safe(tmp_path):
    objects = await render(tmp_path, {})

    assert objects.keys() == {"Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"}
    settings = settings_in(objects, tmp_path)
    assert [listener.scheme for listener in settings.listen] == ["https"]
    assert settings.trusted_ca_file
    assert not settings.allow_unauthenticated_clients
    assert not settings.move_leader
    assert settings.state_dir
    assert objects["Deployment"]["spec"]["replicas"] == 2
    assert container_of(objects)["image"].endswith(f":{VERSION}")
    [rule] = objects["NetworkPolicy"]["spec"]["ingress"]
    assert rule["ports"] == [{"port": settings.listen[0].port}]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"etcd-retry-proxy/client": "true"}}}]
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"] == {"matchLabels": labels}
    assert objects["NetworkPolicy"]["spec"]["podSelector"] == {"matchLabels": labels}


async def test_every_value_reaches_serve_as_it_was_typed(tmp_path):
    objects = await render(tmp_path, EVERYTHING)

    settings = settings_in(objects, tmp_path)
    assert [endpoint.host for endpoint in settings.endpoints] == ["etcd-0.etcd", "192.0.2.1", "2001:db8::1"]
    assert (settings.cluster_id, settings.user, settings.tls_server_name) == (0x12E4, "proxy", "etcd.example")
    assert settings.allowed_cn == set(EVERYTHING["listener"]["allowedCN"])
    assert '--allowed-cn=a "$$(HOME)"' in container_of(objects)["command"]
    assert (settings.retry_window, settings.max_held_calls, settings.max_held_bytes) == (0, 10**6, 2047 << 20)
    assert settings.client_crl_file
    assert settings.discover
    assert settings.exactly_once
    assert settings.move_leader


@pytest.mark.parametrize(("secret", "scheme"), [("", "http"), ("serving", "https")])
async def test_clients_go_unchecked_only_on_request(tmp_path, secret, scheme):
    values = {
        "etcd": {"endpoints": ["http://etcd:2379"], "tlsSecret": ""},
        "listener": {"tlsSecret": secret, "allowUnauthenticatedClients": True},
    }

    settings = settings_in(await render(tmp_path, values), tmp_path)

    assert (settings.listen[0].scheme, settings.trusted_ca_file, settings.cert) == (scheme, None, None)


async def test_packaged_chart_passes_lint_and_holds_the_one_copy_of_the_monitoring(tmp_path):
    await helm(tmp_path, "package", CHART, f"--destination={tmp_path}")
    package = tmp_path / f"etcd-retry-proxy-{VERSION}.tgz"
    await helm(tmp_path, "lint", "--strict", package, values=[manual_values(), EVERYTHING])

    objects = await render(tmp_path, EVERYTHING, package)

    rules, monitor = (
        yaml.safe_load((MONITORING / f"{n}.yaml").read_text()) for n in ("prometheus-rule", "pod-monitor")
    )
    assert objects["PrometheusRule"]["spec"] == rules["spec"]
    assert objects["PodMonitor"]["spec"] == {
        "podMetricsEndpoints": monitor["spec"]["podMetricsEndpoints"],
        "selector": objects["Deployment"]["spec"]["selector"],
    }
    [dashboard] = objects["ConfigMap"]["data"].values()
    assert json.loads(dashboard) == json.loads((MONITORING / "dashboard.json").read_text())
    assert objects["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    for kind in ("PrometheusRule", "PodMonitor", "ConfigMap"):
        assert objects[kind]["metadata"]["labels"]["release"] == "p"
    assert objects["NetworkPolicy"]["spec"]["ingress"][1] == {"ports": [{"port": 23791}], "from": PROMETHEUS}


BAD_ENDPOINTS = (
    *(
        "https://etcd",
        "etcd 0:2379",
        "https://a:1,https://b:2",
        "https://a:0",
        "https://a:65536",
        "grpc://a:1",
    ),
    *(
        "https://10.0.0.256:1",
        "https://10.0.1:1",
        "https://[1::2::3]:1",
        "https://[1:2]:1",
        "https://u:hidden@a:1",
    ),
    *("https://localhost:23790", "https://[::1]:23790", "http://plaintext:2379"),
)


@pytest.mark.parametrize(
    ("name", "bad_values"),
    [
        ("etcd.endpoints", [[], "https://a:1", *([url] for url in BAD_ENDPOINTS)]),
        ("etcd.clusterID", ["main", "0", 1234, "1" * 21]),
        ("etcd.tlsServerName", ["two words"]),
        ("etcd.user", ["no-password", "name:password"]),
        ("etcd.passwordSecret", ["no-user"]),
        ("listener.tlsSecret", [""]),
        ("image.repository", [""]),
        ("receiptPrefix", ["", " / ", "/registry", "/registry/receipts/"]),
        ("retryWindow", [10, "10", "-1s", "soon"]),
        ("maxHeldBytes", ["2Gi", "2048Mi", "0Mi", "lots"]),
        ("maxHeldCalls", [0]),
        ("tlsMinVersion", ["TLS1.1"]),
        ("monitoring.podMonitor", [True]),
        ("exactlyonce", [True]),
    ],
)
async def test_bad_values_are_refused_by_name(tmp_path, name, bad_values):
    *parent, leaf = name.split(".")
    for bad in bad_values:
        values = {parent[0]: {leaf: bad}} if parent else {leaf: bad}
        done = await helm(tmp_path, "template", CHART, values=[manual_values(), values], check=False)
        assert done.returncode, bad
        assert leaf in done.stderr, (bad, done.stderr)
        assert "hidden" not in done.stderr
