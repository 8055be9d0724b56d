"""What to add to kube-apiserver's pod: a proxy, or several alike, for each etcd cluster that it uses."""

import dataclasses
import itertools
import string
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._deploy import DeployError, certificates
from etcd_retry_proxy._deploy.manifest import (
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    NAME,
    OVERRIDES,
    SERVERS,
    Manifest,
    Object,
    User,
)

_SOCKET_FOLDER: Final = f"/run/{NAME}"
_SOCKET_VOLUME: Final = f"{NAME}-socket"
_LOOPBACK: Final = "127.0.0.1"
_KUBEADM_CLIENT_NAME: Final = "kube-apiserver-etcd-client"
_FIRST_PORT: Final = 23790
# Each proxy has a listener and a metrics port, so the next one's are two further on.
_PORT_STEP: Final = 2
# An older kubelet takes the sidecar for an ordinary init container, and waits for ever for it to exit.
_NATIVE_SIDECARS: Final = (1, 29)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    image: str
    replicas: int
    other_members: tuple[str, ...]
    mtls: bool
    serving_pair: tuple[Path, Path] | None
    revocation_list: Path | None
    mount_folders: bool
    metrics: Address
    cpu: str
    memory: str
    cluster_id: str | None
    serve_flags: tuple[str, ...]
    before_init: bool
    """kubeadm has yet to make the certificates, so those that are missing are taken on trust."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    sidecars: list[Object]
    volumes: list[Object]
    apiserver_mounts: list[Object]
    old_flags: list[str]
    new_flags: list[str]


def plan(manifest: Manifest, options: Options) -> Change:
    manifest.check_flags_are_kubeadms()
    if manifest.version is not None and manifest.version < _NATIVE_SIDECARS:
        raise DeployError("native sidecars need Kubernetes 1.29 or later; use the systemd unit in deploy/")

    files = _files(manifest, options)
    volumes, mounts = _file_mounts(files.values(), manifest.user, options)
    flags = [f"{flag}={file}" for flag, file in files.items()]
    apiserver_mounts = []
    if not options.mtls:
        # In memory, so that a full disk cannot keep the socket from being made.
        volumes.append({"name": _SOCKET_VOLUME, "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": _SOCKET_VOLUME, "mountPath": _SOCKET_FOLDER})
        apiserver_mounts.append({"name": _SOCKET_VOLUME, "mountPath": _SOCKET_FOLDER, "readOnly": True})
    elif name := _client_name(files["--cert"], manifest):
        flags.append(f"--allowed-cn={name}")

    main, overrides = _clusters(manifest)
    clusters: dict[frozenset[Address], list[Address]] = {}
    for members in (main, *overrides.values()):
        clusters.setdefault(frozenset(members), members)
    sidecars: list[Object] = []
    urls: dict[frozenset[Address], list[str]] = {key: [] for key in clusters}
    # Replicas come last, so that adding one changes no other proxy's ports.
    for replica, (cluster, key) in itertools.product(range(options.replicas), enumerate(clusters)):
        proxy = _Proxy(len(sidecars), cluster, replica, options, manifest.user)
        urls[key].append(proxy.url)
        if cluster:
            sidecars.append(proxy.container(clusters[key], flags, mounts))
        else:
            # The other members and the ID are those of the main cluster alone.
            pin = [] if options.cluster_id is None else [f"--cluster-id={options.cluster_id.strip()}"]
            endpoints = _with_other_members(main, manifest, options)
            sidecars.append(proxy.container(endpoints, [*flags, *pin], mounts))
        volumes.append(proxy.state_volume())

    new_flags = [f"{SERVERS}={','.join(urls[frozenset(main)])}"]
    if overrides:
        routes = (f"{name}#{';'.join(urls[frozenset(members)])}" for name, members in overrides.items())
        new_flags.append(f"{OVERRIDES}={','.join(routes)}")
    # With any of its TLS flags set, kube-apiserver would speak TLS on the socket.
    tls_flags = () if options.mtls else (CA_FILE, CERT_FILE, KEY_FILE)
    return Change(
        sidecars=sidecars,
        volumes=volumes,
        apiserver_mounts=apiserver_mounts,
        old_flags=manifest.flags(*tls_flags, SERVERS, OVERRIDES),
        new_flags=new_flags,
    )


@dataclass(frozen=True, slots=True)
class _Proxy:
    index: int
    """Its place among all the sidecars, which gives its ports."""
    cluster: int
    replica: int
    options: Options
    user: User

    @property
    def url(self) -> str:
        if self.options.mtls:
            return f"https://{_LOOPBACK}:{_FIRST_PORT + _PORT_STEP * self.index}"
        return f"unix://{_SOCKET_FOLDER}/etcd{self._suffix}.sock"

    def state_volume(self) -> Object:
        # The kubelet makes a host folder for root alone. Anyone else's state lasts as long as the pod.
        host = {"hostPath": {"path": self._state_folder, "type": "DirectoryOrCreate"}}
        return {"name": self._state_volume, **(host if self.user.uid == 0 else {"emptyDir": {}})}

    def container(self, endpoints: list[Address], flags: list[str], mounts: list[Object]) -> Object:
        metrics = self.options.metrics
        metrics = dataclasses.replace(metrics, port=metrics.port + _PORT_STEP * self.index)
        loopback = "::1" if ":" in metrics.host else _LOOPBACK
        return {
            "name": NAME + self._suffix,
            "image": self.options.image,
            "imagePullPolicy": "IfNotPresent",
            "restartPolicy": "Always",
            "command": [
                NAME,
                "serve",
                f"--endpoints={','.join(map(str, endpoints))}",
                "--discover",
                f"--state-dir={self._state_folder}",
                f"--listen={self.url}",
                f"--metrics-listen={metrics.authority}",
                *flags,
                *self.options.serve_flags,
            ],
            # deploy/monitoring/scrape.yaml finds the proxies by this name.
            "ports": [{"name": f"retry-proxy{_numbered(self.index)}", "containerPort": metrics.port}],
            # No startupProbe: with one, some 1.35 kubelets never restart a crashed kube-apiserver
            # (kubernetes issue 136910). No readinessProbe: kube-apiserver's own already covers etcd.
            "livenessProbe": {
                "httpGet": {
                    "host": loopback if metrics.is_wildcard else metrics.host,
                    "port": metrics.port,
                    "path": "/livez",
                },
                # A stuck proxy is replaced well before kube-apiserver's own probe gives up, at 80 s. It
                # cannot act on SIGTERM, so a long grace would only prolong the outage.
                "initialDelaySeconds": 10,
                "periodSeconds": 5,
                "timeoutSeconds": 5,
                "failureThreshold": 4,
                "terminationGracePeriodSeconds": 5,
            },
            # No limits: throttling or killing the proxy would stall the whole API.
            "resources": {"requests": {"cpu": self.options.cpu, "memory": self.options.memory}},
            "securityContext": {
                # The key and the socket are both owner-only, so the two containers must be one user.
                "runAsUser": self.user.uid,
                "runAsGroup": self.user.gid,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "volumeMounts": [*mounts, {"name": self._state_volume, "mountPath": self._state_folder}],
        }

    @property
    def _suffix(self) -> str:
        # deploy/monitoring/scrape.yaml knows replicas by the letter.
        return _numbered(self.cluster) + (f"-{string.ascii_lowercase[self.replica]}" if self.replica else "")

    @property
    def _state_folder(self) -> str:
        return f"/var/lib/{NAME}{self._suffix}"

    @property
    def _state_volume(self) -> str:
        return f"{NAME}-state{self._suffix}"


def _numbered(index: int) -> str:
    return f"-{index + 1}" if index else ""


def _clusters(manifest: Manifest) -> tuple[list[Address], dict[str, list[Address]]]:
    """The members of the main cluster, and of each resource that is stored elsewhere."""
    overrides = {}
    for entry in manifest.values(OVERRIDES):
        resource, _, servers = entry.partition("#")
        overrides[resource] = _members(OVERRIDES, servers.split(";"), manifest)
    return _members(SERVERS, manifest.values(SERVERS), manifest), overrides


def _members(flag: str, urls: Iterable[str], manifest: Manifest) -> list[Address]:
    tls = any(map(manifest.value, (CA_FILE, CERT_FILE, KEY_FILE)))
    try:
        members = list(dict.fromkeys(parse_endpoint(url, tls=tls) for url in urls if url.strip()))
    except ValueError as error:
        raise DeployError(f"{flag}: {error}") from error
    if not members:
        raise DeployError(f"{flag} names no etcd member")
    for member in members:
        if member.scheme == "unix":
            raise DeployError(f"{flag} names the socket {member}, which the sidecar could not reach")
    return members


def _with_other_members(members: list[Address], manifest: Manifest, options: Options) -> list[Address]:
    if not options.other_members:
        return members
    # A stacked node's own member is then listed twice, which the proxy counts once. Leaving out its address
    # would make the list wrong for every other node.
    return list(dict.fromkeys([*members, *_members("--endpoints", options.other_members, manifest)]))


def _files(manifest: Manifest, options: Options) -> dict[str, Path]:
    """The proxy's flags that name a file, with that file's place on the node."""
    sources = {"--cacert": CA_FILE, "--cert": CERT_FILE, "--key": KEY_FILE}
    files = {
        flag: manifest.host_path(path) for flag, source in sources.items() if (path := manifest.value(source))
    }
    if options.mtls:
        if files.keys() != sources.keys():
            raise DeployError(f"--mtls needs {CA_FILE}, {CERT_FILE} and {KEY_FILE} in the manifest")
        stacked = files["--cacert"].with_name("server.crt"), files["--cacert"].with_name("server.key")
        to_be_made = options.before_init and _is_stacked(manifest)
        if options.serving_pair is None and not to_be_made and not stacked[0].exists():
            raise DeployError(
                f"there is no {stacked[0]} to serve with; pass --cert-file and --key-file, "
                f"valid for {_LOOPBACK} and signed by {files['--cacert']}"
            )
        files["--cert-file"], files["--key-file"] = options.serving_pair or stacked
        files["--trusted-ca-file"] = files["--cacert"]
        if options.revocation_list is not None:
            files["--client-crl-file"] = options.revocation_list
    for flag, file in files.items():
        if options.before_init and not file.exists():
            continue
        certificates.check_readable(file, manifest.user)
        if flag == "--cert-file":
            certificates.check_serves(file, _LOOPBACK)
    return files


def _is_stacked(manifest: Manifest) -> bool:
    return all(member.is_local for member in _clusters(manifest)[0])


def _client_name(certificate: Path, manifest: Manifest) -> str | None:
    if not certificate.exists() and _is_stacked(manifest):
        return _KUBEADM_CLIENT_NAME
    return certificates.common_name(certificate)


def _file_mounts(files: Iterable[Path], user: User, options: Options) -> tuple[list[Object], list[Object]]:
    # kubeadm keeps the CA keys and sa.key beside these files, so by default each is mounted alone. Such a
    # mount follows the inode, which `kubeadm certs renew` keeps: it writes in place.
    paths = list(dict.fromkeys(files))
    if folders := options.mount_folders:
        if missing := [path for path in paths if not path.exists()]:
            raise DeployError(
                f"--mount-folders must see what lies beside {missing[0]}, which is not there yet"
            )
        paths = certificates.folders_to_mount(paths, user)
    volumes: list[Object] = []
    mounts: list[Object] = []
    for number, path in enumerate(paths, start=1):
        name = f"{NAME}-tls-{number}"
        volumes.append(
            {"name": name, "hostPath": {"path": str(path), "type": "Directory" if folders else "File"}}
        )
        mounts.append({"name": name, "mountPath": str(path), "readOnly": True})
    return volumes, mounts
