"""A change to the pod, spelled as kubeadm's patch files.

`--etcd-servers` adds up when repeated, so the old one has to go. A JSON patch removes only by position, and
positions shift with every extra flag and between releases. A strategic patch can remove by value, but says
nothing if the value has changed, which would leave a way around the proxy. So there are three steps:

1. append the new flags;
2. have the strategic patch sort the old flags, found by value, after the new ones;
3. test that the list ends with them, and remove them.

The patches thus fit wherever the flags stand, and kubeadm stops if etcd's flags are no longer what they were.
"""

import shlex
from typing import Any, Final

import yaml

from etcd_retry_proxy._deploy.manifest import APISERVER, NAME, REPLACED_FLAGS
from etcd_retry_proxy._deploy.sidecar import Change

_CONTAINER: Final = "/spec/containers/0"
# kubeadm applies patches in name order. `_` sorts after `+`, `-`, `.` and digits, so the user's come first.
_FILE_PREFIX: Final = f"{APISERVER}_{NAME}"
_HEADER: Final = f"# Written by `{NAME} kubeadm-patches`; keep all three files together."


def render(change: Change) -> dict[str, str]:
    """Each file's name and text."""
    append = [
        {"op": "test", "path": f"{_CONTAINER}/name", "value": APISERVER},
        *({"op": "add", "path": f"{_CONTAINER}/command/-", "value": flag} for flag in change.new_flags),
    ]
    apiserver: dict[str, Any] = {
        "name": APISERVER,
        "$setElementOrder/command": [*change.new_flags, *change.old_flags],
    }
    if change.apiserver_mounts:
        apiserver["volumeMounts"] = change.apiserver_mounts
    sidecar = {
        "metadata": {"annotations": {REPLACED_FLAGS: shlex.join(change.old_flags)}},
        "spec": {"containers": [apiserver], "initContainers": change.sidecars, "volumes": change.volumes},
    }
    last = f"{_CONTAINER}/command/-1"
    remove = [
        operation
        for flag in reversed(change.old_flags)
        for operation in ({"op": "test", "path": last, "value": flag}, {"op": "remove", "path": last})
    ]
    steps = {
        "1+json": ("Points kube-apiserver at the proxy.", append),
        "2+strategic": ("Adds the sidecar, and moves the old etcd flags to the end.", sidecar),
        "3+json": (
            "Removes the old etcd flags. If a test fails they have changed: write the patches anew.",
            remove,
        ),
    }
    return {
        f"{_FILE_PREFIX}-{step}.yaml": f"{_HEADER}\n# {purpose}\n{dump(patch)}"
        for step, (purpose, patch) in steps.items()
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def dump(document: object) -> str:
    """YAML with no anchors or folded lines, for someone who has to edit it in a hurry."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=1 << 16)
