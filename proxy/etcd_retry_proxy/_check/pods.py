"""Finding the proxies in a manifest: a Pod, a workload that has a pod template, or a strategic patch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Final

import yaml

from etcd_retry_proxy._config.kubernetes_flags import flag_name, list_entries

Object = dict[str, Any]

_PROGRAMS: Final = ("etcd-retry-proxy", "etcd_retry_proxy")
_REFERENCE: Final = re.compile(r"\$\$|\$\((\w+)\)")


@dataclass(frozen=True, slots=True)
class Sidecar:
    name: str
    arguments: list[str]
    """Those after `serve`."""
    environment: dict[str, str]
    unresolved: list[str]
    """Sources of variables that only the cluster can read."""
    mounts: dict[PurePosixPath, Path | None]
    """Where each is on the node, if it is a hostPath."""

    def holds(self, path: Path | str) -> bool:
        """Whether the path is in one of the container's volumes."""
        return any(Path(path).is_relative_to(mount) for mount in self.mounts)

    def locate(self, path: Path) -> Path:
        """Where this process finds a file of the container's."""
        for mount in sorted(self.mounts, reverse=True):
            if path.is_relative_to(mount):
                on_node = self.mounts[mount]
                return on_node / path.relative_to(mount) if on_node else path
        return path


@dataclass(frozen=True, slots=True)
class Pod:
    sidecars: list[Sidecar]
    etcd_servers: list[str]
    """What kube-apiserver dials, if its command is in the manifest."""
    data_prefix: str | None


def read_pods(text: bytes, environment: dict[str, str]) -> list[Pod]:
    """The pods that have a proxy. `environment` stands in for variables from Secrets and the like.

    Raises ValueError, whose message follows the file's name.
    """
    try:
        specs = _specs(list(yaml.safe_load_all(text)), set())
        pods = [pod for spec in specs if (pod := _pod(spec, environment)).sidecars]
    except yaml.YAMLError as error:
        raise ValueError(f"is not YAML: {_where(error)}") from None
    except (AttributeError, KeyError, TypeError):
        raise ValueError("has a pod whose containers or volumes are not as Kubernetes defines them") from None
    if not pods:
        raise ValueError("has no container that runs `etcd-retry-proxy serve`; were the patches applied?")
    return pods


def _where(error: yaml.YAMLError) -> str:
    """The library's own text quotes the line, which could hold a password."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, in line {error.problem_mark.line + 1}"
    return "it is not text"


def _specs(node: object, seen: set[int]) -> Iterator[Object]:
    if id(node) in seen:  # YAML's anchors can form a loop.
        return
    seen.add(id(node))
    if isinstance(node, dict) and node.keys() & {"containers", "initContainers"}:
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _specs(child, seen)


def _pod(spec: Object, environment: dict[str, str]) -> Pod:
    sidecars, data_prefix = [], None
    servers: list[str] = []
    for container in (*(spec.get("initContainers") or ()), *(spec.get("containers") or ())):
        variables, unresolved = _variables(container, environment)
        command = container.get("command") or ()
        words = [_expand(str(word), variables) for word in (*command, *(container.get("args") or ()))]
        if (arguments := _after_serve(words, container)) is not None:
            mounts = _mounts(container, spec)
            sidecars.append(Sidecar(container["name"], arguments, variables, unresolved, mounts))
        elif lists := _values(words, "--etcd-servers"):
            entries = _entries([*lists, *_values(words, "--etcd-servers-overrides")])
            urls = (url.strip() for entry in entries for url in entry.rpartition("#")[2].split(";"))
            servers += filter(None, urls)
            prefix = (_values(words, "--etcd-prefix") or ["/registry"])[-1]
            data_prefix = f"/{prefix.strip('/')}/".replace("//", "/")
    return Pod(sidecars, servers, data_prefix)


def _after_serve(words: list[str], container: Object) -> list[str] | None:
    if not container.get("command") and any(name in container.get("image", "") for name in _PROGRAMS):
        words = [_PROGRAMS[0], *words]  # The image's entry point.
    for at, word in enumerate(words):
        if PurePosixPath(word).name in _PROGRAMS and words[at + 1 : at + 2] == ["serve"]:
            return words[at + 2 :]
    return None


def _values(words: list[str], flag: str) -> list[str]:
    return [
        word.partition("=")[2] if "=" in word else following
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if flag_name(word) == flag
    ]


def _entries(lists: list[str]) -> list[str]:
    try:
        return [entry for text in lists for entry in list_entries(text)]
    except ValueError as error:
        raise ValueError(f"has a bad flag: {error}") from None


def _variables(container: Object, ours: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    variables: dict[str, str] = {}
    unresolved = ["envFrom"] if container.get("envFrom") else []
    if unresolved:
        variables |= ours
    for entry in container.get("env") or ():
        name = entry["name"]
        if "valueFrom" not in entry:
            variables[name] = _expand(str(entry.get("value", "")), variables)
        elif name in ours:
            variables[name] = ours[name]
        else:
            unresolved.append(name)
    return variables, unresolved


def _expand(text: str, variables: dict[str, str]) -> str:
    """As the kubelet does: `$(NAME)` is replaced if it is known, and `$$` is one dollar sign."""
    return _REFERENCE.sub(lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


def _mounts(container: Object, spec: Object) -> dict[PurePosixPath, Path | None]:
    on_node = {v["name"]: v["hostPath"]["path"] for v in spec.get("volumes") or () if "hostPath" in v}
    return {
        PurePosixPath(mount["mountPath"]): (
            Path(on_node[mount["name"]], mount.get("subPath", "")) if mount["name"] in on_node else None
        )
        for mount in container.get("volumeMounts") or ()
    }
