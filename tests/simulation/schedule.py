"""One seed's run: the real call drivers, a few callers, a few faults, and then the oracle."""

import asyncio
import gc
import random
from collections import Counter
from functools import cache

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.clock import VirtualLoop
from tests.simulation.etcd import Etcd
from tests.simulation.network import TAG, Network
from tests.simulation.oracle import Operation, violation

# The port is the member's number. Nothing is dialled.
_ENDPOINTS = tuple(parse_endpoint(f"http://127.0.0.1:{number}") for number in (1, 2, 3))
_KEYS = (b"/a", b"/b")
_READ = pb.RangeRequest(key=b"/a", range_end=b"/c")
_GET = pb.Op(range=_READ)
_BUSY_SECONDS = 0.4
_PATIENCE_SECONDS = 60
_AMPLE_WINDOW_SECONDS = 30


@cache
def _settings(exactly_once, retry_window, max_held_calls):
    return Settings(
        endpoints=_ENDPOINTS,
        exactly_once=exactly_once,
        retry_window=retry_window,
        max_held_calls=max_held_calls,
    )


class _OrderedSet(dict):
    def add(self, item):
        self[item] = None

    def discard(self, item):
        self.pop(item, None)


class _Responder:
    def __init__(self, loop):
        self.result = loop.create_future()

    def reply(self, result):
        if not self.result.cancelled():
            self.result.set_result(result)

    fail = reply


class Schedule:
    """Odd seeds run with `--exactly-once`. Only a `traced` schedule writes down what happens in it."""

    def __init__(self, seed, *, traced=False):
        self.seed, self._traced = seed, traced
        self.trace, self.violations = [], []
        self.seen = Counter()
        """How often each fault, retry and ending came up."""
        self._rng = random.Random(seed)
        self._operations = {}

    def run(self):
        self._loop = VirtualLoop(lambda what, error: self.violations.append(f"{what}: {error!r}"))
        # A task's unread error is reported when the task is collected. So that the report replays, and names
        # this seed, the collector runs just once: at the end, over the objects that this schedule made.
        gc.disable()
        try:
            self._loop.run_until_complete(self._main())
            del self._loop, self._proxy, self._network, self._etcd, self._operations
            gc.collect(0)
        finally:
            gc.enable()
        return self

    async def _main(self):
        rng = self._rng
        self._started_at = self._loop.time()
        self._etcd = Etcd(rng, self._log, self._applied)
        self._etcd.store.apply(pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=key)) for key in _KEYS]))
        self._network = Network(self._etcd, self._sent)
        window = rng.choice([_AMPLE_WINDOW_SECONDS] * 3 + [0.05, 0.3])
        flags = bool(self.seed % 2), window, rng.choice([4096] * 7 + [2])
        self._log("exactly_once={}, retry_window={}, max_held_calls={}", *flags)
        self._settings = _settings(*flags)
        self._proxy = Proxy(self._settings, self._network.dial, self._emit, random.Random(self.seed))
        # A set of callbacks is called in the order of their memory addresses, which no seed could replay.
        members = self._proxy._context.members
        members.listeners = _OrderedSet.fromkeys(sorted(members.listeners, key=lambda it: it.__qualname__))
        running = asyncio.create_task(self._proxy.run())
        chosen = rng.choices(faults.PASSING, k=rng.randint(1, 4))
        if rng.random() < 0.15:
            chosen.append(rng.choice(faults.DESTROYING_PROOF))

        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await asyncio.gather(*map(self._strike, chosen), *(self._caller() for _ in range(3)))
                await self._calm_down()
        except TimeoutError:
            self.violations.append(
                f"stuck: {_PATIENCE_SECONDS} s on, a call or the proxy's recovery has not ended"
            )
        self._check_operations(chosen)
        if running.done():
            self.violations.append(f"the proxy stopped: {running.exception()!r}")
        running.cancel()
        await asyncio.wait([running])
        await asyncio.sleep(0.001)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        self._expect_none("tasks after the end", sorted(task.get_coro().__qualname__ for task in tasks))
        self._expect_none("links after the end", [link for link in self._network.links if not link.closed])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _strike(self, fault):
        await asyncio.sleep(self._rng.uniform(0, _BUSY_SECONDS))
        self._log("fault: {}", fault.__name__)
        self.seen[fault.__name__] += 1
        await fault(self._etcd, self._network)

    async def _caller(self):
        """Calls overlap the faults, and the last one comes after whatever held the one before."""
        while True:
            await asyncio.sleep(self._rng.uniform(0, 0.08))
            last = self._loop.time() > self._started_at + _BUSY_SECONDS
            await self._call(*self._request(), patience=self._rng.choice([None] * 6 + [0.02, 0.3, 2]))
            if last:
                return

    def _request(self):
        rng, key = self._rng, self._rng.choice(_KEYS)
        kind = rng.choice(["read", "put", "delete", "update", "update", "remove", "put between reads"])
        if kind == "read":
            return "Range", _READ
        if kind in ("delete", "remove"):
            write = pb.Op(delete=pb.DeleteRangeRequest(key=key, prev_kv=rng.random() < 0.5))
        else:
            value = b"%d" % len(self._operations)
            write = pb.Op(put=pb.PutRequest(key=key, value=value, prev_kv=rng.random() < 0.5))
        if kind == "put":
            return "Put", write.put
        if kind == "delete":
            return "DeleteRange", write.delete
        if kind == "put between reads":
            exists = pb.Compare(key=key, target=pb.Compare.VERSION, result=pb.Compare.GREATER, version=0)
            return "Txn", pb.TxnRequest(compare=[exists], success=[_GET, write, _GET])
        # kube-apiserver's create if the key is absent, and its update or delete otherwise.
        kv = self._etcd.store.history[-1].get(key)
        unchanged = pb.Compare(key=key, target=pb.Compare.MOD, mod_revision=kv.mod_revision if kv else 0)
        return "Txn", pb.TxnRequest(compare=[unchanged], success=[write], failure=[_GET])

    async def _call(self, method, request, patience=None):
        """After `patience` seconds the caller gives up, by its deadline or by cancelling."""
        loop, rng, store = self._loop, self._rng, self._etcd.store
        tag = f"call {len(self._operations)}"
        operation = self._operations[tag] = Operation(
            tag, method, request.SerializeToString(), store.revision
        )
        caller = Caller(((TAG, tag), ("hasleader", "true"))[: rng.randint(1, 2)])
        cancel_at = None
        if patience:
            cancel_at = operation.over_at = loop.time() + patience * rng.random()
            if rng.random() < 0.5:
                # The news that a deadline has passed can be slow to come.
                caller.deadline, cancel_at = cancel_at, cancel_at + rng.choice([0, 0.03, 0.3])
        self._log("{}: {} {}", tag, method, request)
        responder = _Responder(loop)
        handler = self._proxy.call(f"/etcdserverpb.KV/{method}", caller, operation.request, responder)
        try:
            async with asyncio.timeout_at(cancel_at):
                result = await responder.result
        except TimeoutError:
            result = None
            handler.on_cancel()
        if loop.time() < operation.over_at:
            operation.result, operation.over_at, operation.last_revision = result, loop.time(), store.revision
        ending = "gave up" if operation.result is None else getattr(result, "message", "answered")
        self._log("{}: {}", tag, ending)
        self.seen[ending] += 1
        return operation

    async def _calm_down(self):
        """With the faults over, the proxy must serve again and hold on to nothing."""
        etcd, network, proxy = self._etcd, self._network, self._proxy
        network.traps.clear()
        etcd.full = False
        await asyncio.sleep(max(0, network.quiet_at - self._loop.time()))
        while not isinstance((await self._call("Put", pb.PutRequest(key=b"/a"))).result, bytes):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.25)
        self._expect_none(
            "attempts", [str(call) for link in network.links for call in link.calls if call.tag]
        )
        await proxy.drain()
        # The proxy's own upkeep may be held for a moment longer. A leak stays.
        for _ in range(100):
            if not ((levels := proxy.levels()).held_calls or levels.held_bytes or proxy._context.calls):
                break
            await asyncio.sleep(0.1)
        self._expect_none("held calls", levels.held_calls or levels.held_bytes)
        self._expect_none("open calls", len(proxy._context.calls))

    def _check_operations(self, chosen):
        settings = self._settings
        ample = settings.retry_window == _AMPLE_WINDOW_SECONDS and settings.max_held_calls > 2
        provable = settings.exactly_once and not set(chosen) & set(faults.DESTROYING_PROOF)
        for operation in self._operations.values():
            wrong = violation(operation, self._etcd.store)
            excused = operation.unknown and operation.is_write and not provable
            if not wrong and ample and isinstance(operation.result, Failure) and not excused:
                wrong = f"needless error: {operation.result.message!r}"
            if wrong:
                self.violations.append(f"{operation.tag} ({operation.method}): {wrong}")

    def _expect_none(self, what, left):
        if left:
            self.violations.append(f"leaked {what}: {left}")

    def _sent(self, call):
        if call.tag:
            self._log("sent: {}", call)
            self._operations[call.tag].sent_at.append(self._loop.time())

    def _applied(self, call, before, after):
        if call.tag:
            self._operations[call.tag].applied.append((before, after))

    def _emit(self, record):
        match record:
            case records.CallEnded():
                return
            case records.ClusterSummary():
                if self._traced:
                    states = " ".join(endpoint.state for endpoint in record.endpoints)
                    leader = record.leader_id or "none"
                    self._log("proxy: {}; leader {}, writable={}", states, leader, record.writable)
                return
            case records.Retried():
                self.seen[f"retry: {record.reason}"] += 1
            case records.WriteDoubted():
                self.seen[f"doubt: {record.resolution}"] += 1
            case records.Restored() | records.Problem(what="internal error"):
                self.violations.append(f"the proxy reported {record}")
        self._log("proxy: {}", record)

    def _log(self, template, *values):
        if self._traced:
            text = " ".join(template.format(*values).split())
            self.trace.append(f"{self._loop.time() - self._started_at:8.4f}  {text}")


def outcome(seed):
    """A schedule's violations and counts, in a form that can cross between processes."""
    schedule = Schedule(seed).run()
    return schedule.violations, schedule.seen
