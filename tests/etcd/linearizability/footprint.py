"""What a proxy holds when it is at rest, and whether that grows."""

import asyncio
from typing import NamedTuple

from tests.support import eventually

MIN_SAMPLES = 3


class Footprint(NamedTuple):
    mebibytes: float
    tasks: float
    descriptors: float


# A probe in flight is a task or two, and the allocator takes memory in steps.
_SLACK = Footprint(mebibytes=4, tasks=3, descriptors=3)
_METRICS = ("process_resident_memory_bytes", "tasks", "process_open_fds")


async def measure(proxy):
    """The least of several readings, with every member connected and no client."""

    async def at_rest():
        return await proxy.metric("usable_members") == 3 and not await proxy.metric("open_streams")

    await eventually(at_rest, timeout=60)
    readings = []
    for _ in range(5):
        await asyncio.sleep(0.3)
        readings.append([await proxy.metric(name) for name in _METRICS])
    memory, tasks, descriptors = map(min, zip(*readings, strict=True))
    return Footprint(memory / 2**20, tasks, descriptors)


def growth(samples):
    """What has grown over a run. A leak raises the least value of a stretch of samples; a burst does not.

    The last third is held against the first, except for memory, which needs the first to warm up.
    """
    third = len(samples) // MIN_SAMPLES
    grown = []
    for name, slack, values in zip(Footprint._fields, _SLACK, zip(*samples, strict=True), strict=True):
        before = min(values[third:-third] if name == "mebibytes" else values[:third])
        after = min(values[-third:])
        if after - before > slack:
            grown.append(f"{name} grew from {before:.0f} to {after:.0f}")
    return grown
