"""An endpoint that cannot work is explained in the same words in the log, in `status` and by `check`."""

import asyncio

import pytest
from grpc import aio

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.etcd.membership.looking import endpoints
from tests.etcd.security.commands import check
from tests.support import Authority, eventually


@pytest.fixture
async def not_etcd():
    server = aio.server()
    port = server.add_insecure_port(f"{HOST}:{free_port()}")
    await server.start()
    yield f"http://{HOST}:{port}"
    await server.stop(None)


async def test_each_mistake_is_named(
    shared_cluster, make_cluster, make_proxy, authority, not_etcd, tmp_path, etcd_version
):
    (secure,) = (await make_cluster(1, tls=authority.cluster_tls())).members
    plain, other, _ = shared_cluster.members
    (tmp_path / "stranger").mkdir()
    ours, stranger = authority.issue("proxy"), Authority(tmp_path / "stranger", "stranger").issue("proxy")
    mistakes = {
        (): {
            plain.url: "",
            secure.url.replace("https", "http"): f"use {secure.url}",
            other.peer_url: f"it is a peer port, which is for other members; use {other.url}",
            not_etcd: "it speaks gRPC, but not etcd's API",
            f"http://{HOST}:{free_port()}": "connection refused",
        },
        (f"--cacert={ours.ca}",): {
            plain.url.replace("http", "https"): f"use {plain.url}",
            secure.url: "requires a client certificate; set --cert and --key",
        },
        tuple(stranger.client_flags): {secure.url: "not signed by a CA in --cacert"},
        (*ours.client_flags, "--tls-server-name=elsewhere"): {secure.url: "not valid for 'elsewhere'"},
        (f"--cacert={ours.ca}", f"--cert={stranger.cert}", f"--key={stranger.key}"): {
            secure.url: "does not accept our client certificate"
        },
    }
    # These serve clients on the peer port too, so `serve` has nothing to explain. `check` still objects.
    works = {other.peer_url} if etcd_version < (3, 6) else set()

    async def explains(flags, causes):
        proxy = await make_proxy(list(causes), *flags, listen="unix", ready=False)

        async def says_all():
            rows = await endpoints(proxy)
            for url in causes.keys() - works:
                cause = causes[url]
                assert cause in rows[url]["detail"]
                assert any(url in line and cause in line for line in proxy.logs().splitlines())
            return True

        await eventually(says_all)
        checked = await check(f"--endpoints={','.join(causes)}", *flags, f"--listen={proxy.url}")
        for url, cause in causes.items():
            said = [line for line in checked.output.splitlines() if url in line]
            assert any(cause.removeprefix("it ") in line for line in said), checked.output

    await asyncio.gather(*(explains(flags, causes) for flags, causes in mistakes.items()))
