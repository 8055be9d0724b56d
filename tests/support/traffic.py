"""Reads, creates and a watch at a steady rate, which a stall does not slow down."""

import asyncio
import itertools
import time
from typing import NamedTuple

from grpc.aio import AioRpcError

from tests.support import compare_mod, eventually, put_op, run
from tools import toolchain

_KINDS = {"read", "create", "event"}
_LOOP_PASSES_PER_TURN = 16
"""grpc.aio signals each result with a byte on a socket, and takes one byte in each pass of the event loop.

A busy machine puts the calls behind their schedule. Were they then started in every pass, that socket would
fill, and results would come only every 200 passes, with a single event among them.
"""


async def saturate(proxy, seconds):
    """Read and write as fast as the machine allows."""
    flags = [f"-target={proxy.url.removeprefix('http://')}", f"-duration={seconds}s", "-concurrency=64"]
    await run(toolchain.path("loadgen"), flags[0], "-load=seed")
    await asyncio.gather(
        *(run(toolchain.path("loadgen"), *flags, f"-load={load}") for load in ("read", "write"))
    )


class Sample(NamedTuple):
    kind: str
    """`read`, `create` or `event`. An event's time is counted from the start of its create."""
    start: float
    end: float
    member_id: int = 0
    error: str = ""


class Traffic:
    """Runs inside `async with`. Leaving checks that the watch saw each acknowledged create, and only once."""

    def __init__(self, client, prefix, *, rate=20, value_bytes=1):
        self.samples = []
        self._client, self._prefix, self._rate, self._value = client, prefix, rate, bytes(value_bytes)
        self._started_at, self._acknowledged, self._seen = {}, set(), []
        self._calls = []

    async def __aenter__(self):
        watch = self._client.watch()
        await watch.create(self._prefix, prefix=True)
        self._watching = asyncio.create_task(self._watch(watch))
        self._calling = asyncio.create_task(self._call())
        return self

    async def __aexit__(self, failure, *_):
        self._calling.cancel()
        try:
            if not failure:
                await asyncio.gather(*self._calls)
                await eventually(lambda: self._watching.done() or self._acknowledged <= set(self._seen))
                assert not self._watching.done(), self._watching.result()
                assert len(self._seen) == len(set(self._seen))
        finally:
            for task in (self._watching, *self._calls):
                task.cancel()

    def of(self, kind, since=0):
        return [sample for sample in self.samples if sample.kind == kind and sample.start >= since]

    @property
    def errors(self):
        return [sample for sample in self.samples if sample.error]

    async def goes_on(self):
        """Wait for a read, a create and an event that begin from now on. Returns the member of each."""
        now = time.monotonic()

        def latest():
            members = {s.kind: s.member_id for s in self.samples if s.start >= now and not s.error}
            missing = _KINDS - members.keys()
            assert not missing, f"no {missing}; last errors: {self.errors[-3:]}; watch: {self._watching}"
            return members

        return await eventually(latest)

    async def _call(self):
        begun = time.monotonic()
        for turn in itertools.count():
            await asyncio.sleep(begun + turn / self._rate - time.monotonic())
            self._calls += [
                asyncio.create_task(self._timed("read", self._client.get(self._prefix))),
                asyncio.create_task(self._timed("create", self._create(f"{self._prefix}{turn}".encode()))),
            ]
            for _ in range(_LOOP_PASSES_PER_TURN):
                await asyncio.sleep(0)

    async def _create(self, key):
        self._started_at[key] = time.monotonic()
        reply = await self._client.txn([compare_mod(key, 0)], [put_op(key, self._value)])
        assert reply.succeeded, "a create met its own earlier copy"
        self._acknowledged.add(key)
        return reply

    async def _timed(self, kind, call):
        start = time.monotonic()
        try:
            outcome = {"member_id": (await call).header.member_id}
        except AioRpcError as error:
            outcome = {"error": error.details()}
        self.samples.append(Sample(kind, start, time.monotonic(), **outcome))

    async def _watch(self, watch):
        while (reply := await watch.receive(None)) and not reply.canceled:
            for event in reply.events:
                self._seen.append(event.kv.key)
                start = self._started_at[event.kv.key]
                self.samples.append(Sample("event", start, time.monotonic(), reply.header.member_id))
        return f"the watch ended with {reply}"
