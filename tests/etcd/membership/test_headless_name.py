"""Real members behind one name. `tests/simulation/test_headless_names.py` has the rules and the disasters."""

import asyncio
import contextlib
import datetime
import shutil
import signal
from dataclasses import replace

import pytest

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.etcd.membership.looking import endpoints, own_command, wait_for_states
from tests.support import STEADY_LEADER, eventually, run
from tests.support.hosts import Hosts
from tests.support.traffic import Traffic

NAME = "etcd.test"


class Pod:
    """A loopback address of its own for a member."""

    def __init__(self, member, ip, port):
        self.member, self.ip, self._port, self._writers = member, ip, port, []
        self.endpoint = f"https://{NAME}:{port}/{ip}"

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, self.ip, self._port)
        return self

    async def __aexit__(self, *_):
        self.delete()

    def delete(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, requests, to_client):
        self._writers.append(to_client)
        replies, to_member = await asyncio.open_connection(HOST, self.member.port)
        self._writers.append(to_member)
        await asyncio.gather(_copy(requests, to_member), _copy(replies, to_client))


async def _copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(data)


@pytest.mark.parametrize("transport", ["native", "grpcio"])
async def test_each_address_is_a_member_that_is_verified_against_the_name_and_followed(
    transport, make_cluster, make_proxy, connect, start, authority, prefix, tmp_path
):
    def issue(name):
        identity = authority.issue(name, (HOST, NAME))  # It holds no pod's address.
        return identity.cert, identity.key

    cluster = await make_cluster(tls=replace(authority.cluster_tls(), issue=issue), flags=STEADY_LEADER)
    port, hosts, identity = free_port(), Hosts(tmp_path), authority.issue("proxy")
    pods = [await start(Pod(m, f"127.0.0.{11 + n}", port)) for n, m in enumerate(cluster.members)]
    hosts.publish({name: [pod.ip for pod in pods] for name in (NAME, "other.test")})
    url, flags = f"https://{NAME}:{port}", (*identity.client_flags, f"--transport={transport}")

    check = (*hosts.program, "check", f"--listen=unix://{tmp_path}/s", *flags)
    checked = (await run(*check, f"--endpoints={url}")).stdout
    assert all(f"{pod.endpoint} serves" in checked for pod in pods), checked
    assert "cannot fail over" not in checked
    refused = await run(*check, f"--endpoints=https://other.test:{port}", check=False)
    assert refused.returncode == 1
    assert "certificate" in refused.stdout.partition("https://other.test")[2]

    proxy = await make_proxy(url, *flags, "--exactly-once", listen="unix", program=hosts.program)
    await wait_for_states(proxy, {pod.endpoint: "serving" for pod in pods})
    # On a busy machine the grpcio transport falls behind the usual rate, and then never catches up.
    async with Traffic(await connect(proxy), prefix, rate=4) as traffic:

        async def writes_go_to(member):
            async def they_do():
                return (await traffic.goes_on())["create"] == member.id

            await eventually(they_do)

        await writes_go_to(await cluster.leader())
        leader = await cluster.move_leader()
        await writes_go_to(leader)

        old = next(pod for pod in pods if pod.member is leader)
        old.delete()
        new = pods[pods.index(old)] = await start(Pod(leader, "127.0.0.20", port))
        hosts.publish({NAME: [pod.ip for pod in pods]})
        await wait_for_states(proxy, {pod.endpoint: "serving" for pod in pods})
        await writes_go_to(leader)

        drained = await own_command(proxy, "drain", new.ip)
        assert drained.stdout == f"{new.endpoint} is drained and idle.\n", drained.stderr
        assert leader.id not in (await traffic.goes_on()).values()
        assert (await own_command(proxy, "undrain", new.endpoint)).returncode == 0
    assert traffic.errors == []

    # A renewed certificate is tried on each address before it is used.
    expiry = await proxy.metric("certificate_expiry_timestamp_seconds")
    renewed = authority.issue("proxy", lifetime=datetime.timedelta(days=500))
    shutil.copy(renewed.cert, identity.cert)
    shutil.copy(renewed.key, identity.key)
    proxy.process.signal(signal.SIGHUP)

    async def is_in_use():
        return await proxy.metric("certificate_expiry_timestamp_seconds") > expiry

    await eventually(is_in_use)


async def test_ordinary_names_and_a_balancer_are_shown_as_they_were_typed(
    shared_cluster, make_proxy, make_relay, tmp_path
):
    balancer, hosts = await make_relay(shared_cluster, balance=True), Hosts(tmp_path)
    names = {
        "one.test": [HOST],
        "dual.test": [HOST, "::1"],
        "two.test": [HOST, "127.0.0.2"],
        "lb.test": [HOST],
    }
    hosts.publish(names)
    targets = (*shared_cluster.urls, balancer.url)
    urls = [url.replace(HOST, name) for name, url in zip(names, targets, strict=True)]

    proxy = await make_proxy(urls, program=hosts.program)

    await wait_for_states(proxy, dict.fromkeys(urls, "serving"))
    assert list(await endpoints(proxy)) == urls
    for url in urls:
        assert await proxy.metric("endpoint_state", endpoint=url, state="serving") == 1
