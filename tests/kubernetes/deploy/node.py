"""A control-plane node's files, written by the real kubeadm into a temporary folder."""

import contextlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import yaml
from click.testing import CliRunner

from etcd_retry_proxy._cli import main
from etcd_retry_proxy._deploy import ports
from tools import toolchain

IMAGE = "example.test/etcd-retry-proxy:1"
NODE_IP = "192.0.2.1"

# kubeadm reads 127.0.0.1 as "the routable address on lo". So it runs in a network namespace of its own, whose
# lo has one. There it can reach nothing, and what it writes does not depend on this machine's addresses.
_GIVE_LO_AN_ADDRESS = f"""
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1
address = socket.inet_aton("{NODE_IP}")
with socket.socket() as s:
    fcntl.ioctl(s, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    fcntl.ioctl(s, SIOCSIFADDR, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, address))
os.execv(sys.argv[1], sys.argv[1:])
"""


class KubeadmError(Exception):
    pass


class Node:
    """`cluster` holds extra fields of the ClusterConfiguration, and is read at each run of kubeadm."""

    def __init__(self, folder, **cluster):
        self.folder = folder
        self.cluster = cluster
        self.pki = folder / "pki"
        self.patches = folder / "patches"
        self.manifest = folder / "manifests" / "kube-apiserver.yaml"
        self.manifest.parent.mkdir(parents=True)

    def kubeadm(self, *words, patched=False, env=None):
        init = {
            "localAPIEndpoint": {"advertiseAddress": "127.0.0.1"},
            "nodeRegistration": {"name": "node", "criSocket": f"unix://{self.folder}/cri.sock"},
        }
        if patched:
            init["patches"] = {"directory": str(self.patches)}
        cluster = {
            "kubernetesVersion": f"v{toolchain.kubernetes_version()}.0",
            "certificatesDir": str(self.pki),
            **self.cluster,
            "apiServer": {"certSANs": ["127.0.0.1"], **self.cluster.get("apiServer", {})},
        }
        config = self.folder / "kubeadm.yaml"
        config.write_text(
            yaml.safe_dump_all(
                {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": kind, **fields}
                for kind, fields in (("InitConfiguration", init), ("ClusterConfiguration", cluster))
            )
        )
        isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-Sc", _GIVE_LO_AN_ADDRESS]
        run = subprocess.run(
            [*isolated, toolchain.path("kubeadm"), *words, f"--config={config}"],
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            check=False,
        )
        if run.returncode:
            raise KubeadmError(run.stderr)

    def write_manifest(self, *, patched=False):
        """Have kubeadm write kube-apiserver's static pod, and return it."""
        # Only a dry run lets us choose where the file goes.
        with tempfile.TemporaryDirectory(dir=self.folder) as output:
            phase = ("init", "phase", "control-plane", "apiserver", "--dry-run")
            self.kubeadm(*phase, patched=patched, env={"KUBEADM_INIT_DRYRUN_DIR": output})
            Path(output, self.manifest.name).replace(self.manifest)
        return yaml.safe_load(self.manifest.read_text())

    def run_command(self, *flags, try_ports=False):
        """Unless `try_ports`, it does not matter what else listens on this machine."""
        words = [f"--manifest={self.manifest}", f"--output={self.patches}", f"--image={IMAGE}", *flags]
        command = ["kubeadm-patches", *map(str, words)]
        # The command runs an event loop of its own, and a test may be running one.
        with (
            contextlib.nullcontext() if try_ports else mock.patch.object(ports, "check_free"),
            ThreadPoolExecutor() as pool,
        ):
            return pool.submit(CliRunner().invoke, main, command, catch_exceptions=False).result()

    def write_patches(self, *flags):
        result = self.run_command(*flags)
        assert result.exit_code == 0, result.output
        return {file.name: file.read_text() for file in self.patches.iterdir()}

    def install(self, *flags):
        """The whole way from a stock node to a patched manifest."""
        self.write_manifest()
        self.write_patches(*flags)
        return self.write_manifest(patched=True)


def apiserver(pod):
    return pod["spec"]["containers"][0]


def sidecar(pod, index=0):
    return pod["spec"]["initContainers"][index]


def flag_values(container, name):
    return [word.partition("=")[2] for word in container["command"] if word.partition("=")[0] == name]


def extra_args(**flags):
    return {"extraArgs": [{"name": name.replace("_", "-"), "value": value} for name, value in flags.items()]}
