"""The same requests go to a member, and through a proxy to its twin. Status and body must be equal."""

import asyncio
import base64
import hashlib
import json

import pytest

from etcd_retry_proxy._gateway.routes import ROUTES
from etcd_retry_proxy._lab.ports import free_port
from tests.etcd.gateway.client import Http, b64, request, under
from tests.support import eventually

# Twins differ in these by chance, so only their presence and type are compared.
_BY_CHANCE = {"token", "dbSize", "dbSizeInUse", "raftIndex", "raftAppliedIndex"}
_LEASE = 7587890123456789123  # Too large for a float to hold.


class Side:
    def __init__(self, url, cluster):
        self.url, self.cluster = url, cluster
        self.headers = {}
        self.names = {}
        """Values that only this side has, such as IDs, and what to compare in their place."""

    def name(self, value, name):
        self.names[str(value)] = f"<{name}>"

    def request(self, path, body, headers=None, **options):
        text = body if isinstance(body, str) else json.dumps(body)
        for value, name in self.names.items():
            text = text.replace(name, value)
        return request(path, text, headers=self.headers | (headers or {}), **options)

    def comparable(self, document, loose):
        if isinstance(document, list):
            return [self.comparable(item, loose) for item in document]
        if not isinstance(document, dict):
            return self.names.get(document, document) if isinstance(document, str) else document
        fields = {
            name: type(value).__name__
            if name in _BY_CHANCE or name in loose
            else self.comparable(value, loose)
            for name, value in document.items()
        }
        if "members" in fields:
            fields["members"].sort(key=str)  # etcd lists them by ID.
        return fields


class Twins:
    def __init__(self, direct, proxied):
        self.sides = direct, proxied
        self.succeeded = set()

    async def ask(self, path, body="", **options):
        async def ask(side):
            async with Http(side.url) as http:
                http.send(side.request(path, body, **options))
                return await (http.head() if options.get("method") == "HEAD" else http.reply())

        direct, proxied = await asyncio.gather(*map(ask, self.sides))
        assert proxied.status == direct.status, (path, body, proxied, direct)
        for header in ("content-type", "www-authenticate", "allow") if direct.body else ():
            assert proxied.headers.get(header) == direct.headers.get(header), (path, header)
        return direct, proxied

    async def same(self, route, body="", status=200, *, loose=(), **options):
        """Returns each side's first JSON document. Of the fields in `loose`, only the type is compared."""
        replies = await self.ask(route if route.startswith("/") else f"/v3/{route}", body, **options)
        assert replies[0].status == status, (route, body, replies[0])
        assert replies[0].body.endswith(b"\n") == replies[1].body.endswith(b"\n")
        documents = [[json.loads(line) for line in reply.body.splitlines()] for reply in replies]
        self.compare(route, documents, loose)
        if status == 200:
            self.succeeded.add(route)
        return [lines[0] if lines else None for lines in documents]

    async def same_text(self, path, status=200, method="GET"):
        direct, proxied = await self.ask(path, method=method)
        assert direct.status == status
        # etcd runs its checks in a random order.
        assert sorted(proxied.body.split(b"\n")) == sorted(direct.body.split(b"\n")), path

    async def same_stream(self, route, body, count, meanwhile=None, order=None):
        """Compare a stream's first `count` messages. `meanwhile` runs after the first."""
        direct, proxied = self.sides
        async with Http(direct.url) as one, Http(proxied.url) as other:
            messages = []
            for side, http in zip(self.sides, (one, other), strict=True):
                http.send(side.request(f"/v3/{route}", body))
                assert (await http.head()).status == 200
                messages.append([await http.result()])
            if meanwhile:
                await meanwhile()
            for seen, http in zip(messages, (one, other), strict=True):
                seen += [await http.result() for _ in range(count - 1)]
        self.compare(route, [sorted(seen, key=order) for seen in messages] if order else messages)
        self.succeeded.add(route)
        return messages[0]

    def compare(self, route, documents, loose=()):
        direct, proxied = (side.comparable(d, loose) for side, d in zip(self.sides, documents, strict=True))
        assert proxied == direct, route

    def name(self, name, values):
        for side, value in zip(self.sides, values, strict=True):
            side.name(value, name)


@pytest.fixture
async def twins(make_cluster, make_proxy):
    # The answers are those of 3.6, whatever the members' release: earlier ones word errors differently.
    flags = ["--heartbeat-interval=50", "--election-timeout=1000"]
    one, other = await asyncio.gather(*(make_cluster(1, version="3.6", flags=flags) for _ in range(2)))
    proxy = await make_proxy(other, "--discover", "--user=root", env={"ETCD_RETRY_PROXY_PASSWORD": "secret"})
    twins = Twins(Side(one.urls[0], one), Side(proxy.url, other))
    for side, reply in zip(twins.sides, await twins.ask("/v3/maintenance/status"), strict=True):
        member = side.cluster.members[0]
        side.name(reply.json["header"]["cluster_id"], "cluster")
        side.name(reply.json["header"]["member_id"], "m0")
        side.name(member.url, "m0 url")
        side.name(member.peer_url, "m0 peer")
    return twins


async def test_every_route_answers_as_a_member_does(twins):
    for part in (pages, keys, spellings, bad_requests, watches, leases, locks, maintenance, auth, members):
        await part(twins)
    # The proxy refuses Defragment on purpose.
    assert set(ROUTES) - twins.succeeded == {"maintenance/defragment"}


async def pages(twins):
    await eventually(lambda: _has_storage_version(twins.sides[0]))
    for path in (
        *("/version", "/health", "/health?serializable=true", "/livez", "/livez?verbose", "/readyz"),
        *("/readyz?verbose", "/readyz?verbose&exclude=non_learner", "/livez/serializable_read?verbose"),
        *(f"/readyz/{check}" for check in ("data_corruption", "linearizable_read", "non_learner")),
    ):
        await twins.same_text(path)
    for path in ("/", "/v2/keys", "/v3alpha/kv/range", "/health/", "/readyz/other"):
        await twins.same_text(path, 404)
    for path in ("/version", "/health", "/readyz"):
        await twins.same_text(path, 405, "POST")
        await twins.same_text(path, 405, "HEAD")
    await twins.same_text("/v3/kv/put", method="OPTIONS")
    await twins.same("kv/nothing", {}, 404)
    await twins.same("kv/range/", {}, 404)
    await twins.same("kv/range", "", 501, method="GET")


async def _has_storage_version(side):
    async with Http(side.url) as http:
        return (await http.get("/version")).json.get("storage") == "3.6.0"


async def keys(twins):
    same, a, b, c = twins.same, b64("k/a"), b64("k/b"), b64("k/c")
    await same("kv/range", {"key": a})
    await same("kv/put", {"key": a, "value": b64("3")})
    await same("kv/put", {"key": b, "value": b64(bytes(range(256)))})
    await same("kv/put", {"key": c})
    await same("kv/put", {"key": a, "value": b64("1"), "prev_kv": True})
    await same("kv/put", {"key": a, "ignore_value": True, "ignore_lease": True, "prev_kv": True})
    await same("/v3beta/kv/range", {"key": a})
    await same("/v3/kv/%72ange?ignored=1", {"key": a})
    for options in (
        *(
            {},
            {"limit": 2},
            {"revision": 3},
            {"serializable": True},
            {"keys_only": True},
            {"count_only": True},
        ),
        *({f"{end}_{kind}_revision": 3} for end in ("min", "max") for kind in ("mod", "create")),
        *(
            {"sort_order": "DESCEND", "sort_target": by}
            for by in ("KEY", "VERSION", "CREATE", "MOD", "VALUE")
        ),
        {"sort_order": "ASCEND", "sort_target": "MOD"},
    ):
        await same("kv/range", under("k/") | options)

    read = {"request_range": under("k/")}
    operands = {"VERSION": "version", "CREATE": "create_revision", "MOD": "mod_revision", "LEASE": "lease"}
    for result in ("EQUAL", "GREATER", "LESS", "NOT_EQUAL"):
        for compare in (
            *({"target": target, operand: 3} for target, operand in operands.items()),
            {"target": "VALUE", "value": b64("1")},
            {"target": "CREATE", "create_revision": 2, **under("k/")},
        ):
            await same("kv/txn", {"compare": [{"key": a, "result": result, **compare}], "failure": [read]})
    writes = [
        {"request_put": {"key": a, "prev_kv": True}},
        {"request_delete_range": {"key": c, "prev_kv": True}},
    ]
    await same("kv/txn", {"success": [*writes, {"request_txn": {"success": [read]}}]})
    await same("kv/txn")

    # Replies of this size are turned into JSON in pieces.
    many = [{"request_put": {"key": b64(f"big/{n}"), "value": b64("v" * n * 9)}} for n in range(120)]
    await same("kv/txn", {"success": many})
    await same("kv/put", {"key": b64("big/one"), "value": b64("x" * 300_000)})
    await same("kv/range", under("big/") | {"limit": 100})
    await same(
        "kv/txn", {"success": [{"request_txn": {"success": [{"request_range": under("big/")}]}}, read]}
    )
    await same("kv/deleterange", under("big/") | {"prev_kv": True})
    await same("kv/deleterange", {"key": b64("none")})

    await same("kv/compaction", {"revision": 3, "physical": True})
    await same("kv/compaction", {"revision": 3}, 400)
    await same("kv/range", {"key": a, "revision": 2}, 400)
    await same("kv/range", {"key": a, "revision": 999}, 400)
    await same("kv/range", "", 400)
    await same("kv/put", {"key": a, "lease": 1}, 404)
    await same("kv/put", {"key": a, "value": b64("x" * 1_600_000)}, 400)
    await same("kv/put", {"key": a, "value": b64("x" * 2_200_000)}, 429)
    await same("kv/txn", {"success": [read] * 129}, 400)


async def spellings(twins):
    await twins.same("kv/put", {"key": b64(b"\xfb\xff"), "value": b64("odd key")})
    start, end = under("k/").values()
    for fields in (
        f'"rangeEnd": "{end}", "keysOnly": true, "sortOrder": 2, "sortTarget": 3, "minModRevision": "1"',
        *(
            f'"range_end": "{end}", "limit": {one}'
            for one in ("1", '"1"', "1.0", '"1.0"', "1e0", "100e-2", "null")
        ),
        *(f'"range_end": "{end}", "sort_order": {order}' for order in ('"descend"', '"2"', "2.0", "null")),
        '"unknown": {"a": [1, {"b": null}]}, "unknown": 2, "Limit": "x", "[an.extension]": 1',
    ):
        await twins.same("kv/range", f'{{"key": "{start}", {fields}}}')
    for key in ("+/8=", "-_8=", "+/8", "-_8", r"+\/8=", r"+/\r\n\r\n8="):
        direct, _ = await twins.same("kv/range", f'{{"key": "{key}"}}')
        assert direct["count"] == "1"
    for wrapping in (" \r\n\t%s\r\n", "%s and more", "%s{}"):
        await twins.same("kv/range", wrapping % json.dumps({"key": start}))
    await twins.same(
        "kv/range", {"key": start}, headers={"Content-Type": "text/plain", "Grpc-Timeout": "20S"}
    )
    await twins.same("kv/range", {"key": start}, headers={"Grpc-Metadata-hasleader": "true"})
    await twins.same("kv/range", {"key": start}, version="1.0")
    # Java's client offers HTTP/2 with every plaintext request.
    await twins.same("kv/range", {"key": start}, headers={"Connection": "Upgrade", "Upgrade": "h2c"})
    await twins.same("kv/range", {"key": start}, 400, headers={"Grpc-Timeout": "soon"})
    await twins.same("kv/range", {"key": start, "sort_order": 9}, 400)


async def bad_requests(twins):
    """Each side words these by itself."""
    keys = ("not base64!", "YQ=", "Y", "YQ==YQ==", "+_8=", "Y Q==", r"YQ==\n", "é", "====")
    numbers = (
        "1.5",
        '""',
        '" 1"',
        '"+1"',
        '"01"',
        '"1_0"',
        '"0x1"',
        "true",
        "NaN",
        str(2**63),
        "1e400",
        "[1]",
    )
    for body in (
        *("{", "nonsense", "[]", '""', "1", "null", "{'key': 'YQ=='}", '{"key": "YQ==",}', "\ufeff{}"),
        *(f'{{"key": "{key}"}}' for key in keys),
        *(f'{{"key": "YQ==", "lease": {number}}}' for number in numbers),
        *('{"key": 1}', '{"key": "YQ==", "key": "Yg=="}', '{"key": "YQ==", "prev_kv": true, "prevKv": true}'),
        *('{"key": "YQ==", "prev_kv": "true"}', '{"key": "YQ==", "prev_kv": 1}', "[" * 20_000),
    ):
        await twins.same("kv/put", body, 400, loose={"message"})
    for body in (
        *({"success": {}}, {"success": [None]}, {"success": [[]]}, {"success": [{"request_put": ""}]}),
        *({"compare": [{"key": "YQ==", "target": target}]} for target in (True, 1.5, 2**31, [])),
        {"compare": [{"key": "YQ==", "version": 1, "lease": 1}]},
    ):
        await twins.same("kv/txn", body, 400, loose={"message"})
    for name in ("1", r'"\ud800"'):
        await twins.same("auth/role/add", f'{{"name": {name}}}', 400, loose={"message"})
    await twins.same("election/observe", "{", 400, loose={"message"})


async def watches(twins):
    key = b64("w/a")

    async def change():
        await twins.same("kv/put", {"key": key, "value": b64("x" * 50_000)})
        await twins.same("kv/deleterange", {"key": key})

    *_, deleted = await twins.same_stream(
        "watch", {"create_request": under("w/") | {"prev_kv": True}}, 3, change
    )
    assert deleted["events"][0]["type"] == "DELETE"
    options = {"filters": ["NOPUT", "other"], "watch_id": "7", "fragment": True, "progress_notify": True}
    await twins.same_stream("watch", {"createRequest": {"key": key, **options}}, 2, change)
    await twins.same_stream("watch", {"create_request": {"key": key, "filters": [1], "start_revision": 4}}, 2)
    await twins.same_stream("watch", {"create_request": {"key": key, "start_revision": 1}}, 2)
    await twins.same_stream("watch", {"create_request": {"key": key, "range_end": b64("a")}}, 1)
    create = json.dumps({"create_request": {"key": key, "watch_id": 3}, "note": '}"\\'})
    await twins.same_stream("watch", create + '{"cancel_request": {"watch_id": 3}}', 2)
    # In etcd the answer to a progress request races with `created`.
    progress = create + '\n{"progress_request": {}}\n'
    await twins.same_stream("watch", progress, 2, order=lambda message: message["watch_id"])


async def leases(twins):
    same = twins.same
    await same("lease/leases")
    await same("lease/grant", {"TTL": 600, "ID": _LEASE})
    await same("lease/grant", {"TTL": "600", "ID": str(_LEASE)}, 400)
    await same("kv/put", {"key": b64("leased"), "lease": _LEASE})
    await same("kv/range", {"key": b64("leased")})
    await same("lease/keepalive", f'{{"ID": {_LEASE}.0}}')
    await same("lease/keepalive", f'{{"ID": "{_LEASE}"}} {{"ID": 5}} {{"ID": ?}} {{"ID": 6}}')
    await same("lease/keepalive")
    for folder in ("lease", "kv/lease"):
        await same(f"{folder}/leases", {})
        await same(f"{folder}/timetolive", {"ID": _LEASE, "keys": True}, loose={"TTL"})
        await same(f"{folder}/timetolive", {"ID": 5})
        await same("lease/grant", {"TTL": 600, "ID": 5})
        await same(f"{folder}/revoke", {"ID": 5})
        await same(f"{folder}/revoke", {"ID": 5}, 404)


async def locks(twins):
    same, name = twins.same, b64("office")
    lock, _ = await same("lock/lock", {"name": b64("lock"), "lease": _LEASE})
    await same("lock/unlock", {"key": lock["key"]})
    await same("election/leader", {"name": name}, 500)
    won, _ = await same("election/campaign", {"name": name, "lease": _LEASE, "value": b64("first")})
    await same("election/leader", {"name": name})
    proclaim = {"leader": won["leader"], "value": b64("second")}
    await twins.same_stream(
        "election/observe", {"name": name}, 2, lambda: same("election/proclaim", proclaim)
    )
    await same("election/resign", {"leader": won["leader"]})
    await same("election/proclaim", proclaim, 500)


async def maintenance(twins):
    same = twins.same

    async def knows_its_storage_version():
        return all("storageVersion" in reply.json for reply in await twins.ask("/v3/maintenance/status"))

    # A new member sets it in the background.
    await eventually(knows_its_storage_version)
    await same("maintenance/status", {})
    await same("maintenance/hash", {}, loose={"hash"})
    await same("maintenance/hashkv", {"revision": 5})
    await same("maintenance/downgrade", {"action": "VALIDATE", "version": "3.5"})
    await same("maintenance/downgrade", {"action": "CANCEL"})

    alarm = {"memberID": "<m0>", "alarm": "NOSPACE"}
    await same("maintenance/alarm", {"action": "ACTIVATE", **alarm})
    await same("maintenance/alarm", {"action": "GET"})
    await same("kv/put", {"key": b64("full")}, 429)
    await twins.same_text("/health", 503)
    await twins.same_text("/health?exclude=NOSPACE")
    await twins.same_text("/readyz")
    await same("maintenance/alarm", {"action": "DEACTIVATE", **alarm})

    ends = []
    for reply in await twins.ask("/v3/maintenance/snapshot"):
        parts = [json.loads(line)["result"] for line in reply.body.splitlines()]
        *database, digest = (base64.b64decode(part["blob"]) for part in parts)
        assert hashlib.sha256(b"".join(database)).digest() == digest
        ends.append([parts[0], parts[-1]])
    twins.compare("snapshot", ends, loose={"blob", "remaining_bytes"})
    twins.succeeded.add("maintenance/snapshot")

    async with Http(twins.sides[1].url) as http:
        refused = await http.ask("/v3/maintenance/defragment")
    assert refused.status == 400
    assert "address each member directly" in refused.json["message"]


async def auth(twins):
    same = twins.same

    async def log_in(name, password, header="Authorization"):
        replies = await same("auth/authenticate", {"name": name, "password": password})
        for side, reply in zip(twins.sides, replies, strict=True):
            side.headers = {header: reply["token"]}

    await same("auth/status")
    await same("auth/authenticate", {"name": "root", "password": "secret"}, 400)
    await same("auth/user/add", {"name": "root", "password": "secret"})
    await same("auth/user/add", {"name": "zoë <&>", "password": "first"})
    await same("auth/user/add", {"name": "bare", "options": {"no_password": True}})
    await same("auth/user/add", {"name": "bare", "password": "again"}, 400)
    for user, role in (("root", "root"), ("zoë <&>", "reader")):
        await same("auth/role/add", {"name": role})
        await same("auth/user/grant", {"user": user, "role": role})
    for kind, prefix in (("READ", "k/"), ("WRITE", "w/"), ("READWRITE", "x/")):
        await same("auth/role/grant", {"name": "reader", "perm": {"permType": kind, **under(prefix)}})
    await same("auth/role/get", {"role": "reader"})
    await same("auth/role/revoke", {"role": "reader", **under("w/")})
    await same("auth/user/changepw", {"name": "zoë <&>", "password": "second"})
    await same("auth/user/get", {"name": "zoë <&>"})
    await same("auth/user/list")
    await same("auth/role/list")
    await same("auth/enable")

    await same("kv/range", under("k/"), 400)
    await same("kv/range", under("k/"), 401, headers={"Authorization": "wrong.1"})
    await same("lease/keepalive", {"ID": _LEASE}, 401, headers={"Authorization": "wrong.1"})
    await same("maintenance/snapshot", {}, 400)
    await same("auth/authenticate", {"name": "zoë <&>", "password": "first"}, 400)
    for path in ("/version", "/health", "/livez", "/readyz"):
        await twins.same_text(path)
    await log_in("zoë <&>", "second")
    await same("kv/range", under("k/"))
    await same("kv/put", {"key": b64("k/a")}, 403)
    await twins.same_stream("watch", {"create_request": under("k/")}, 1)
    await twins.same_stream("watch", {"create_request": under("secret/")}, 1)

    await log_in("root", "secret", "Grpc-Metadata-Token")
    await same("auth/status")
    await same("auth/disable")
    for side in twins.sides:
        side.headers = {}
    await same("auth/user/revoke", {"name": "zoë <&>", "role": "reader"})
    await same("auth/role/delete", {"role": "reader"})
    await same("auth/user/delete", {"name": "bare"})
    await same("auth/user/list")


async def members(twins):
    async def add(name):
        body = {"peerURLs": [f"<{name} peer>"], "isLearner": True}
        replies = await twins.ask("/v3/cluster/member/add", body)
        twins.name(name, [reply.json["member"]["ID"] for reply in replies])
        twins.compare("add", [reply.json for reply in replies])
        twins.succeeded.add("cluster/member/add")

    same = twins.same
    await same("cluster/member/list")
    twins.name("spare peer", [f"http://127.0.0.1:{free_port()}" for _ in twins.sides])
    await add("spare")
    await same("cluster/member/remove", {"ID": "<spare>"})
    await same("cluster/member/remove", {"ID": "<spare>"}, 404)
    await same("cluster/member/update", {"ID": "<m0>", "peerURLs": ["<m0 peer>"]})
    await same("cluster/member/promote", {"ID": "<m0>"}, 400)

    joiners = [await side.cluster.new_member() for side in twins.sides]
    twins.name("m1 peer", [member.peer_url for member in joiners])
    twins.name("m1 url", [member.url for member in joiners])
    await add("m1")
    await asyncio.gather(*(side.cluster.join(m) for side, m in zip(twins.sides, joiners, strict=True)))
    await same("cluster/member/list", {"linearizable": True})
    await same("cluster/member/promote", {"ID": "<m1>"})
    await same("maintenance/transfer-leadership", {"targetID": 1}, 400)
    await same("maintenance/transfer-leadership", {"targetID": "<m1>"})
