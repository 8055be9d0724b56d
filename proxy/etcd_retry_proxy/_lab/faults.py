"""Faults as whole stories: each strikes one member, and returns once the cluster is healthy again."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._lab.cluster import Cluster
from etcd_retry_proxy._lab.member import Member
from etcd_retry_proxy._lab.process import LocalError
from etcd_retry_proxy._lab.relay import Relay
from etcd_retry_proxy._wire import etcd_pb2 as pb

FREEZE_SECONDS: Final = 5
GRAY_SECONDS: Final = 6
_BALLAST_MEGABYTES: Final = 32

DISK_FAULTS: Final = ("slow-disk", "slow-leader")
"""These need `Cluster(slowable_disks=True)`."""
PATH_FAULTS: Final = ("dead-connection", "mtu", "distance")
"""These happen in relays between the members and their clients."""
GRAY_FAULTS: Final = ("starve", *DISK_FAULTS, *PATH_FAULTS)
"""Something is sick, and nothing is dead."""

_FOLLOWER_FAULTS: Final = ("starve", "slow-disk")
# The farthest comes first, where a proxy sends its reads unless it has a reason not to.
_ROUND_TRIP_SECONDS: Final = (0.04, 0.02, 0.001)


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


async def add_ballast(cluster: Cluster) -> None:
    for number in range(_BALLAST_MEGABYTES):
        await cluster.call("KV/Put", pb.PutRequest(key=b"/drill-ballast/%d" % number, value=bytes(1 << 20)))


async def _defrag(cluster: Cluster, member: Member) -> None:
    """It needs `add_ballast` first."""
    async with member.defragmenting():
        await asyncio.sleep(FREEZE_SECONDS)


FAULTS: Final[dict[str, Callable[[Cluster, Member], Awaitable[None]]]] = {
    "move": _move,
    "kill": _kill,
    "freeze": _freeze,
    "restart": _restart,
    "partition": _partition,
    "defrag": _defrag,
}


@contextlib.asynccontextmanager
async def sickness(name: str, member: Member, relays: Sequence[Relay] = ()) -> AsyncIterator[None]:
    """Inside, the gray fault `name` lasts. A fault of the path happens in each of `relays`."""
    if name in PATH_FAULTS and not relays:
        raise LocalError(f"{name} needs a relay")
    with contextlib.ExitStack() as stack:
        for relay in relays if name in PATH_FAULTS else ():
            stack.callback(relay.heal)
        match name:
            case "starve":
                stack.enter_context(member.starved())
            case "slow-disk" | "slow-leader":
                stack.enter_context(member.slow_disk())
            case "dead-connection":
                await asyncio.gather(*(relay.silence_busiest() for relay in relays))
            case "mtu":
                for relay in relays:
                    relay.drop_large(member.url)
            case "distance":
                for relay in relays:
                    for target, seconds in zip(relay.targets, _ROUND_TRIP_SECONDS, strict=False):
                        relay.add_distance(seconds, target)
            case _:
                raise LookupError(f"{name!r} is not a gray fault")
        yield


async def victim(cluster: Cluster, name: str) -> Member:
    """The leader or, for a follower's fault, the first-listed follower."""
    return (await cluster.followers())[0] if name in _FOLLOWER_FAULTS else await cluster.leader()


async def strike(
    cluster: Cluster, name: str, member: Member | None = None, *, relays: Sequence[Relay] = ()
) -> Fault:
    """Put `member`, or else the fault's usual `victim`, through the fault `name`."""
    member = member or await victim(cluster, name)
    start = time.monotonic()
    if name in GRAY_FAULTS:
        async with sickness(name, member, relays):
            await asyncio.sleep(GRAY_SECONDS)
    else:
        await FAULTS[name](cluster, member)
    await cluster.wait_healthy()
    return Fault(name, member.name, start, time.monotonic())
