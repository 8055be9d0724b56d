"""Control-plane nodes with a real kubelet and containerd, on a network that leads nowhere else."""

import contextlib
import ctypes
import json
import os
import shlex
import ssl
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import yaml

from etcd_retry_proxy._lab.process import Process
from tests.node import images
from tests.support.kubernetes import Apiserver
from tests.support.metrics import Metrics
from tests.support.running import eventually, run
from tools import toolchain

MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml"
PATCHES = "/etc/kubernetes/patches"
PKI = "/etc/kubernetes/pki"
CONFIG = "/etc/kubernetes/kubeadm.yaml"
SIDECAR = "etcd-retry-proxy"

# Blocks that are reserved for documentation.
_NODES, _PODS = "192.0.2.{}", "198.51.100.{}/26"
SERVICES = "203.0.113.0/28"
_GATEWAY = _NODES.format(254)
_CLONE_NEWNET = 0x40000000
# There is no systemd, and no cgroup to write to.
_KUBELET = {
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": ["none"],
    "failSwapOn": False,
    "featureGates": {"KubeletInUserNamespace": True},
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    # kubeadm waits for the static pods to appear in the API, which can take one such period.
    "syncFrequency": "5s",
    # An image that is collected could never be pulled again.
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "0%"},
}
# The nodes run no CoreDNS either.
_UNMET_CHECKS = ["SystemVerification", "Swap", "CoreDNSUnsupportedPlugins", "CoreDNSMigration"]
# Before an upgrade, kubeadm gives a job 15 s to complete, which a busy machine misses.
_UNMET_CHECKS += ["CreateJob"]
_REGISTRATION = {"ignorePreflightErrors": _UNMET_CHECKS, "taints": []}


@contextlib.contextmanager
def closed_network():
    """Moves this thread into a new network, which has nothing but a bridge for the nodes."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        assert libc.unshare(_CLONE_NEWNET) == 0, f"this needs root: {os.strerror(ctypes.get_errno())}"
        try:
            _ip("link set lo up", "link add nodes up type bridge", f"address add {_GATEWAY}/24 dev nodes")
            # A new network copies this from the machine's. Without it, the nodes' default route ends here.
            Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def address_of(number):
    return _NODES.format(number)


class Machine:
    """A host as kubeadm expects it: the programs and images of `release` are there, and no cluster yet.

    Its files live in memory, and its processes and mounts end with its first process.
    """

    PREFLIGHT_FLAG = f"--ignore-preflight-errors={','.join(_UNMET_CHECKS)}"

    def __init__(self, number, release=images.CURRENT):
        self.name, self.address = f"node{number}", address_of(number)
        self.release = release
        self._pods = _PODS.format(64 * number)
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        try:
            await self._boot()
            await self.install(self.release)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _boot(self):
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (self._folder / "empty").mkdir()
        self._cache = toolchain.path("kubectl").parents[2]
        folders = [f"{self._cache}:{self._cache}:ro", f"{images.HERE}:/boot:ro"]
        environment = ["env", "-i", *(f"{key}={value}" for key, value in images.ENVIRONMENT.items())]
        boot = ["sh", "/boot/boot.sh", self.name, self.address, self._pods]
        command = [*environment, *images.enter(self._folder / "empty", folders, "--net"), *boot]
        outer = Process(command, self._folder / "boot.log")
        self._stack.push_async_callback(outer.kill)

        async def booted():
            children = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
            self._pid = children
            return bool(children) and self.file("/run/booted").exists()

        await outer.wait_until(booted, "the node has booted", 60)
        self._stack.push_async_callback(self._halt, outer)
        _ip(f"link add {self.name} up master nodes type veth peer name eth0 netns {self._pid}")
        self._stack.callback(_ip, f"link delete {self.name}")
        await self.sh(f"""
            ip link set lo up
            ip link set eth0 up
            ip address add {self.address}/24 dev eth0
            ip route add default via {_GATEWAY}
            echo 1 > /proc/sys/net/ipv4/ip_forward
            ln -s {toolchain.path("kubectl")} /usr/local/bin/
        """)
        await eventually(lambda: self.sh("ctr version"), 60)

    async def _halt(self, outer):
        """`unshare` exits only when every process of the node is gone."""
        os.kill(int(self._pid), 9)
        await outer.wait()

    def file(self, path):
        return Path(f"/proc/{self._pid}/root{path}")

    async def sh(self, script, *, check=True, timeout=400, **variables):
        """Runs `script` as root on the node, up to its first failing command."""
        variables = images.ENVIRONMENT | {"KUBECONFIG": "/etc/kubernetes/admin.conf"} | variables
        inside = ["nsenter", f"--target={self._pid}", "--mount", "--pid", "--net", "--uts", "--ipc"]
        environment = ["env", "-i", *(f"{key}={value}" for key, value in variables.items())]
        command = [*inside, *environment, "bash", "-ec", script]
        return await run(*command, check=check, timeout=timeout, stdin=subprocess.DEVNULL)

    async def install(self, release):
        """What a package manager and `kubeadm config images pull` would do."""
        self.release = release
        image = images.control_plane(release)
        await self.load(image)
        await self.sh(f"""
            ln -sf {release.programs}/kubeadm {release.programs}/kubelet /usr/local/bin/
            names=$(kubeadm config images list --kubernetes-version {release.version} \
                --image-repository example.test)
            ctr -n k8s.io images tag --force {image.name} example.test/pause:node $names
        """)

    async def load(self, image):
        await self.sh(f"ctr -n k8s.io images import {image.archive}")

    def configure(self, *, patched=False, certificate_key=None):
        """Writes the configuration for `kubeadm init`."""
        init = {"localAPIEndpoint": {"advertiseAddress": self.address}, "nodeRegistration": _REGISTRATION}
        cluster = {
            "kubernetesVersion": f"v{self.release.version}",
            "imageRepository": "example.test",
            "controlPlaneEndpoint": f"{self.address}:6443",
            "networking": {"serviceSubnet": SERVICES},
            "dns": {"disabled": True},
            "proxy": {"disabled": True},
            "encryptionAlgorithm": "ECDSA-P256",
        }
        if patched:
            init["patches"] = {"directory": PATCHES}
        if certificate_key:
            init["certificateKey"] = certificate_key
        documents = [
            {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration", **init},
            {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", **cluster},
            {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", **_KUBELET},
        ]
        self.file(CONFIG).parent.mkdir(exist_ok=True)
        self.file(CONFIG).write_text(yaml.safe_dump_all(documents))

    async def kubectl(self, *words):
        return (await self.sh(shlex.join(["kubectl", *words]))).stdout

    async def pod(self, name=None, namespace="kube-system"):
        name = name or f"kube-apiserver-{self.name}"
        return json.loads(await self.kubectl("get", "pod", name, "-n", namespace, "-o", "json"))

    async def reports_sidecar(self, **expected):
        """Waits until the kubelet has told the API that the sidecar's status has these fields."""

        async def reported():
            status = (await self.pod())["status"]["initContainerStatuses"][0]
            assert {field: status[field] for field in expected} == expected
            return True

        await eventually(reported, 90, interval=1, ignoring=[KeyError])

    async def metric(self, name, **labels):
        return (await sidecar_metrics(self.address)).sum(f"etcd_retry_proxy_{name}", **labels)

    async def route_to_pod(self, name, namespace):
        """Makes the pod reachable from the tests, and returns its address."""
        address = (await self.pod(name, namespace))["status"]["podIP"]
        _ip(f"route replace {address} via {self.address}")
        return address

    async def start_kube_proxy(self):
        """Runs it as a process of the node, and makes every Service reachable from the tests."""
        # The size of the connection table is the whole machine's, and 0 leaves it alone.
        await self.sh(f"""
            {self.release.programs}/kube-proxy --kubeconfig $KUBECONFIG --proxy-mode iptables \
                --conntrack-max-per-core 0 > /var/log/kube-proxy.log 2>&1 &
        """)
        _ip(f"route replace {SERVICES} via {self.address}")

    def pids(self, program):
        """The node's processes that run `program` or `program serve`, as the node numbers them."""
        found = []
        for process in self.file("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                words = [Path(word).name for word in (process / "cmdline").read_text().split("\0")]
                if words[0] == program or words[1:3] == [program, "serve"]:
                    found.append(int(process.name))
        return found

    def logs(self):
        """The end of each log that might explain a failure."""
        logs = [
            self.file("/var/log/kubelet.log"),
            self.file("/var/log/kube-proxy.log"),
            *self.file("/var/log/pods").glob("*kube-apiserver*/*/*.log"),
            *self.file("/var/log/pods").glob(f"*_{SIDECAR}-*/*/*.log"),
        ]
        return {
            f"{self.name} {'/'.join(log.parts[-3:])}": "\n".join(log.read_text().splitlines()[-25:])
            for log in logs
            if log.exists()
        }


class Api:
    """An administrator's client of the kube-apiserver at `address`, as `KubernetesLoad` takes it."""

    def __init__(self, machine, address=None, port=6443):
        self._machine = machine
        self._url = f"https://{address or machine.address}:{port}"
        # A hosted kube-apiserver lacks the role binding that kubeadm makes for the usual administrator.
        self._kubeconfig = f"/etc/kubernetes/{'super-admin' if address else 'admin'}.conf"

    async def __aenter__(self):
        script = """
            field() { kubectl config view --raw -o "jsonpath={.users[0].user.client-$1-data}" | base64 -d; }
            { field certificate; field key; } > /root/admin.pem
        """
        await self._machine.sh(script, KUBECONFIG=self._kubeconfig)
        context = ssl.create_default_context(cafile=self._machine.file("/etc/kubernetes/pki/ca.crt"))
        # A hosted kube-apiserver borrows the node's certificate, which does not name the pod.
        context.check_hostname = False
        context.load_cert_chain(self._machine.file("/root/admin.pem"))
        self._session = aiohttp.ClientSession(self._url, connector=aiohttp.TCPConnector(ssl=context))
        return self

    async def __aexit__(self, *_):
        await self._session.close()

    request = Apiserver.request
    metrics = Apiserver.metrics
    relists = Apiserver.relists


async def sidecar_metrics(address, port=23791):
    async with (
        aiohttp.ClientSession() as session,
        session.get(f"http://{address}:{port}/metrics") as response,
    ):
        return Metrics(await response.text())
