"""The manifest that `kubeadm init` is going to write, as far as it concerns etcd.

This follows `getAPIServerCommand` in kubeadm's app/phases/controlplane/manifests.go (1.34). Should a later
kubeadm choose other flags, it stops at the patches' own test, so a wrong guess is never applied.
"""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Final, TypeVar

from etcd_retry_proxy._deploy import DeployError
from etcd_retry_proxy._deploy.local_etcd import CRL_FILE
from etcd_retry_proxy._deploy.manifest import (
    APISERVER,
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    SERVERS,
    Manifest,
    Object,
    read_documents,
)

T = TypeVar("T")

_CERTIFICATES: Final = "/etc/kubernetes/pki"


def expected_manifest(config: Path | None) -> Manifest:
    """`config` is the file for `kubeadm init --config`. Without one, kubeadm's defaults apply."""
    return _read(config, _manifest)


def expected_revocation_list(config: Path | None) -> Path | None:
    """Stacked etcd's `--client-crl-file`. kubeadm mounts etcd's folders at their own paths."""

    def find(cluster: Object, _init: Object) -> Path | None:
        file = dict(_extra_flags((cluster.get("etcd") or {}).get("local") or {})).get(CRL_FILE)
        return Path(file) if file else None

    return _read(config, find)


def _read(config: Path | None, conclude: Callable[[Object, Object], T]) -> T:
    if config is None:
        return conclude({}, {})
    kinds = {part.get("kind"): part for part in read_documents(config) if isinstance(part, dict)}
    cluster, init = kinds.get("ClusterConfiguration"), kinds.get("InitConfiguration")
    if cluster is None and init is None:
        raise DeployError(f"{config} holds no ClusterConfiguration and no InitConfiguration")
    try:
        return conclude(cluster or {}, init or {})
    except (AttributeError, KeyError, TypeError) as error:
        raise DeployError(
            f"{config} has a field of the wrong shape; `kubeadm config validate --config {config}` names it"
        ) from error


def _manifest(cluster: Object, init: Object) -> Manifest:
    certificates = PurePosixPath(cluster.get("certificatesDir") or _CERTIFICATES)
    etcd, apiserver = cluster.get("etcd") or {}, cluster.get("apiServer") or {}
    endpoint = init.get("localAPIEndpoint") or {}
    folders = {str(certificates): str(certificates)}
    if external := etcd.get("external"):
        files = {CA_FILE: "caFile", CERT_FILE: "certFile", KEY_FILE: "keyFile"}
        flags = {flag: external[field] for flag, field in files.items() if external.get(field)}
        folders |= {str(parent): str(parent) for parent in (PurePosixPath(f).parent for f in flags.values())}
        flags[SERVERS] = ",".join(external["endpoints"])
    else:
        loopback = "[::1]" if ":" in (endpoint.get("advertiseAddress") or "") else "127.0.0.1"
        advertised = dict(_extra_flags(etcd.get("local") or {})).get("--advertise-client-urls")
        flags = {
            CA_FILE: certificates / "etcd/ca.crt",
            CERT_FILE: certificates / "apiserver-etcd-client.crt",
            KEY_FILE: certificates / "apiserver-etcd-client.key",
            SERVERS: advertised or f"https://{loopback}:2379",
        }
    flags["--secure-port"] = endpoint.get("bindPort") or 6443
    folders |= {volume["mountPath"]: volume["hostPath"] for volume in apiserver.get("extraVolumes") or ()}

    extra = _extra_flags(apiserver)
    kept = [(flag, value) for flag, value in flags.items() if flag not in dict(extra)]
    container = {
        "name": APISERVER,
        "image": f"{APISERVER}:v{str(cluster.get('kubernetesVersion')).removeprefix('v')}",
        "command": [APISERVER, *(f"{flag}={value}" for flag, value in (*kept, *extra))],
        "volumeMounts": [{"name": inside, "mountPath": inside} for inside in folders],
    }
    volumes = [{"name": inside, "hostPath": {"path": outside}} for inside, outside in folders.items()]
    return Manifest({"spec": {"containers": [container], "volumes": volumes}})


def _extra_flags(component: Object) -> list[tuple[str, str]]:
    extra = component.get("extraArgs") or []
    # A map in kubeadm's v1beta3, and a list since.
    pairs = extra.items() if isinstance(extra, dict) else ((one["name"], one["value"]) for one in extra)
    return [(f"--{name}", value) for name, value in pairs]
