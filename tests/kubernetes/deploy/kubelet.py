"""Runs a pod's commands as processes, in place of a kubelet."""

import base64
import os
import re
import ssl
import sys
from pathlib import Path

import aiohttp
import yaml

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._lab.proxy import http_get
from tests.kubernetes.deploy.node import NODE_IP, apiserver, sidecar
from tests.support.kubernetes import Apiserver
from tests.support.metrics import Metrics
from tests.support.running import eventually, run
from tools import toolchain

_PATH = re.compile(r"(?<!--etcd-prefix)(=|[=,]unix://)(/[^,]*)")
_PORT = re.compile(r"(?<=[:=])(6443|2379[0-3])\b")


class RunningPod:
    """A container reaches a path only through its own mounts, and runs as its user with its capabilities.

    `urls` maps the pod's etcd URLs to real ones, and `secrets` a Secret's name to a folder.
    """

    def __init__(self, pod, node, urls, secrets=None):
        self.pod, self.node = pod, node
        self._folder = node.folder / "kubelet"
        self._folder.mkdir()
        self._ports = {port: free_port() for port in ("6443", "23790", "23791", "23792", "23793")}
        self._addresses = {**urls, NODE_IP: HOST, "0.0.0.0": HOST}
        self._secrets = secrets
        self._processes = {}
        self._volumes = {}
        self.kubeconfig = node.folder / "super-admin.conf"
        self.server = f"https://{HOST}:{self._ports['6443']}"

    async def __aenter__(self):
        self.node.kubeadm(
            "init", "phase", "kubeconfig", "super-admin", f"--kubeconfig-dir={self.node.folder}"
        )
        self.kubeconfig.write_text(
            self.kubeconfig.read_text().replace(f"https://{NODE_IP}:6443", self.server)
        )
        assert self.server in self.kubeconfig.read_text()
        try:
            # With no startupProbe, the kubelet does not wait for the sidecar either.
            for container in self.pod["spec"]["initContainers"]:
                self._start(container)
            # A Service's endpoint cannot be on loopback.
            on_loopback = (
                f"--bind-address={HOST}",
                f"--advertise-address={HOST}",
                "--endpoint-reconciler-type=none",
            )
            self._start(apiserver(self.pod), *on_loopback)
            await eventually(self._ready, 90, interval=0.3)
        except BaseException as error:
            await self.__aexit__()
            error.add_note("\n".join(process.output(15) for process in self._processes.values()))
            raise
        return self

    async def __aexit__(self, *_):
        for process in self._processes.values():
            await process.kill()

    async def kubectl(self, *words, **options):
        target = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._folder}/kubectl")
        return await run(toolchain.path("kubectl"), *target, *words, **options)

    async def probe_sidecar(self):
        probe = sidecar(self.pod)["livenessProbe"]["httpGet"]
        authority = f"{probe.get('host', HOST)}:{self._ports[str(probe['port'])]}"
        return (await http_get(authority, probe["path"]))[0]

    def sidecar_process(self, index):
        return self._processes[sidecar(self.pod, index)["name"]]

    def start_sidecar(self, index):
        self._start(sidecar(self.pod, index))

    def metrics_listen(self, index):
        return f"{HOST}:{self._ports[str(sidecar(self.pod, index)['ports'][0]['containerPort'])]}"

    async def metric(self, name, *, index=0, **labels):
        _, page = await http_get(self.metrics_listen(index), "/metrics")
        return Metrics(page).sum(f"etcd_retry_proxy_{name}", **labels)

    async def _ready(self):
        if not all(process.running for process in self._processes.values()):
            raise RuntimeError("a container exited")
        for path in ("/readyz", "/api/v1/namespaces/default"):
            await self.kubectl("get", "--raw", path)
        return True

    def _start(self, container, *more):
        name, *words = container["command"]
        program = {"etcd-retry-proxy": Path(sys.executable).with_name(name)}.get(name) or toolchain.path(name)
        for volume in {mount["name"] for mount in container["volumeMounts"]} - self._volumes.keys():
            self._volumes[volume] = self._volume(volume)
        mounts = {
            Path(mount["mountPath"]): self._volumes[mount["name"]] for mount in container["volumeMounts"]
        }
        context = self.pod["spec"]["securityContext"] | container.get("securityContext", {})
        user = [
            "unshare",
            f"--map-user={context.get('runAsUser', 0)}",
            f"--map-group={context.get('runAsGroup', 0)}",
        ]
        if "capabilities" in context and context["runAsUser"] == 0:
            user += ["setpriv", "--bounding-set=-all", "--no-new-privs"]
        command = [*user, program, *(self._mapped(word, mounts) for word in words), *more]
        self._processes[container["name"]] = Process(command, self._folder / f"{container['name']}.log")

    def _mapped(self, word, mounts):
        def outside(match):
            path = Path(match[2])
            [mount] = [mount for mount in mounts if path.is_relative_to(mount)]
            return f"{match[1]}{mounts[mount] / path.relative_to(mount)}"

        if _PATH.search(word):
            return _PATH.sub(outside, word)
        word = _PORT.sub(lambda port: str(self._ports[port[1]]), word)
        for address, real in self._addresses.items():
            word = word.replace(address, real)
        return word

    def _volume(self, name):
        volumes = self.pod["spec"]["volumes"]
        [(index, volume)] = [
            (index, volume) for index, volume in enumerate(volumes) if volume["name"] == name
        ]
        # A short name, since a socket's path is limited.
        own = self._folder / str(index)
        match volume:
            case {"secret": {"secretName": secret}}:
                return self._secrets[secret]
            case {"hostPath": {"path": path, "type": "File"}}:
                # Like a bind mount, a hard link stays with the inode if the file is replaced.
                os.link(path, own)
            case {"hostPath": {"path": path}} if Path(path).is_relative_to(self.node.folder):
                return Path(path)
            case _:
                own.mkdir(exist_ok=True)
        return own


class PodApi:
    """An administrator's client of a running pod's kube-apiserver, as `KubernetesLoad` takes it."""

    def __init__(self, pod):
        self._pod = pod

    async def __aenter__(self):
        user = yaml.safe_load(self._pod.kubeconfig.read_text())["users"][0]["user"]
        pair = self._pod.node.folder / "admin.pem"
        pair.write_bytes(
            b"".join(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key"))
        )
        context = ssl.create_default_context(cafile=self._pod.node.pki / "ca.crt")
        context.load_cert_chain(pair)
        self._session = aiohttp.ClientSession(self._pod.server, connector=aiohttp.TCPConnector(ssl=context))
        return self

    async def __aexit__(self, *_):
        await self._session.close()

    request = Apiserver.request
