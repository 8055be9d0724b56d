"""The same requests go to a member, and through a proxy to its twin. Replies and keys must be equal."""

import asyncio
import json

import grpc
import pytest
from google.protobuf import json_format

from etcd_retry_proxy._gateway.routes import ROUTES
from tests.etcd.gateway.client import Http, b64
from tests.support import eventually, reaches

_BY_CHANCE = {"cluster_id", "member_id", "raft_term"}
A, B, C = 0x7AB3C0FFEE123456, 11, -12


class Side:
    """`client` speaks gRPC to the member or the proxy. `witness` is the member's root."""

    def __init__(self, url, cluster, client, witness):
        self.url, self.cluster, self.client, self.witness = url, cluster, client, witness
        self.token = None

    async def keys(self):
        read = await self.witness.get("", prefix=True)
        return read.header.revision, list(read.kvs)


class Grpc(Side):
    async def ask(self, route, body):
        route = ROUTES[route]
        try:
            request = json_format.ParseDict(body, route.request())
            reply = await self.client.call(route.method.path, request, route.reply, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            return {"code": error.code().value[0], "message": error.details()}
        return json_format.MessageToDict(reply, preserving_proto_field_name=True)

    async def observe(self, body):
        route = ROUTES["election/observe"]
        stream = self.client.stream(route.method.path, route.reply, metadata=self._metadata)
        await stream.send(json_format.ParseDict(body, route.request()))
        await stream.half_close()
        try:
            while reply := await stream.receive():
                yield json_format.MessageToDict(reply, preserving_proto_field_name=True)
        finally:
            # A member's recipes share one watch stream, with the rights of whoever opened it.
            stream.cancel()

    @property
    def _metadata(self):
        return [("token", self.token)] if self.token else []


class Json(Side):
    async def ask(self, route, body):
        async with Http(self.url) as http:
            reply = await http.ask(f"/v3/{route}", body, headers=self._headers)
        if reply.status == 200:
            return reply.json
        return {"code": reply.json["code"], "message": reply.json["message"], "status": reply.status}

    async def observe(self, body):
        async with Http(self.url) as http:
            await http.open_stream("election/observe", body, headers=self._headers)
            while line := await http.chunk():
                if line.strip():
                    yield json.loads(line)["result"]

    @property
    def _headers(self):
        return {"Authorization": self.token} if self.token else {}


def comparable(document):
    if not isinstance(document, dict):
        return document
    return {name: name in _BY_CHANCE or comparable(value) for name, value in document.items()}


class Twins:
    def __init__(self, version, *sides):
        self.version, self.sides = version, sides

    async def each(self, do):
        return await asyncio.gather(*map(do, self.sides))

    async def agree(self, replies, error=None):
        direct, proxied = map(comparable, replies)
        assert proxied == direct
        assert (direct or {}).get("message") == error
        await self.have_the_same_keys()
        return replies[0]

    async def have_the_same_keys(self):
        direct, proxied = await self.each(Side.keys)
        assert proxied == direct

    async def same(self, route, body, error=None):
        return await self.agree(await self.each(lambda side: side.ask(route, body)), error)

    async def queue_up(self, route, body):
        """Start a call that has to wait, and return it once its key stands in both lines."""
        revision, _ = await self.sides[0].keys()
        calls = asyncio.ensure_future(self.each(lambda side: side.ask(route, body)))
        await self.reach(revision + 1)
        assert not calls.done()
        return calls

    async def reach(self, revision):
        async def reached():
            return [seen for seen, _ in await self.each(Side.keys)] == [revision] * 2

        await eventually(reached)
        await self.have_the_same_keys()

    async def login(self, name):
        for side in self.sides:
            side.token = None
            side.token = (await side.ask("auth/authenticate", {"name": name, "password": "pw"}))["token"]


@pytest.mark.parametrize("kind", [Grpc, Json])
async def test_locks_and_elections_answer_as_a_member_does(
    make_cluster, make_proxy, connect, etcd_version, kind
):
    flags = ["--heartbeat-interval=50", "--election-timeout=1000"]
    one, other = await asyncio.gather(make_cluster(1, flags=flags), make_cluster(1, flags=flags))
    proxy = await make_proxy(other)
    twins = Twins(
        etcd_version,
        *[
            kind(url, cluster, await connect(url), await connect(cluster.urls[0]))
            for url, cluster in ((one.urls[0], one), (proxy.url, other))
        ],
    )
    story = (locks, elections, bad_requests, asking_again, no_lease)
    for part in story:
        await fresh_leases(twins)
        await part(twins)

    await reaches(one.members[0], "etcd_debugging_mvcc_watch_stream_total", 0)
    await twins.each(lambda side: side.witness.enable_auth(side.cluster))
    for user, right in (("app", "readwrite"), ("reader", "read"), ("writer", "write")):
        await twins.each(lambda side: side.witness.add_user(user, "pw", {"/app/": right}))  # noqa: B023
    await twins.login("app")
    for part in (*story, rights):
        await fresh_leases(twins)
        await part(twins)


async def fresh_leases(twins):
    for side in twins.sides:
        await side.witness.delete("", prefix=True)
        for lease in (A, B, C):
            if await side.witness.time_to_live(lease) < 0:
                await side.witness.grant(600, id=lease)


async def locks(twins):
    same, name = twins.same, b64(b"/app/\xff lock")
    held = await same("lock/lock", {"name": name, "lease": A})
    second = await twins.queue_up("lock/lock", {"name": name, "lease": B})
    third = await twins.queue_up("lock/lock", {"name": name, "lease": C})
    await same("lock/unlock", {"key": held["key"]})
    held = await twins.agree(await second)
    assert not third.done()
    await same("lock/unlock", {"key": held["key"]})
    held = await twins.agree(await third)

    expiring = await twins.queue_up("lock/lock", {"name": name, "lease": B})
    await twins.each(lambda side: side.witness.revoke(B))
    await same("lock/unlock", {"key": held["key"]})
    direct, proxied = await expiring
    # 3.4.16 does not read the key again, and reports a win.
    await twins.agree([proxied if twins.version == (3, 4) else direct, proxied], "mutex: session is expired")
    await same("lock/unlock", {"key": held["key"]})


async def elections(twins):
    same, name = twins.same, {"name": b64("/app/office")}
    observers = [side.observe(name) for side in twins.sides]

    def news():
        return asyncio.gather(*map(anext, observers))

    await same("election/leader", name, "election: no leader")
    first_news = news()
    first = (await same("election/campaign", name | {"lease": A, "value": b64("a")}))["leader"]
    await twins.agree(await first_news)
    waiting = await twins.queue_up("election/campaign", name | {"lease": B, "value": b64("b")})
    await same("election/leader", name)
    for value in ("again", "again", ""):
        await same("election/proclaim", {"leader": first, "value": b64(value)})
        await twins.agree(await news())
    await same("election/proclaim", {"leader": first | {"rev": 1}}, "election: not leader")
    await same("election/resign", {"leader": first | {"rev": 1}})
    await same("election/resign", {"leader": first})
    second = (await twins.agree(await waiting))["leader"]
    await twins.agree(await news())
    await same("election/proclaim", {"leader": first}, "election: not leader")
    await same("election/resign", {"leader": first})
    await same("election/resign", {"leader": second})
    await same("election/campaign", name | {"lease": C})
    await twins.agree(await news())
    for observer in observers:
        await observer.aclose()


async def bad_requests(twins):
    same, name = twins.same, {"name": b64("/app/x")}
    for route in ("lock/lock", "election/campaign"):
        await same(route, name | {"lease": 404}, "etcdserver: requested lease not found")
    await same("lock/unlock", {}, "etcdserver: key is not provided")
    for route in ("election/proclaim", "election/resign"):
        await same(route, {}, '"leader" field must be provided')
        await same(route, {"leader": {"lease": A}}, "etcdserver: key is not provided")
    too_large = name | {"lease": A, "value": b64(bytes(1_600_000))}
    await same("election/campaign", too_large, "etcdserver: request is too large")


async def asking_again(twins):
    """The one difference: the proxy writes a key that is there already, with the value that it is to have."""
    name, key = {"name": b64("/app/again"), "lease": B}, f"/app/again/{B:x}"
    direct, _ = twins.sides
    await twins.same("election/campaign", name | {"value": b64("kept")})
    for route, fields, member_writes in (
        ("lock/lock", {}, False),
        ("election/campaign", {"value": b64("kept")}, False),
        ("election/campaign", {"value": b64("changed")}, True),
    ):
        replies = await twins.each(lambda side: side.ask(route, name | fields))  # noqa: B023
        if not member_writes:
            await direct.witness.put(key, ignore_value=True, ignore_lease=True)
        before, after = (int(reply.pop("header")["revision"]) for reply in replies)
        assert after == before + 1
        await twins.agree(replies)


async def no_lease(twins):
    for route in ("lock/lock", "election/campaign"):
        for side in twins.sides:
            reply = await side.ask(route, {"name": b64("/app/unleased")})
            (kv,) = (await side.witness.get("/app/unleased/", prefix=True)).kvs
            assert kv.key == b"/app/unleased/%x" % kv.lease
            assert reply.get("leader", reply)["key"] == b64(kv.key)
            assert 30 < await side.witness.time_to_live(kv.lease) <= 60
            await side.witness.revoke(kv.lease)
    await twins.have_the_same_keys()


async def rights(twins):
    same, denied = twins.same, "etcdserver: permission denied"
    ours, theirs = {"name": b64("/app/x")}, {"name": b64("/secret")}
    leader = (await same("election/campaign", ours | {"lease": A}))["leader"]
    every_call = [
        ("lock/lock", ours | {"lease": B}),
        ("election/campaign", ours | {"lease": B}),
        ("election/proclaim", {"leader": leader}),
        ("election/resign", {"leader": leader}),
        ("election/resign", {"leader": leader | {"rev": 1}}),
    ]
    unlocks = [("lock/unlock", {"key": key}) for key in (leader["key"], b64("/app/absent"))]
    for route in ("lock/lock", "election/campaign"):
        await same(route, theirs | {"lease": B}, denied)
    await same("election/leader", theirs, denied)
    await same("lock/unlock", {"key": b64("/secret/1")}, denied)
    assert await twins.each(lambda side: anext(side.observe(theirs), "ended")) == ["ended"] * 2

    for token, error in ((None, "user name is empty"), ("wrong.1", "invalid auth token")):
        for side in twins.sides:
            side.token = token
        for route, body in (*every_call, *unlocks, ("election/leader", ours)):
            await same(route, body, f"etcdserver: {error}")
    await twins.login("reader")
    await same("election/leader", ours)
    for route, body in (*every_call, *unlocks):
        await same(route, body, denied)
    await twins.login("writer")
    for route, body in every_call:
        await same(route, body, denied)
    for route, body in unlocks:
        await same(route, body)
