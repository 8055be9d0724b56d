"""Slow, failing and changing DNS, and names with silent addresses, on each transport."""

import asyncio
import collections
import contextlib
import secrets
import socket
import threading

import pytest

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._lab.ports import HOST
from etcd_retry_proxy._transport import names
from tests.transport.rig import ECHO, PATIENCE, TRANSPORTS, Client, Server, soon, transport

OTHER_HOST = "127.0.0.2"


class Dns:
    """Stands in for the system's resolver. A look-up of a name in `hung` lasts until `answer`."""

    def __init__(self):
        self.hosts, self.hung, self.asked = {}, set(), collections.Counter()
        self._answer = threading.Event()
        self._real = socket.getaddrinfo

    def name(self, *hosts, hung=False):
        name = f"{secrets.token_hex(4)}.test"
        self.hosts[name] = hosts
        if hung:
            self.hung.add(name)
        return name

    def answer(self):
        self._answer.set()

    def __call__(self, host, port, family=0, type=0, proto=0, flags=0):
        if host not in self.hosts or flags & socket.AI_NUMERICHOST:
            return self._real(host, port, family, type, proto, socket.AI_NUMERICHOST)
        self.asked[host] += 1
        if host in self.hung:
            self._answer.wait()
        if not self.hosts[host]:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for one in self.hosts[host] for found in self._real(one, port, family, type)]


@pytest.fixture
def dns(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", dns := Dns())
    yield dns
    dns.answer()


@pytest.fixture
async def server(start):
    return await start(Server("native"))


@pytest.fixture(params=TRANSPORTS)
def dial(request, server):
    """Connects to a name at the server's port and hangs up. Returns why it could not, or nothing."""

    async def dial(name, timeout=PATIENCE):
        link = transport(request.param).dial(Address("http", name, server.address.port))
        try:
            await link.connect(timeout)
        except RpcError as error:
            assert error.failure.never_sent  # noqa: PT017
            return error.failure.message
        finally:
            await link.close()
        return ""

    dial.transport = request.param
    return dial


async def test_a_look_up_that_outlasts_its_dial_serves_the_next(dns, dial):
    name = dns.name(HOST, hung=True)
    assert f"cannot look up the name '{name}': no answer from DNS" in await dial(name, 0.05)

    dns.hung.clear()
    dns.answer()
    await soon(lambda: not any(thread.name == "dns" for thread in threading.enumerate()))
    # From here on, every look-up is as slow as the first.
    dns._answer.clear()
    dns.hung.add(name)

    assert await dial(name) == ""


async def test_names_that_hang_take_one_look_up_each_and_delay_no_other(dns, dial):
    hung = [dns.name(HOST, hung=True) for _ in range(50)]

    assert all(await asyncio.gather(*(dial(name, 0.02) for name in hung * 3)))

    assert await dial(dns.name(HOST)) == ""
    await soon(lambda: all(dns.asked[name] == 1 for name in hung))


async def test_the_last_good_addresses_outlast_a_failure_of_dns(dns, dial, server):
    name = dns.name(HOST)
    assert await dial(name) == ""

    dns.hosts[name] = ()
    assert await dial(name) == ""

    async def both_are_named():
        why = await dial(name)
        return "not known; at its last address" in why and "refused" in why.lower()

    await server.listener.close()
    await soon(both_are_named)


async def test_a_name_that_moves_is_followed(dns, dial):
    name = dns.name(OTHER_HOST)
    assert "refused" in (await dial(name)).lower()

    dns.hosts[name] = (HOST,)

    async def connects():
        return not await dial(name)

    await soon(connects)


async def test_a_name_that_does_not_exist_is_named(dns, dial):
    name = dns.name()
    assert await dial(name) == f"cannot look up the name '{name}': Name or service not known"


async def test_silent_addresses_do_not_hold_up_the_one_that_works(dns, dial, server, monkeypatch, start):
    silent = [f"127.0.0.{number}" for number in (2, 3, 4)]
    name = dns.name(HOST, *silent)
    # The last of these is tried first.
    monkeypatch.setattr(names.random, "sample", lambda places, _: sorted(places, key=lambda p: p.where))
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((one, server.address.port))) for one in silent]

        # Tried in turn, each would get a share of the hour.
        assert await asyncio.wait_for(dial(name, 3600), PATIENCE) == ""

        # gRPC keeps a loser until the dial's time is up.
        for listener in listeners if dial.transport == "native" else ():
            listener.settimeout(PATIENCE)
            with listener.accept()[0] as loser:
                loser.settimeout(PATIENCE)
                while await asyncio.to_thread(loser.recv, 1 << 16):  # It ends, so the loser was closed.
                    pass
    client = await start(Client(dial.transport, Address("http", name, server.address.port)))
    assert await client.call(ECHO, b"hello") == b"hello"
