"""What is the proxy's own on an HTTP connection: framing, bounds, lost writes and the end of a call."""

import asyncio
import json
import random
import ssl

import pytest

from tests.etcd.gateway.client import b64, chunk, request, under
from tests.support import eventually, exceeds, reaches, run

CHUNKED = {"Transfer-Encoding": "chunked"}
UNKNOWN = 503, {"code": 14, "message": "etcdserver: request timed out"}


def put(key, value="v"):
    return {"key": b64(key), "value": b64(value)}


async def count(client, prefix):
    return int((await client.call("kv/range", under(prefix) | {"count_only": True})).get("count", 0))


async def test_pipelined_requests_are_applied_and_answered_in_order(proxy, http, prefix):
    client = await http(proxy)
    padding = {"X-Padding": "x" * 2000}  # So that they overflow what the proxy reads ahead.
    puts = [
        request("/v3/kv/put", put(prefix, str(n)) | {"prev_kv": True}, headers=padding) for n in range(100)
    ]
    client.send(b"".join(puts) + b"nonsense\r\n\r\n")
    replies = [await client.reply() for _ in range(101)]
    assert [reply.json["prev_kv"]["value"] for reply in replies[1:100]] == [b64(str(n)) for n in range(99)]
    assert replies[100].status == 400
    assert await client.is_closed()


async def test_request_may_arrive_a_byte_at_a_time_in_chunks_with_trailers(proxy, http, prefix):
    client = await http(proxy)
    body = json.dumps(put(prefix)).encode()
    headers = CHUNKED | {"Connection": "Upgrade", "Upgrade": "h2c"}
    trailer = b"0\r\nGrpc-Timeout: nonsense\r\n\r\n"
    for byte in request("/v3/kv/put", None, headers=headers) + chunk(body[:9]) + chunk(body[9:]) + trailer:
        client.send(bytes([byte]))
        await asyncio.sleep(0.001)
    assert (await client.reply()).status == 200
    assert await count(client, prefix) == 1


async def test_client_that_expects_100_continue_gets_it(proxy, http, prefix):
    client = await http(proxy)
    head, body = request("/v3/kv/put", put(prefix), headers={"Expect": "100-continue"}).split(b"\r\n\r\n")
    client.send(head + b"\r\n\r\n")
    assert (await client.head()).status == 100
    client.send(body)
    assert (await client.reply()).status == 200


async def test_connection_goes_on_after_an_error(proxy, http):
    client = await http(proxy)
    for path, body, status in (("/v3/kv/put", "{", 400), ("/v3/watch", "{", 400), ("/v3/x", "{}", 404)):
        assert (await client.ask(path, body)).status == status
    assert (await client.ask("/version", method="HEAD")).status == 405
    assert (await client.get("/version")).status == 200


async def test_stream_takes_requests_while_its_body_is_open(proxy, http, prefix):
    client, other = await http(proxy), await http(proxy)
    create = json.dumps({"note": '\\"}', "create_request": under(prefix) | {"watch_id": 4}}).encode()
    client.send(request("/v3/watch", None, headers=CHUNKED) + b"".join(chunk(bytes([b])) for b in create))
    assert (await client.head()).status == 200
    assert (await client.result())["created"]
    await other.call("kv/put", put(prefix))
    assert len((await client.result())["events"]) == 1
    client.send(chunk(b'{"cancel_request": {"watch_id": 4}}'))
    assert (await client.result())["canceled"]


async def test_large_reply_reaches_an_http_1_0_client(proxy, http, prefix):
    client = await http(proxy)
    await client.call("kv/put", put(prefix, "v" * 100_000))
    reply = await client.call("kv/range", under(prefix), version="1.0")
    assert reply["kvs"][0]["value"] == b64("v" * 100_000)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(request("/version", method="GET", headers={"X": "x" * 100_000}), 431, id="long header"),
        pytest.param(request("/" + "x" * 100_000, method="GET"), 431, id="long path"),
        pytest.param(b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 20_000, 431, id="endless headers"),
        pytest.param(
            request("/v3/kv/put", None, headers=CHUNKED) + b"0\r\nA: " + b"b" * 100_000, 431, id="trailer"
        ),
        pytest.param(request("/v3/kv/put", "{}", headers=CHUNKED), 400, id="two lengths"),
        pytest.param(request("/v3/kv/put", None, headers=CHUNKED) + b"zz\r\n", 400, id="bad chunk"),
        pytest.param(request("http://[", method="GET"), 400, id="bad URL"),
        pytest.param(request("/v3/kv/put", None, headers={"Content-Length": 2**40}), 429, id="huge body"),
        pytest.param(request("/v3/watch", None, headers={"Upgrade": "websocket"}), 501, id="websocket"),
    ],
)
async def test_request_that_cannot_be_served_is_refused_at_once(proxy, http, sent, status):
    client = await http(proxy)
    client.send(sent)
    reply = await client.reply()
    assert reply.status == status
    assert b"etcd-retry-proxy: " in reply.body
    assert await client.is_closed()
    assert "level=error" not in proxy.logs()


@pytest.mark.parametrize(
    "lines",
    [
        b"",
        b"Host: a\r\nHost: a\r\n",
        b"Host: a\r\nTransfer-Encoding: gzip\r\n",
        b"Host: a\r\nTransfer-Encoding: gzip, chunked\r\n",
        b"Host: a\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n",
    ],
)
async def test_malformed_http_is_refused_as_etcd_does(shared_cluster, proxy, http, lines, etcd_version):
    statuses = []
    for client in (await http(shared_cluster.members[0]), await http(proxy)):
        client.send(b"GET /version HTTP/1.1\r\n%b\r\n0\r\n\r\n" % lines)
        statuses.append((await client.head()).status)
    assert statuses[1] != 200
    # The old Go of etcd 3.4.16 takes a doubled "chunked".
    assert statuses[0] == statuses[1] or (etcd_version == (3, 4) and lines.count(b"chunked") == 2)


async def test_txns_nest_as_deeply_as_in_etcd(shared_cluster, proxy, http, prefix):
    op = {"request_put": put(prefix)}
    for _ in range(126):
        op = {"request_txn": {"success": [op]}}
    for client in (await http(shared_cluster.members[0]), await http(proxy)):
        result = await client.call("kv/txn", {"success": [op]})
        for _ in range(126):
            result = result["responses"][0]["response_txn"]
        assert "response_put" in result["responses"][0]


async def test_long_list_is_etcds_own_json(shared_cluster, proxy, http, prefix, etcd_version):
    client, direct = await http(proxy), await http(shared_cluster.members[0])
    # The gateway of etcd 3.4.16 refuses a reply of over 4 MiB.
    for number in range(5 if etcd_version > (3, 4) else 4):
        await client.call("kv/put", put(f"{prefix}{number}", random.Random(number).randbytes(1_000_001)))
    txn = {"success": [{"request_range": under(prefix)}]}
    ours, theirs = [(await each.call("kv/txn", txn))["responses"][0] for each in (client, direct)]
    assert ours["response_range"]["kvs"] == theirs["response_range"]["kvs"]
    await client.call("kv/deleterange", under(prefix))


async def test_request_with_too_many_values_or_a_bad_token_is_refused(proxy, http):
    client = await http(proxy)
    reply = await client.ask("/v3/kv/txn", {"compare": [{}] * 200_000})
    assert (reply.status, "JSON values" in reply.json["message"]) == (429, True)
    assert (await client.ask("/v3/kv/range", put("k"), headers={"Authorization": "caf\xe9"})).status == 400


async def test_web_page_cannot_write(proxy, http, prefix):
    reply = await (await http(proxy)).ask(
        "/v3/kv/put", put(prefix), headers={"Origin": "http://example.test"}
    )
    assert reply.status == 403
    assert await count(await http(proxy), prefix) == 0


async def test_max_request_bytes_counts_the_request_and_not_its_base64(
    shared_cluster, make_proxy, http, prefix
):
    proxy = await make_proxy(shared_cluster, "--max-request-bytes=300000")
    for size, status in ((299_000, 200), (301_000, 429), (5_000_000, 429)):
        assert (await (await http(proxy)).ask("/v3/kv/put", put(prefix, "v" * size))).status == status
    client = await http(proxy)
    client.send(request("/v3/kv/put", None, headers=CHUNKED) + chunk(b" " * 500_000))
    assert "--max-request-bytes" in (await client.reply()).json["message"]


async def test_client_that_hangs_up_ends_its_watch_and_its_wait_for_a_lock(proxy, http, prefix):
    holder, waiter, watcher = [await http(proxy) for _ in range(3)]
    leases = [(await holder.call("lease/grant", {"TTL": 60}))["ID"] for _ in range(2)]
    await holder.call("lock/lock", {"name": b64(prefix + "lock"), "lease": leases[0]})
    # A body this long makes the proxy stop reading for a moment. It must still notice the hang-up.
    waiter.send(
        request("/v3/lock/lock", {"name": b64(prefix + "lock"), "lease": leases[1], "": "x" * 200_000})
    )
    await watcher.open_stream("watch", {"create_request": under(prefix)})
    await reaches(proxy, "open_streams", 1, method="Watch/Watch")

    async def contenders_are(number):
        return await count(holder, prefix) == number

    await eventually(lambda: contenders_are(2))
    waiter.hang_up()
    watcher.hang_up()
    await eventually(lambda: contenders_are(1))
    await reaches(proxy, "open_streams", 0, method="Watch/Watch")


async def test_lost_write_is_unknown_and_a_lost_read_is_repeated(
    shared_cluster, make_relay, make_proxy, http, prefix
):
    relay = await make_relay(shared_cluster)
    proxy = await make_proxy(relay)
    client = await http(proxy)
    write = relay.lose_reply(b"once!")
    reply = await client.ask("/v3/kv/put", put(prefix, "once!"))
    assert (reply.status, reply.json) == UNKNOWN
    assert write.hits == 1
    relay.lose_reply(prefix.encode())
    assert (await client.call("kv/range", under(prefix)))["kvs"][0]["version"] == "1"
    await exceeds(proxy, "retries_total", 0, method="KV/Range")


async def test_shutdown_ends_streams_and_waiting_locks_with_an_error(
    shared_cluster, make_proxy, http, prefix
):
    proxy = await make_proxy(shared_cluster)
    idle, waiter, watcher = [await http(proxy) for _ in range(3)]
    leases = [(await idle.call("lease/grant", {"TTL": 60}))["ID"] for _ in range(2)]
    await idle.call("lock/lock", {"name": b64(prefix + "lock"), "lease": leases[0]})
    await watcher.open_stream("watch", {"create_request": under(prefix)})
    await watcher.result()
    waiter.send(request("/v3/lock/lock", {"name": b64(prefix + "lock"), "lease": leases[1]}))
    await watcher.result()

    assert await proxy.stop() == 0
    assert await idle.is_closed()
    reply = await waiter.reply()
    assert (reply.status, reply.json) == UNKNOWN
    assert json.loads([line async for line in watcher.chunks()][-1])["error"]["code"] == 14


async def test_health_follows_what_can_be_served(make_cluster, make_proxy, http, prefix):
    cluster = await make_cluster(2, flags=["--heartbeat-interval=50", "--election-timeout=500"])
    proxy = await make_proxy(cluster)
    client = await http(proxy)
    version = (await client.get("/version")).json

    async def statuses_are(*expected):
        paths = "/health", "/readyz", "/health?serializable=true", "/livez"
        assert tuple([(await client.get(path)).status for path in paths]) == expected
        return True

    await statuses_are(200, 200, 200, 200)
    await cluster.members[1].kill()
    await eventually(lambda: statuses_are(503, 503, 200, 200))
    health = (await client.get("/health")).json
    assert (health["health"], bool(health["reason"])) == ("false", True)
    assert (await client.ask("/v3/kv/put", put(prefix), headers={"Grpc-Timeout": "50m"})).status in (503, 504)

    # A held write whose client has left is never sent.
    leaver = await http(proxy)
    leaver.send(request("/v3/kv/put", put(prefix)))
    await reaches(proxy, "held_calls", 1)
    leaver.hang_up()
    await reaches(proxy, "held_calls", 0)

    await cluster.members[0].kill()
    assert (await client.get("/livez")).body.startswith(b"[-]serializable_read failed: ")
    assert (await client.get("/version")).json == version
    for member in cluster.members:
        member.start()
    await eventually(lambda: statuses_are(200, 200, 200, 200))
    assert await count(client, prefix) == 0


async def test_tls_and_identity_rules_are_those_of_grpc(make_cluster, make_proxy, authority, http, tmp_path):
    cluster = await make_cluster(1, tls=authority.cluster_tls())
    root, allowed, other = (authority.issue(name) for name in ("root", "allowed", "other"))
    socket = f"unix://{tmp_path}/s"
    flags = [*root.client_flags, *root.server_flags, "--allowed-cn=allowed", f"--listen={socket}"]
    proxy = await make_proxy(cluster, *flags, listen="https")

    local = await http(socket)
    await local.call("auth/user/add", {"name": "root", "password": "secret"})
    await local.call("auth/role/add", {"name": "root"})
    await local.call("auth/user/grant", {"user": "root", "role": "root"})
    await local.call("auth/enable")
    await local.call("kv/put", put("k"))

    def context(identity):
        made = ssl.create_default_context(cafile=authority.cert)
        made.load_cert_chain(identity.cert, identity.key)
        return made

    client = await http(proxy, ssl=context(other))
    assert (await client.ask("/v3/kv/put", put("k"))).status in (400, 401)
    token = (await client.call("auth/authenticate", {"name": "root", "password": "secret"}))["token"]
    await client.call("kv/put", put("k"), headers={"Authorization": token})

    # curl offers HTTP/2 as well as HTTP/1.1.
    curl = [
        "curl",
        "-sS",
        "--fail",
        "--noproxy",
        "*",
        "--cacert",
        authority.cert,
        f"{proxy.url}/v3/kv/range",
    ]
    curl += ["-d", json.dumps({"key": b64("k")})]
    done = await run(*curl, "--cert", allowed.cert, "--key", allowed.key)
    assert json.loads(done.stdout)["kvs"][0]["version"] == "2"
    assert (await run(*curl, check=False)).stdout == ""
