"""Repeated faults on a local cluster, and the same load directly and through the proxy meanwhile."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from etcd_retry_proxy._lab import disk
from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.faults import DISK_FAULTS, GRAY_FAULTS, PATH_FAULTS, Fault, add_ballast, strike
from etcd_retry_proxy._lab.load import Load
from etcd_retry_proxy._lab.member import Member
from etcd_retry_proxy._lab.proxy import Proxy
from etcd_retry_proxy._lab.relay import Relay
from etcd_retry_proxy._lab.report import Report
from etcd_retry_proxy._wire import etcd_pb2 as pb

# Defrag is last because its ballast would slow the restarts and the learner's catch-up.
KINDS: Final = ("move", "kill", "freeze", "restart", "partition", "learner", *GRAY_FAULTS, "defrag")

_REST_SECONDS = 0.5
_LEARNER_SECONDS = 2
_LARGE_VALUE_BYTES = 4096


def possible_kinds() -> tuple[str, ...]:
    """The kinds that this machine can cause."""
    return tuple(kind for kind in KINDS if kind not in DISK_FAULTS or disk.is_supported())


@dataclass(frozen=True, slots=True)
class Act:
    """One kind of fault, repeated, and what each load saw of it."""

    kind: str
    faults: list[Fault]
    direct: Report
    proxied: Report


class Drill:
    """A cluster and a proxy before it. `urls` lists the members and, if one is to come, the learner.

    For faults of the path, the direct clients and the proxy each reach the members through one of `relays`.
    """

    def __init__(
        self, cluster: Cluster, proxy: Proxy, urls: list[str], spare: Member | None, relays: Sequence[Relay]
    ) -> None:
        self._relays = relays
        self.cluster, self.proxy, self.urls = cluster, proxy, urls
        self._spare = spare
        self._has_ballast = False

    async def compare(self, kinds: Sequence[str], seconds: float, begin: Callable[[str], None]) -> list[Act]:
        """Share `seconds` among `kinds`. Each strikes at least once, however long that takes."""
        end = time.monotonic() + seconds
        acts = []
        for done, kind in enumerate(kinds):
            begin(kind)
            acts.append(await self.play(kind, seconds=(end - time.monotonic()) / (len(kinds) - done)))
        return acts

    async def play(self, kind: str, *, times: int = 1, seconds: float = 0) -> Act:
        """Strike at least this often and this long. The loads are new, so that no stall carries over."""
        async with self.staged(kind), self._loads(kind) as (direct, proxied):
            until = time.monotonic() + seconds
            faults: list[Fault] = []
            while len(faults) < times or time.monotonic() < until:
                faults.append(await self.strike(kind))
            await asyncio.sleep(_REST_SECONDS)
        if kind == "learner":
            faults = [Fault(kind, faults[0].member, faults[0].start, faults[-1].end)]
        return Act(kind, faults, direct, proxied)

    @contextlib.asynccontextmanager
    async def _loads(self, kind: str) -> AsyncIterator[tuple[Report, Report]]:
        """Both stop together. Nested, one would go on making calls while the other waits out a stall."""
        size = _LARGE_VALUE_BYTES if kind == "mtu" else 1
        members = self.urls[: len(self.cluster.members)]
        direct, proxied = Load(members, value_bytes=size), Load([self.proxy.url], value_bytes=size)
        over = asyncio.Event()

        async def run(load: Load) -> None:
            async with load:
                await over.wait()

        tasks = [asyncio.create_task(run(load)) for load in (direct, proxied)]
        try:
            yield direct.report, proxied.report
            over.set()
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    @contextlib.asynccontextmanager
    async def staged(self, kind: str) -> AsyncIterator[None]:
        """What must be in place while `kind` strikes."""
        if kind == "defrag" and not self._has_ballast:
            await add_ballast(self.cluster)
            self._has_ballast = True
        learner = self._spare if kind == "learner" else None
        if learner:
            request = pb.MemberAddRequest(peer_urls=[learner.peer_url], is_learner=True)
            await self.cluster.call("Cluster/MemberAdd", request)
            # A learner that starts from a snapshot refuses its own announcement with "too many requests"
            # until it has applied a later entry, so on an idle cluster it would never come up.
            async with Load(self.cluster.urls, users=1):
                await self.cluster.join(learner)
        yield
        if learner:
            await self.cluster.remove(learner)
            await learner.kill()
            shutil.rmtree(learner.data_dir)

    async def strike(self, kind: str) -> Fault:
        """One fault, inside `staged`."""
        if kind == "learner" and self._spare:
            start = time.monotonic()
            await asyncio.sleep(_LEARNER_SECONDS)
            return Fault(kind, self._spare.name, start, time.monotonic())
        await asyncio.sleep(_REST_SECONDS)
        return await strike(self.cluster, kind, relays=self._relays)


@contextlib.asynccontextmanager
async def start_drill(etcd: Path, kinds: Sequence[str], *proxy_flags: str) -> AsyncIterator[Drill]:
    # Without the flag, etcd refuses a learner for 5 s after any member has connected.
    flags = ["--strict-reconfig-check=false"]
    cluster = Cluster(
        etcd,
        flags=flags,
        partitionable="partition" in kinds,
        slowable_disks=any(kind in DISK_FAULTS for kind in kinds),
    )
    async with cluster, contextlib.AsyncExitStack() as stack:
        spare = await cluster.new_member() if "learner" in kinds else None
        urls = [*cluster.urls, spare.url] if spare else cluster.urls
        direct_urls, proxy_urls, relays = urls, urls, []
        if any(kind in PATH_FAULTS for kind in kinds):
            relays = [await stack.enter_async_context(Relay(urls)) for _ in range(2)]
            direct_urls, proxy_urls = (relay.urls for relay in relays)
        async with Proxy(proxy_urls, *proxy_flags) as proxy:
            yield Drill(cluster, proxy, direct_urls, spare, relays)
