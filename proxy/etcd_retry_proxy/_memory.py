"""Keeps the collector and the allocator off the calls' path, and the process small."""

import asyncio
import ctypes
import gc
import itertools
from typing import Final

_TRIM_SECONDS: Final = 5.0
_ROUNDS_PER_COLLECTION: Final = 12
_YOUNG_OBJECTS: Final = 20_000
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_LIBC: Final = ctypes.CDLL(None)
_IS_GLIBC: Final = hasattr(_LIBC, "malloc_trim")


def reuse_buffers() -> None:
    """Left alone, glibc returns each large message's pages to the kernel, and faults them in for the next."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


async def keep_tidy() -> None:
    reuse_buffers()
    # What start-up made stays for good.
    gc.freeze()
    # The default of 700 is less than the calls in flight hold, so each would be scanned again and again.
    gc.set_threshold(_YOUNG_OBJECTS)
    for round_ in itertools.count(1):
        await asyncio.sleep(_TRIM_SECONDS)
        if round_ % _ROUNDS_PER_COLLECTION == 0:
            # A quiet proxy never reaches the threshold, and a dead call in a cycle holds its socket open.
            gc.collect()
        if _IS_GLIBC:
            # Or it would keep the pages that a large list passed through: 400 MB after a list of 500 MB.
            await asyncio.to_thread(_LIBC.malloc_trim, 0)
