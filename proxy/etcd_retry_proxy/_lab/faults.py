"""Faults as whole stories: each strikes the leader, and returns once the cluster is healthy again."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.member import Member

FREEZE_SECONDS: Final = 5


@dataclass(frozen=True, slots=True)
class Fault:
    """One fault that happened. Times are on `time.monotonic`, as in a `Report`."""

    name: str
    member: str
    start: float
    end: float


async def _move(cluster: Cluster, member: Member) -> None:
    await cluster.move_leader()


async def _kill(cluster: Cluster, member: Member) -> None:
    await member.kill()
    await cluster.leader()
    member.start()


async def _freeze(cluster: Cluster, member: Member) -> None:
    member.freeze()
    try:
        await asyncio.sleep(FREEZE_SECONDS)
    finally:
        member.thaw()


async def _restart(cluster: Cluster, member: Member) -> None:
    await member.restart()


async def _partition(cluster: Cluster, member: Member) -> None:
    await cluster.partition(member)
    try:
        await asyncio.sleep(FREEZE_SECONDS)
    finally:
        await cluster.heal()


async def _defrag(cluster: Cluster, member: Member) -> None:
    await member.defragment()


FAULTS: Final[dict[str, Callable[[Cluster, Member], Awaitable[None]]]] = {
    "move": _move,
    "kill": _kill,
    "freeze": _freeze,
    "restart": _restart,
    "partition": _partition,
    "defrag": _defrag,
}


async def strike(cluster: Cluster, name: str, member: Member | None = None) -> Fault:
    """Put `member`, or else the leader, through the fault `name`."""
    member = member or await cluster.leader()
    start = time.monotonic()
    await FAULTS[name](cluster, member)
    await cluster.wait_healthy()
    return Fault(name, member.name, start, time.monotonic())
