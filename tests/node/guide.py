"""Follows docs/kubeadm.md on a node, with the page's own commands."""

import re
import textwrap

from tests.node import images

_PAGE = (images.REPOSITORY / "docs/kubeadm.md").read_text()
_BLOCKS = [textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?) *```", _PAGE, re.DOTALL)]


def _block(marker):
    [block] = [block for block in _BLOCKS if marker in block]
    return block


FUNCTION = _block("etcd-retry-proxy() {")
WRITE_PATCHES = _block("check --manifest")
APPLY = _block("upgrade node phase control-plane")
CHECK = _block("check --running")
STATUS = _block("etcd-retry-proxy status")
INIT = _block("kubeadm init")
NO_BYPASS = _block("pidof kube-apiserver")
UPGRADE = _block("upgrade apply")
REVERT = _block("--revert")


async def follow(node, *steps, image=None, nodes=None, check=True, **variables):
    """Runs each step in a shell that is prepared as the page says. Returns the last one's result."""
    variables |= {"IMAGE": (image or images.proxy()).name, "NODES": nodes or node.address}
    for step in steps:
        done = await node.sh(FUNCTION + step, check=check, **variables)
    return done
