"""etcd's HTTP routes for a client that offers HTTP/2 and HTTP/1.1, as curl does."""

import asyncio
import json
import ssl
import subprocess

import pytest

from etcd_retry_proxy._core.address import parse_endpoint
from tests.etcd.gateway.client import b64, under
from tests.support import Authority, reaches, run
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tools import toolchain


@pytest.fixture(scope="module")
async def secured(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("tls"))
    identity = authority.issue("proxy")
    flags = (*identity.client_flags, *identity.server_flags, "--max-request-bytes=2MiB")
    async with (
        Cluster(toolchain.path("etcd"), 1, tls=authority.cluster_tls()) as cluster,
        Proxy(cluster.endpoints, *flags, listen="https") as proxy,
    ):
        yield proxy, cluster.members[0], identity


def curl_for(identity):
    files = ("--cacert", identity.ca, "--cert", identity.cert, "--key", identity.key)
    return ["curl", "--silent", "--show-error", "--noproxy", "*", *files]


@pytest.fixture
def ask(secured):
    """Gives the status and the body, having checked that HTTP/2 carried them."""

    async def ask(path, body=None, *flags):
        proxy, _, identity = secured
        flags += ("--data-binary", "@-") * (body is not None)
        written = ("--write-out", "\n%{http_version} %{http_code}")
        done = await run(*curl_for(identity), *flags, *written, proxy.url + path, input=json.dumps(body))
        text, _, last_line = done.stdout.rpartition("\n")
        version, status = last_line.split()
        assert version == "2"
        return int(status), text

    return ask


async def test_the_protocol_is_the_one_that_a_member_picks(secured):
    proxy, member, identity = secured

    async def picked(server, offer):
        context = ssl.create_default_context(cafile=identity.ca)
        context.load_cert_chain(identity.cert, identity.key)
        context.set_alpn_protocols(offer)
        address = parse_endpoint(server.url)
        _, writer = await asyncio.open_connection(address.host, address.port, ssl=context)
        protocol = writer.get_extra_info("ssl_object").selected_alpn_protocol()
        writer.transport.abort()
        return protocol or "http/1.1"

    for offer in (["h2", "http/1.1"], ["http/1.1", "h2"], ["h2"], ["http/1.1"]):
        assert await picked(proxy, offer) == await picked(member, offer) == min(offer)


async def test_routes_and_refusals_are_those_of_http_1_1(ask, prefix):
    assert "etcdserver" in json.loads((await ask("/version"))[1])
    assert await ask("/readyz") == (200, "ok\n")
    assert (await ask("/livez", None, "--head"))[0] in (200, 405)
    assert (await ask("/nowhere"))[0] == 404
    put = {"key": b64(prefix + "key"), "value": b64("value")}
    assert (await ask("/v3/kv/put", put, "--header", "Origin: https://example.test"))[0] == 403
    assert (await ask("/v3/kv/put", put | {"value": b64(bytes(3 << 20))}))[0] == 429
    assert "kvs" not in json.loads((await ask("/v3/kv/range", under(prefix)))[1])


async def test_bodies_far_past_a_window_pass_whole_both_ways(ask, prefix):
    values = [b64(bytes([number]) * 1_000_000) for number in range(5)]
    for number, value in enumerate(values):
        assert (await ask("/v3/kv/put", {"key": b64(f"{prefix}{number}"), "value": value}))[0] == 200

    _, listed = await ask("/v3/kv/range", under(prefix))

    assert [kv["value"] for kv in json.loads(listed)["kvs"]] == values


async def test_a_watch_streams_past_a_slow_reader_and_ends_with_its_client(secured, ask, prefix):
    proxy, _, identity = secured
    request = (
        "--no-buffer",
        "--data",
        json.dumps({"create_request": under(prefix)}),
        f"{proxy.url}/v3/watch",
    )
    with subprocess.Popen([*curl_for(identity), *request], stdout=subprocess.PIPE) as watcher:  # noqa: ASYNC220

        async def result():
            return json.loads(await asyncio.wait_for(asyncio.to_thread(watcher.stdout.readline), 30))[
                "result"
            ]

        try:
            assert (await result())["created"]
            keys = [b64(f"{prefix}{number}") for number in range(3)]
            for key in keys:
                await ask("/v3/kv/put", {"key": key, "value": b64(bytes(500_000))})
            seen = []
            while len(seen) < len(keys):
                seen += [event["kv"]["key"] for event in (await result())["events"]]
            assert seen == keys
        finally:
            watcher.kill()

    await reaches(proxy, "open_streams", 0)
