"""Starting, the health routes, and stopping."""

import asyncio
import signal
import socket

import grpc
import pytest
from grpc.aio import AioRpcError

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.proxy import http_get
from tests.etcd.security.refusal import refusal
from tests.support import eventually, reaches
from tests.support.patching import running_first

# Python imports this at start-up. The handler runs on the event loop's thread, and stalls no other.
STALL_ON_SIGUSR1 = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(600))"


async def status_of(proxy, path):
    """0 if there is no answer, which the kubelet also takes for a failure."""
    try:
        return (await http_get(proxy.metrics_listen, path, timeout=2))[0]
    except OSError:
        return 0


async def test_livez_ignores_etcd_and_fails_when_the_event_loop_is_stuck(make_proxy, tmp_path):
    env = running_first(STALL_ON_SIGUSR1, tmp_path)
    nothing = f"http://{HOST}:{free_port()}"
    proxy = await make_proxy(nothing, "--retry-window=100ms", env=env, ready=False)
    await eventually(lambda: proxy.metric("endpoint_state", state="down"))
    assert (await proxy.get("/readyz"))[0] == 503
    assert (await proxy.get("/livez"))[0] == 200

    proxy.process.signal(signal.SIGUSR1)

    async def failing():
        return await status_of(proxy, "/livez") != 200

    await eventually(failing)
    assert proxy.process.running


async def test_readyz_stays_up_while_calls_are_held_and_fails_after_the_retry_window(
    shared_cluster, make_relay, make_proxy, connect
):
    relay = await make_relay(shared_cluster)
    patient, hasty = [await make_proxy(relay, f"--retry-window={window}") for window in ("5m", "500ms")]

    relay.cut()
    held = asyncio.ensure_future((await connect(patient)).get("key", timeout=60))

    async def not_ready():
        status, reason = await hasty.get("/readyz")
        return status == 503 and reason

    assert "leader" in await eventually(not_ready)
    assert await hasty.metric("ready") == 0
    await reaches(patient, "held_calls", 1)
    assert (await patient.get("/readyz"))[0] == 200

    relay.heal()
    await held
    await hasty.wait_ready()


async def test_sigterm_finishes_calls_in_flight_and_then_ends_streams(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay, "--drain-timeout=5m")
    client = await connect(proxy)
    watch = client.watch()
    await watch.create(prefix + "watched")
    trap = relay.delay_request(b"in-flight", cut=False)
    put = asyncio.ensure_future(client.put(prefix + "key", "in-flight"))
    await trap.sprung()

    proxy.process.signal(signal.SIGTERM)

    async def draining():
        return await status_of(proxy, "/readyz") == 503

    await eventually(draining)
    direct = await connect(shared_cluster.members[0])
    await watch.events_until((await direct.put(prefix + "watched")).header.revision)
    await trap.release()

    assert (await put).header.revision == (await direct.kv(prefix + "key")).mod_revision
    with pytest.raises(AioRpcError) as ended:
        await watch.receive()
    assert ended.value.code() is grpc.StatusCode.UNAVAILABLE
    assert await proxy.process.wait() == 0


async def test_a_write_that_outlasts_the_drain_ends_with_a_code_that_no_client_resends_on(
    shared_cluster, make_relay, make_proxy, connect, prefix
):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay, "--drain-timeout=200ms")
    trap = relay.delay_request(b"in-flight", cut=False)
    put = asyncio.ensure_future((await connect(proxy)).put(prefix + "key", "in-flight", timeout=None))
    await trap.sprung()

    assert await proxy.stop() == 0

    with pytest.raises(AioRpcError) as ended:
        await put
    assert ended.value.code() is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("flag", ["--listen=http://", "--metrics-listen="])
async def test_a_taken_port_is_named(flag):
    # With SO_REUSEPORT on both sides, which is gRPC's default, the two would share the port in silence.
    with socket.create_server((HOST, free_port()), reuse_port=True) as taken:
        authority = f"{HOST}:{taken.getsockname()[1]}"

        line = await refusal(flag + authority)

    assert authority in line
    assert "in use" in line


async def test_bad_settings_are_named(authority, tmp_path):
    one, other = authority.issue("one"), authority.issue("other")
    secure = (f"--endpoints=https://{HOST}:{free_port()}", f"--listen=unix://{tmp_path}/etcd.sock")

    cases = {
        "--retry-window": ["--retry-window=soon"],
        "--endpoints": ["--endpoints=ftp://127.0.0.1:1"],
        "--key": [*secure, f"--cert={one.cert}"],
        str(other.key): [*secure, f"--cert={one.cert}", f"--key={other.key}"],
        f"{tmp_path}/missing": [*secure, f"--cacert={tmp_path}/missing"],
        "--cert-file": [f"--listen=https://{HOST}:{free_port()}"],
        "--password-file": ["--user=root"],
    }
    lines = await asyncio.gather(*(refusal(*flags) for flags in cases.values()))
    for cause, line in zip(cases, lines, strict=True):
        assert cause in line
