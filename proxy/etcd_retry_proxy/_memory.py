"""Keeps the interpreter's own housekeeping off the calls' path, and the process small."""

import asyncio
import ctypes
import gc
import itertools
from typing import Final

_TRIM_SECONDS: Final = 5.0
_ROUNDS_PER_COLLECTION: Final = 12


async def keep_tidy() -> None:
    # What start-up made stays for good. Higher thresholds gain no speed, and keep refused requests in memory.
    gc.freeze()
    # glibc keeps the pages that a large list passed through: 400 MB after a list of 500 MB.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    for round_ in itertools.count(1):
        await asyncio.sleep(_TRIM_SECONDS)
        if round_ % _ROUNDS_PER_COLLECTION == 0:
            # A quiet proxy never reaches the threshold, and a dead call in a cycle holds its socket open.
            gc.collect()
        if trim is not None:
            await asyncio.to_thread(trim, 0)
