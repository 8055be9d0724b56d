"""What greedy or stalled clients cost the proxy and its other clients, over JSON and over gRPC.

python -m bench.bounds [CASE ...]
"""

import asyncio
import contextlib
import json
import socket
import sys
import time

from bench.common import front, loadgen, print_table
from bench.footprint import MEGABYTE, read_json_list, read_list, under
from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.retry.methods import HEALTH_CHECK, PUT, TRANSACTION, WATCH
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._transport.native import dial
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.gateway.client import Http, b64, chunk, request
from tests.support import STEADY_LEADER, Etcd, eventually, put_op
from tests.support.cluster import Cluster
from tests.transport import wire
from tools import toolchain


class Watcher:
    """Counts bytes, and keeps none."""

    size = 0

    def on_message(self, message):
        self.size += len(message)

    def on_end(self, failure):
        pass


class Json:
    def __init__(self, url, stack):
        self.url, self.stack = url, stack

    def connect(self):
        return self.stack.enter_async_context(Http(self.url))

    async def watch(self, start, end, revision, *, reading, prev_kv=False):
        http, watcher = await self.connect(), Watcher()
        create = {"key": b64(start), "range_end": b64(end), "start_revision": revision, "prev_kv": prev_kv}
        await http.open_stream("watch", {"create_request": create})

        async def read():
            while data := await http.reader.read(1 << 16):
                watcher.on_message(data)

        if reading:
            self.stack.callback(asyncio.create_task(read()).cancel)
        return watcher

    async def list(self, megabytes):
        await read_json_list(self.url, megabytes, 0)

    async def stall_in_put(self):
        (await self.connect()).send(request("/v3/kv/put", self._put())[:-100])

    async def put_passes(self):
        return (await (await self.connect()).ask("/v3/kv/put", self._put())).status == 200

    async def txn_sender(self, keys):
        http = await self.connect()
        puts = [{"request_put": {"key": b64(key), "value": b64(bytes(100))}} for key in keys]
        body = json.dumps({"success": puts})
        return lambda: http.call("kv/txn", body)

    def _put(self):
        return b'{"key":"a2V5","value":"%b"}' % b64(MEGABYTE).encode()


class Grpc:
    def __init__(self, url, stack):
        self.url, self.stack = url, stack

    async def connect(self):
        await (link := dial(parse_endpoint(self.url))).connect(10)
        self.stack.callback(link.abandon)
        return link

    async def watch(self, start, end, revision, *, reading, prev_kv=False):
        stream = (await self.connect()).stream(WATCH.path, (), None, watcher := Watcher())
        create = pb.WatchCreateRequest(key=start, range_end=end, start_revision=revision, prev_kv=prev_kv)
        stream.send(pb.WatchRequest(create=create).SerializeToString())
        if not reading:
            stream.pause()
        return watcher

    async def list(self, megabytes):
        await read_list(self.url, megabytes, 0)

    async def stall_in_put(self):
        peer = await self.stack.enter_async_context(await wire.Wire.to(parse_endpoint(self.url)))
        body = wire.message(self._put())[:-100]
        peer.send(wire.headers(1, wire.request(PUT.path)), wire.data(1, body[:16_000]))
        await peer.until(lambda frame: frame.stream_id == 1)
        peer.send(*(wire.data(1, body[at : at + 16_000]) for at in range(16_000, len(body), 16_000)))

    async def put_passes(self):
        with contextlib.suppress(RpcError):
            return bool(await ask(await self.connect(), PUT.path, self._put(), (), 20))
        return False

    async def txn_sender(self, keys):
        link = await self.connect()
        body = pb.TxnRequest(success=[put_op(key, bytes(100)) for key in keys]).SerializeToString()
        return lambda: ask(link, TRANSACTION.path, body, (), 20)

    def _put(self):
        return put_op("key", MEGABYTE).put.SerializeToString()


async def stalled_watchers(proxy, clients, etcd):
    for _ in range(30):
        await clients.watch(b"/list/", b"/list/020", 1, reading=False)
    await asyncio.sleep(5)
    return "30 watchers stall, 20 MB behind: peak MB", under(proxy.peak_megabytes(), 200), 200


async def many_lists(proxy, clients, etcd):
    await asyncio.gather(*(clients.list(3) for _ in range(200)))
    return "200 lists of 3 MB at once: peak MB", under(proxy.peak_megabytes(), 250), 250


async def long_list(proxy, clients, etcd):
    await clients.list(200)
    return "One list of 200 MB: peak MB", under(proxy.peak_megabytes(), 100), 100


async def long_revision(proxy, clients, etcd):
    for number in range(200):
        await etcd.put(f"/doomed/{number:03}", MEGABYTE)
    start = (await etcd.put("/doomed")).header.revision + 1
    *_, reader = [
        await clients.watch(b"/doomed/", b"/doomed0", start, reading=last, prev_kv=True)
        for last in (False, False, True)
    ]
    await etcd.delete("/doomed/", prefix=True)
    await eventually(lambda: reader.size > 200 * len(MEGABYTE))
    return (
        "One revision of 200 MB, to a watcher that reads and two that stall: peak MB",
        under(proxy.peak_megabytes(), 100),
        100,
    )


async def busy_watchers(proxy, clients, etcd):
    ours = await read_among_watchers(proxy.url, clients, etcd)
    await clients.stack.aclose()
    direct = await read_among_watchers(etcd.url, type(clients)(etcd.url, clients.stack), etcd)
    figure = f"{under(ours, 20)} ({direct:.0f} directly)"
    return "500 watchers get 40 events a second: p99 of another client's read, ms", figure, 20


async def read_among_watchers(url, clients, etcd):
    await etcd.put("/bench/read", b"v" * 1000)
    watchers = [await clients.watch(b"/busy/", b"/busy0", 0, reading=True) for _ in range(500)]
    await eventually(lambda: all(watcher.size for watcher in watchers))
    reads, events = asyncio.create_task(loadgen(url, "read", concurrency=1, duration="4s")), 0
    began = time.monotonic()
    while not reads.done():
        await etcd.put("/busy/key", bytes(50))
        events += 1
        await asyncio.sleep(began + events / 40 - time.monotonic())
    await eventually(lambda: all(watcher.size > 50 * events for watcher in watchers))
    return 1000 * reads.result()["p99"]


async def odd_bodies(proxy, clients, etcd):
    if not isinstance(clients, Json):
        return None
    bodies = (
        b'{"a":' * 3_000_000 + b"1" + b"}" * 3_000_000,
        b"{%b}" % b",".join([b'"a":' + b'{"a":' * 30 + b"1" + b"}" * 30] * 95_000),
        json.dumps({"compare": [{"key": "YQ=="}] * 45_000}).encode(),
        b'{"a":"%b"}' % (b"\\n" * 9_000_000),
        b'{"a":%b}' % (b"9" * 18_000_000),
        json.dumps({"success": [{"request_put": {"key": "YQ==", "value": b64(bytes(13_000_000))}}]}).encode(),
    )
    in_bytes = request("/v3/kv/txn", None, headers={"Transfer-Encoding": "chunked"}) + chunk(b" ") * 1_000_000
    requests = [*(request("/v3/kv/txn", body) for body in bodies), in_bytes + chunk(b"")]
    assert (await (await clients.connect()).get("/version")).status == 200
    # The proxy answers a health check itself, so its wait is the loop's and not etcd's.
    link, waits = await Grpc(proxy.url, clients.stack).connect(), []

    def send_all():
        for sent in requests:
            with socket.create_connection(("127.0.0.1", parse_endpoint(proxy.url).port)) as sock:
                sock.sendall(sent)
                assert sock.recv(100).startswith(b"HTTP/1.1 ")

    sending = asyncio.create_task(asyncio.to_thread(send_all))
    while not sending.done():
        began = time.monotonic()
        await ask(link, HEALTH_CHECK.path, b"", (), 60)
        waits.append(time.monotonic() - began)
        await asyncio.sleep(0.002)
    await sending
    figure = f"{under(1000 * max(waits), 50)} (peak {proxy.peak_megabytes():.0f} MB)"
    return "Bodies of up to 18 MB, made to be slow: another client's longest wait, ms", figure, 50


async def uploads(proxy, clients, etcd):
    for _ in range(105):
        await clients.stall_in_put()
    await asyncio.sleep(2)
    refused = [await clients.put_passes() for _ in range(10)].count(False)
    return "105 senders stall inside a 1 MB put: of 10 healthy puts, refused", under(refused, 0), 0


async def txns(proxy, clients, etcd):
    async def rate(clients):
        send, count, began = await clients.txn_sender([f"/txn/{n}" for n in range(100)]), 0, time.monotonic()
        while time.monotonic() - began < 2:
            await send()
            count += 1
        return count / (time.monotonic() - began)

    ours, direct = await rate(clients), await rate(type(clients)(etcd.url, clients.stack))
    return "Txns of 100 puts: a second", f"{ours:.0f} ({direct:.0f} directly)", 150


CASES = (stalled_watchers, many_lists, long_list, busy_watchers, odd_bodies, uploads, txns, long_revision)


async def main(names):
    if unknown := set(names) - {case.__name__ for case in CASES}:
        sys.exit(f"no case is called {', '.join(unknown)}")
    rows = []
    async with (
        Cluster(toolchain.path("etcd"), 1, flags=STEADY_LEADER) as cluster,
        Etcd(cluster.urls[0]) as etcd,
    ):
        etcd.url = cluster.urls[0]
        cases = [case for case in CASES if case.__name__ in names or not names]
        for number in range(200 if {stalled_watchers, many_lists, long_list} & {*cases} else 0):
            await etcd.put(f"/list/{number:03}", MEGABYTE)
        for case in cases:
            results = []
            for protocol in (Json, Grpc):
                async with front("proxy", cluster) as proxy, contextlib.AsyncExitStack() as stack:
                    results.append(await case(proxy, protocol(proxy.url, stack), etcd))
            (name, over_json, goal), over_grpc = results
            rows.append([name, over_json, over_grpc[1] if over_grpc else "", goal])
    print_table("Greedy and stalled clients", ["Case", "JSON", "gRPC", "Target"], rows)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
