"""Real HAProxy and nginx, each as the next hop before one member. `make test-balancers` runs these tests."""

import asyncio
import shutil
import signal
import socket

import psutil
import pytest

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process

# Neither sends a request again by itself, so a second copy is the proxy's.
_HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen etcd
    bind {front} proto h2
    server member {back} proto h2
"""
_NGINX = """
daemon off;
pid {folder}/nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen {front} http2;
        keepalive_requests {calls};
        client_max_body_size 0;
        location / {{ grpc_pass grpc://{back}; grpc_next_upstream off; }}
    }}
}}
"""


class Balancer:
    """nginx sends a GOAWAY on each connection after `calls` calls."""

    def __init__(self, name, folder, member_url, calls=1000):
        self.name, self.port = name, free_port()
        self.url = self.endpoints = f"http://{HOST}:{self.port}"
        program = shutil.which(name) or shutil.which(name, path="/usr/sbin")
        assert program, f"{name} is missing: apt-get install haproxy nginx-light"
        self._log, file = folder / f"{name}.log", folder / f"{name}.conf"
        template, options = {
            "haproxy": (_HAPROXY, ["-W", "-db", "-f", file]),
            "nginx": (_NGINX, ["-e", "stderr", "-p", folder, "-c", file]),
        }[name]
        back = parse_endpoint(member_url).authority
        file.write_text(template.format(front=f"{HOST}:{self.port}", back=back, folder=folder, calls=calls))
        self._command = [program, *options]

    async def __aenter__(self):
        self._process = Process(self._command, self._log)
        await self._process.wait_until(self._listens, "it listens", 20)
        return self

    async def __aexit__(self, *_):
        await self._process.stop()

    async def reload(self):
        """New workers take over, and the old ones send a GOAWAY on each of their connections."""
        before = self._workers()
        self._process.signal(signal.SIGUSR2 if self.name == "haproxy" else signal.SIGHUP)
        async with asyncio.timeout(20):
            while not self._workers() - before:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    def _workers(self):
        return {child.pid for child in psutil.Process(self._process.pid).children()}

    async def _listens(self):
        with socket.socket() as trial:
            return trial.connect_ex((HOST, self.port)) == 0


@pytest.fixture(params=["haproxy", "nginx"])
def make_balancer(request, start, tmp_path):
    return lambda url, **options: start(Balancer(request.param, tmp_path, url, **options))


@pytest.fixture
async def member(shared_cluster):
    return await shared_cluster.leader()
