"""Keeps the interpreter's own housekeeping off the calls' path, and the process small."""

import asyncio
import ctypes
import gc
from typing import Final

_TRIM_SECONDS: Final = 5.0


async def keep_tidy() -> None:
    # What start-up made stays for good. A call makes hundreds of objects, and nearly all die by refcount,
    # so at the default threshold the collector would run every few calls to find nothing.
    gc.freeze()
    gc.set_threshold(10_000, 5, 5)
    # glibc keeps the pages that a large list passed through: 400 MB after a list of 500 MB.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(trim, 0)
