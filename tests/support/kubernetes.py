"""A real kube-apiserver on loopback, with kubectl and helm."""

import json
import secrets
import shutil
import ssl
import tempfile
from pathlib import Path

import aiohttp

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from tests.support.certs import Authority
from tests.support.metrics import Metrics
from tests.support.running import run
from tools import toolchain


class Apiserver:
    """A kube-apiserver on `etcd_servers`, with no controllers and no nodes. Its one user is an admin.

        async with Apiserver(proxy.url) as api:
            await api.kubectl("get", "namespaces")
            status, body = await api.request("GET", "/api/v1/namespaces/default")

    `flags` are added to its own. Entering waits until it is ready, unless `ready` is false.
    """

    def __init__(self, etcd_servers, *flags, ready=True, version=None):
        self.folder = Path(tempfile.mkdtemp(prefix="etcd-retry-proxy-"))
        port, token = free_port(), secrets.token_hex(16)
        self.url = f"https://{HOST}:{port}"
        self.kubeconfig = self.folder / "kubeconfig"
        self._ready = ready
        identity = Authority(self.folder).issue("kube-apiserver")
        self.token, self.ca = token, identity.ca
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "t", "cluster": {"server": self.url, "certificate-authority": str(identity.ca)}}
            ],
            "users": [{"name": "t", "user": {"token": token}}],
            "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
            "current-context": "t",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        self.env = {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "kubectl"),
            **{f"HELM_{kind}_HOME": str(self.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")},
        }
        """Points kubectl and helm here, and keeps them out of the user's home."""
        self._command = [
            toolchain.path(f"kube-apiserver-{version}" if version else "kube-apiserver"),
            f"--etcd-servers={etcd_servers}",
            f"--bind-address={HOST}",
            f"--secure-port={port}",
            # A Service's endpoint cannot be on loopback.
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={identity.cert}",
            f"--tls-private-key-file={identity.key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={identity.key}",
            f"--service-account-signing-key-file={identity.key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            # No controller makes the default service account that pods would need.
            "--disable-admission-plugins=ServiceAccount",
            *flags,
        ]

    async def __aenter__(self):
        context, headers = (
            ssl.create_default_context(cafile=self.ca),
            {"Authorization": f"Bearer {self.token}"},
        )
        self._session = aiohttp.ClientSession(
            self.url, headers=headers, connector=aiohttp.TCPConnector(ssl=context)
        )
        self.process = Process(self._command, self.folder / "apiserver.log")
        try:
            if self._ready:
                await self.wait_ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        await self._session.close()
        await self.process.kill()
        shutil.rmtree(self.folder)

    async def is_ready(self):
        try:
            ready, _ = await self.request("GET", "/readyz", timeout=5)
            # This namespace is made in the background, at about the same time.
            return ready == 200 and (await self.request("GET", "/api/v1/namespaces/default"))[0] == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def wait_ready(self, timeout=90):
        await self.process.wait_until(self.is_ready, "kube-apiserver is ready", timeout)

    async def request(self, method, path, body=None, *, timeout=70):
        """The status, and the JSON or else the text. PATCH takes a list as JSON patch, a dict to merge."""
        kind = (
            "json"
            if method != "PATCH"
            else "json-patch+json"
            if isinstance(body, list)
            else "merge-patch+json"
        )
        async with self._session.request(
            method,
            path,
            data=None if body is None else json.dumps(body),
            headers={"Content-Type": f"application/{kind}"},
            timeout=aiohttp.ClientTimeout(timeout),
        ) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.text())

    async def metrics(self):
        status, text = await self.request("GET", "/metrics")
        assert status == 200, text
        return Metrics(text)

    async def relists(self):
        """How often a watch cache was filled from etcd. Once all have started, any rise is a relist."""
        count = (await self.metrics()).sum("apiserver_watch_cache_initializations_total")
        assert count > 0, "kube-apiserver no longer has this metric"
        return count

    async def kubectl(self, *arguments, **options):
        """Its output. It must succeed, unless `check=False`; `input` is its stdin."""
        return (await run(toolchain.path("kubectl"), *arguments, env=self.env, **options)).stdout

    async def helm(self, *arguments, **options):
        return (await run(toolchain.path("helm"), *arguments, env=self.env, **options)).stdout
