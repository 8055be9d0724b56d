"""The control socket: who may use it, how a command finds it, and what a handler can rely on."""

import asyncio
import contextlib
import json
import os
import socket
import sys

import click
import pytest

from etcd_retry_proxy._cli import control
from etcd_retry_proxy._config.parsing import parse_metrics_address
from etcd_retry_proxy._control import server
from etcd_retry_proxy._control.protocol import ControlError, socket_name
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._telemetry.http_server import serve_http
from tests.support import eventually

OWNER, STRANGER = 4001, 4002
KEY = "a secret key"


class Rig:
    """A control socket with a few commands, and a /status that names it."""

    def __init__(self):
        self.address = parse_metrics_address(f"{HOST}:{free_port()}")
        self.status = {"ready": True}
        self.ran, self.following = [], 0

    async def echo(self, text):
        self.ran.append(text)
        return text

    async def refuse(self):
        raise ControlError("no member is called \x1b[2J")

    async def crash(self):
        raise KeyError(KEY)

    async def tick(self):
        self.following += 1
        try:
            yield "first"
            await asyncio.Event().wait()
        finally:
            self.following -= 1

    def page(self, environ, start_response):
        start_response("200 OK", [])
        return [json.dumps(self.status).encode()]

    @contextlib.asynccontextmanager
    async def running(self):
        handlers = {name: getattr(self, name) for name in ("echo", "refuse", "crash", "tick")}
        async with contextlib.AsyncExitStack() as self.control:
            serving = server.ControlServer(handlers).serving(self.address.port)
            self.status["control_socket"] = await self.control.enter_async_context(serving)
            with serve_http(self.address, self.page):
                yield self

    def ask(self, command, **arguments):
        return asyncio.to_thread(control.ask, self.address, command, **arguments)

    async def follow(self):
        results = control.follow(self.address, "tick")
        assert await asyncio.to_thread(next, results) == "first"
        return results


@pytest.fixture
async def rig(start):
    return await start(Rig().running())


async def test_a_command_gets_its_result_or_its_error_as_harmless_text(rig):
    assert await rig.ask("echo", text="héllo\n") == "héllo\n"
    with pytest.raises(click.ClickException, match=r"no member is called \\x1b\[2J"):
        await rig.ask("refuse")


async def test_a_handlers_bug_ends_one_command_and_its_text_is_not_logged(rig, caplog):
    with pytest.raises(click.ClickException, match="see the proxy's log"):
        await rig.ask("crash")
    (detail,) = (r.fields["detail"] for r in caplog.records if r.message == "internal error")
    assert detail.startswith("KeyError")
    assert KEY not in detail
    assert await rig.ask("echo", text="still here") == "still here"


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("later", {}),
        ("echo", {}),
        ("echo", {"colour": 1}),
        ("echo", {"text": "x" * server.MAX_REQUEST_BYTES}),
    ],
)
async def test_a_request_that_fits_no_handler_is_refused(rig, command, arguments):
    with pytest.raises(click.ClickException, match="does not understand"):
        await rig.ask(command, **arguments)
    assert not rig.ran


async def test_handlers_are_bounded_and_end_when_their_commands_go_away(rig):
    followers = [await rig.follow() for _ in range(server.MAX_COMMANDS)]
    with pytest.raises(click.ClickException, match="already running"):
        await rig.ask("echo", text="one more")
    for results in followers:
        results.close()
    await eventually(lambda: rig.following == 0)
    assert await eventually(lambda: rig.ask("echo", text="room"), ignoring=[click.ClickException])


async def test_a_proxy_that_stops_is_not_taken_for_a_command_that_ended(rig):
    results = await rig.follow()
    await rig.control.aclose()
    with pytest.raises(click.ClickException, match="hung up"):
        await asyncio.to_thread(list, results)


@pytest.mark.parametrize(("uid", "allowed"), [(OWNER, True), (0, True), (STRANGER, False)])
async def test_the_proxy_serves_only_its_user_and_root(start, monkeypatch, uid, allowed):
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: OWNER)
        rig = await start(Rig().running())
    monkeypatch.setattr(server, "peer_of", lambda _: (1, uid))
    if allowed:
        await rig.ask("echo", text="x")
    else:
        with pytest.raises(click.ClickException, match=rf"only the proxy's user \({OWNER}\) and root"):
            await rig.ask("echo", text="x")
    assert bool(rig.ran) == allowed


@pytest.mark.parametrize(
    ("own_uid", "holder", "refusal"),
    [
        (0, OWNER, None),
        (OWNER, OWNER, None),
        (0, STRANGER, f"user {STRANGER} holds"),
        (OWNER, STRANGER, f"user {STRANGER} holds"),
        (STRANGER, OWNER, "only the proxy's user"),
    ],
)
async def test_a_command_says_nothing_to_a_stranger_who_holds_the_name(
    rig, monkeypatch, own_uid, holder, refusal
):
    rig.status["control_socket"]["uid"] = OWNER
    monkeypatch.setattr(os, "geteuid", lambda: own_uid)
    monkeypatch.setattr(control, "peer_of", lambda _: (1, holder))
    with pytest.raises(click.ClickException, match=refusal) if refusal else contextlib.nullcontext():
        await rig.ask("echo", text="x")
    assert bool(rig.ran) == (refusal is None)


async def test_one_port_cannot_point_a_command_at_another_proxy(rig, start):
    other = await start(Rig().running())
    rig.status = other.status
    with pytest.raises(click.ClickException, match="no control socket here"):
        await rig.ask("echo", text="x")
    assert not other.ran


async def test_a_proxy_of_the_first_release_is_named_as_the_cause(rig):
    del rig.status["control_socket"]
    with pytest.raises(click.ClickException, match=r"needs version 0\.2\.0"):
        await rig.ask("echo", text="x")


async def reaches_the_handlers(address):
    with pytest.raises(click.ClickException, match="does not understand"):
        await asyncio.to_thread(control.ask, address, "__init__")


async def test_a_real_proxy_is_found_again_though_its_last_name_was_taken(make_proxy):
    proxy = await make_proxy(f"{HOST}:{free_port()}", ready=False)
    address = parse_metrics_address(proxy.metrics_listen)
    await reaches_the_handlers(address)
    name = socket_name(address.port, (await proxy.status())["control_socket"]["id"])
    await proxy.kill()
    with socket.socket(socket.AF_UNIX) as squatter:
        squatter.bind(name)
        squatter.listen()
        await proxy.start(ready=False)
        await reaches_the_handlers(address)
    assert await proxy.stop() == 0


async def test_in_a_user_namespace_outsiders_do_not_pass_for_the_proxys_user(tmp_path):
    """With no mapping, the kernel shows both the proxy and everybody else as `nobody`."""
    address = parse_metrics_address(f"{HOST}:{free_port()}")
    serve = ["unshare", "--user", sys.executable, "-m", "etcd_retry_proxy", "serve"]
    flags = [f"--endpoints={HOST}:{free_port()}", f"--listen={HOST}:{free_port()}"]
    process = Process([*serve, *flags, f"--metrics-listen={address.authority}"], tmp_path / "log", {})
    try:
        await eventually(
            lambda: asyncio.to_thread(control.status_of, address), ignoring=[click.ClickException]
        )
        with pytest.raises(click.ClickException, match="only the proxy's user"):
            await asyncio.to_thread(control.ask, address, "any")
    finally:
        await process.kill()
