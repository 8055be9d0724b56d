"""The proxy's side of `top`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any, Final, TypeVar

from etcd_retry_proxy._calls.meter import Meter
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._core.traffic.tally import FIGURES, Table, Tally

_Name = TypeVar("_Name")
_ROWS_SENT: Final = 512


async def samples(
    meter: Meter, depth: int, under: bytes, seconds: float, timing: Timing
) -> AsyncGenerator[Any, None]:
    """An empty sample once counting has begun, and then each interval's traffic."""
    loop, tally = asyncio.get_running_loop(), Tally(depth, under)

    def stop_counting() -> None:
        if tally in meter.tallies:
            meter.tallies.remove(tally)

    began_at = loop.time()
    meter.tallies.append(tally)
    try:
        while True:
            sample = {
                "seconds": loop.time() - began_at,
                "prefixes": _rows(tally.prefixes, bytes.hex),
                "methods": _rows(tally.methods, str),
                "clients": _rows(tally.clients, str),
            }
            tally.clear()
            began_at, timer = loop.time(), loop.call_later(timing.top_grace, stop_counting)
            try:
                yield sample
            finally:
                timer.cancel()
            if tally not in meter.tallies:
                tally.clear()
                began_at = loop.time()
                meter.tallies.append(tally)
            await asyncio.sleep(seconds)
    finally:
        stop_counting()


def _rows(table: Table[_Name], spell: Callable[[_Name], str]) -> list[list[Any]]:
    """Each is a name and its `FIGURES`. The last, for all the others, has no name."""
    table.keep(_ROWS_SENT)
    named = [(spell(name), row) for name, row in table.rows.items()]
    return [[name, *(getattr(row, f) for f in FIGURES)] for name, row in (*named, (None, table.other))]
