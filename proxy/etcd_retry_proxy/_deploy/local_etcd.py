"""What the node's own etcd demands of its callers, which a listener in front of it must demand too."""

from pathlib import Path
from typing import Final

from etcd_retry_proxy._deploy.manifest import Manifest, read_pod

CRL_FILE: Final = "--client-crl-file"


def revocation_list(apiserver_manifest: Path) -> Path | None:
    """Where etcd's `--client-crl-file` is on the node, if etcd's static pod is there and names one."""
    path = apiserver_manifest.with_name("etcd.yaml")
    if not path.exists():
        return None
    etcd = Manifest(read_pod(path, "etcd"))
    variables = {entry.get("name"): entry.get("value") for entry in etcd.container.get("env") or ()}
    file = variables.get("ETCD_CLIENT_CRL_FILE")
    words = [str(word) for word in (*etcd.container["command"], *(etcd.container.get("args") or ()))]
    # Go's own flags may have one dash, and their value may be the next word.
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, has_value, value = word.partition("=")
        if name in (CRL_FILE, CRL_FILE[1:]):
            file = value if has_value else following
    return etcd.host_path(file) if file else None
