"""Reading kube-apiserver's static pod, with or without the sidecar in it."""

import copy
import re
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Final

import yaml

from etcd_retry_proxy._config.kubernetes_flags import flag_name, list_entries
from etcd_retry_proxy._deploy import DeployError

Object = dict[str, Any]

APISERVER: Final = "kube-apiserver"
# Every container and volume that the patches add starts with this.
NAME: Final = "etcd-retry-proxy"
# The flags that the patches took away, from which the manifest can be put back with the API down.
REPLACED_FLAGS: Final = "etcd-retry-proxy/replaced-flags"

SERVERS: Final = "--etcd-servers"
OVERRIDES: Final = "--etcd-servers-overrides"
CA_FILE: Final = "--etcd-cafile"
CERT_FILE: Final = "--etcd-certfile"
KEY_FILE: Final = "--etcd-keyfile"
_ETCD_FLAGS: Final = (SERVERS, OVERRIDES, CA_FILE, CERT_FILE, KEY_FILE)


@dataclass(frozen=True, slots=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Manifest:
    """The pod as kubeadm writes it before our patches."""

    pod: Object

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return cls(_without_sidecar(read_pod(path)))

    @property
    def container(self) -> Object:
        container: Object = self.pod["spec"]["containers"][0]
        return container

    @property
    def version(self) -> tuple[int, int] | None:
        tag = re.search(r":v(\d+)\.(\d+)\.", self.container.get("image", ""))
        return (int(tag[1]), int(tag[2])) if tag else None

    @property
    def user(self) -> User:
        """Who kube-apiserver runs as. Its image's own user is root."""
        pod = self.pod["spec"].get("securityContext") or {}
        context = pod | (self.container.get("securityContext") or {})
        return User(
            context.get("runAsUser", 0),
            context.get("runAsGroup", 0),
            tuple(pod.get("supplementalGroups", ())),
        )

    def flags(self, *names: str) -> list[str]:
        """These flags as they are written, in the order of `names`."""
        return [word for name in names for word in self.container["command"] if flag_name(word) == name]

    def value(self, name: str) -> str:
        """A flag of which the last one counts; empty if there is none."""
        return next((word.partition("=")[2] for word in reversed(self.flags(name))), "")

    def values(self, name: str) -> list[str]:
        """The entries of a list flag, which add up when it is repeated."""
        try:
            return [entry for word in self.flags(name) for entry in list_entries(word.partition("=")[2])]
        except ValueError as error:
            raise DeployError(f"{name}: {error}") from error

    def check_flags_are_kubeadms(self) -> None:
        """The patches find each flag by its text, so it must be spelled as kubeadm will write it again."""
        stray = [word for word in self.container.get("args") or () if flag_name(word) in _ETCD_FLAGS]
        stray += [word for word in self.flags(*_ETCD_FLAGS) if "=" not in word]
        if stray:
            raise DeployError(
                f"kubeadm did not write {stray[0]}; expected {flag_name(stray[0])}=VALUE under `command`"
            )

    def host_path(self, path: str) -> Path:
        """Where a file that the container reads is on the node."""
        inside = PurePosixPath(path)
        mounts = [
            m for m in self.container.get("volumeMounts") or () if inside.is_relative_to(m["mountPath"])
        ]
        mount: Object = max(mounts, key=lambda m: len(m["mountPath"]), default={})
        for volume in self.pod["spec"].get("volumes") or ():
            if mount and volume["name"] == mount["name"] and "hostPath" in volume:
                rest = inside.relative_to(mount["mountPath"])
                return Path(volume["hostPath"]["path"], mount.get("subPath", ""), rest)
        raise DeployError(
            f"{self.container['name']} reads {path}, but none of its hostPath volumes holds that"
        )


def read_documents(path: Path) -> list[Any]:
    try:
        return [document for document in yaml.safe_load_all(path.read_bytes()) if document is not None]
    except OSError as error:
        raise DeployError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise DeployError(f"{path} is not YAML: {' '.join(str(error).split())}") from error


def read_pod(path: Path, name: str = APISERVER) -> Object:
    """The static pod as it stands."""
    match read_documents(path):
        case [
            {"kind": "Pod", "metadata": {}, "spec": {"containers": [{"command": [*_]} as first, *_]}} as pod
        ]:
            if first.get("name") == name:
                return dict(pod)
    raise DeployError(f"{path} is not kubeadm's static pod for {name}")


def sidecars_of(pod: Object) -> list[Object]:
    return [one for one in pod["spec"].get("initContainers") or () if one["name"].startswith(NAME)]


def _without_sidecar(patched: Object) -> Object:
    pod = copy.deepcopy(patched)
    spec, apiserver = pod["spec"], pod["spec"]["containers"][0]
    annotation = (pod["metadata"].get("annotations") or {}).pop(REPLACED_FLAGS, None)
    if annotation is None:
        if sidecars_of(pod):
            raise DeployError(
                f"the manifest has the sidecar but no {REPLACED_FLAGS} annotation, so etcd's own address is "
                "lost; have kubeadm write the manifest without the patches first"
            )
        return pod

    replaced = shlex.split(annotation)
    names = {flag_name(word) for word in replaced}
    # The patches' own flags have dashes. Any other spelling that is still there is the user's.
    others = [word for word in apiserver["command"] if str(word).partition("=")[0] not in names]
    apiserver["command"] = others + replaced
    for owner, key in ((spec, "initContainers"), (spec, "volumes"), (apiserver, "volumeMounts")):
        if kept := [item for item in owner.pop(key, None) or () if not item["name"].startswith(NAME)]:
            owner[key] = kept
    return pod
