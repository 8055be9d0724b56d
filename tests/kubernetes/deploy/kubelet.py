"""Runs a pod's commands as processes, in place of a kubelet."""

import os
import re
import sys
from pathlib import Path

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._lab.scrape import Metrics, http_get
from tests.kubernetes.deploy.node import NODE_IP, apiserver, sidecar
from tests.support.running import eventually, run
from tools import toolchain

_PATH = re.compile(r"(--(?!etcd-prefix)[\w-]+=(?:unix://)?)(/.*)")
_PORT = re.compile(r"(?<=[:=])(6443|23790|23791)\b")


class RunningPod:
    """A container reaches a path only through its own mounts, and runs as its user with its capabilities.

    `urls` maps the pod's etcd URLs to real ones, and `secrets` a Secret's name to a folder.
    """

    def __init__(self, pod, node, urls, secrets=None):
        self.pod, self.node = pod, node
        self._folder = node.folder / "kubelet"
        self._folder.mkdir()
        self._ports = {port: free_port() for port in ("6443", "23790", "23791")}
        self._addresses = {**urls, NODE_IP: HOST, "0.0.0.0": HOST}
        self._secrets = secrets
        self._processes = []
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
            self._start(sidecar(self.pod))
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
            error.add_note("\n".join(process.output(15) for process in self._processes))
            raise
        return self

    async def __aexit__(self, *_):
        for process in self._processes:
            await process.kill()

    async def kubectl(self, *words, **options):
        target = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._folder}/kubectl")
        return await run(toolchain.path("kubectl"), *target, *words, **options)

    async def probe_sidecar(self):
        probe = sidecar(self.pod)["livenessProbe"]["httpGet"]
        authority = f"{probe.get('host', HOST)}:{self._ports[str(probe['port'])]}"
        return (await http_get(authority, probe["path"]))[0]

    async def metric(self, name, **labels):
        _, page = await http_get(f"{HOST}:{self._ports['23791']}", "/metrics")
        return Metrics(page).sum(f"etcd_retry_proxy_{name}", **labels)

    async def _ready(self):
        if not all(process.running for process in self._processes):
            raise RuntimeError("a container exited")
        for path in ("/readyz", "/api/v1/namespaces/default"):
            await self.kubectl("get", "--raw", path)
        return True

    def _start(self, container, *more):
        name, *words = container["command"]
        program = {"etcd-retry-proxy": Path(sys.executable).with_name(name)}.get(name) or toolchain.path(name)
        mounts = {
            Path(mount["mountPath"]): self._volume(mount["name"]) for mount in container["volumeMounts"]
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
        self._processes.append(Process(command, self._folder / f"{name}.log"))

    def _mapped(self, word, mounts):
        if match := _PATH.fullmatch(word):
            path = Path(match[2])
            [mount] = [mount for mount in mounts if path.is_relative_to(mount)]
            return f"{match[1]}{mounts[mount] / path.relative_to(mount)}"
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
