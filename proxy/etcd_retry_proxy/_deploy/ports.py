"""Whether the sidecars will get their ports. They share the node's network with everything else on it."""

import errno
import re
import socket
from collections.abc import Collection, Sequence
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._deploy import DeployError
from etcd_retry_proxy._deploy.manifest import APISERVER, Manifest, Object

# Known by number, since before `kubeadm init` or `kubeadm join` nothing holds them yet.
_KUBERNETES: Final = {
    **dict.fromkeys((2379, 2380, 2381), "etcd"),
    **dict.fromkeys((10248, 10250), "the kubelet"),
    **dict.fromkeys((10249, 10256), "kube-proxy"),
    10257: "kube-controller-manager",
    10259: "kube-scheduler",
}
_FIRST_UNPRIVILEGED: Final = 1024
_ADVICE: Final = "choose another with --metrics-listen"


def check_distinct(sidecars: dict[str, Settings], manifest: Manifest) -> None:
    owners = {str(port): owner for port, owner in _KUBERNETES.items()}
    owners[manifest.value("--secure-port")] = APISERVER
    for name, settings in sidecars.items():
        for flag, address in _tcp_addresses(settings):
            claim = f"{flag} of {name}"
            if address.port < _FIRST_UNPRIVILEGED:
                raise DeployError(
                    f"the sidecar has no capabilities, so it cannot use port {address.port}; {_ADVICE}"
                )
            if (owner := owners.setdefault(str(address.port), claim)) != claim:
                raise DeployError(f"port {address.port} is needed by both {owner} and {claim}; {_ADVICE}")


def check_free(sidecars: Collection[Settings], running: Collection[Object]) -> None:
    """The `running` sidecars will make way, so their ports count as free."""
    words = (word for container in running for word in container["command"])
    ours = {
        int(found[1]) for word in words if (found := re.fullmatch(r"--(?:metrics-)?listen=.*:(\d+)", word))
    }
    for settings in sidecars:
        for flag, address in _tcp_addresses(settings):
            try:
                _bind(address.host, 0 if address.port in ours else address.port)
            except OSError as error:
                cause = "another program has that port" if error.errno == errno.EADDRINUSE else error.strerror
                raise DeployError(
                    f"the sidecar could not open {flag} {address.authority} on this node: {cause}"
                ) from error


def _bind(host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind((host, port))


def _tcp_addresses(settings: Settings) -> Sequence[tuple[str, Address]]:
    named = [*(("--listen", one) for one in settings.listen), ("--metrics-listen", settings.metrics_listen)]
    return [(flag, address) for flag, address in named if address and address.scheme != "unix"]
