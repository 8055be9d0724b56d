"""What an endpoint's writes have usually taken, so that a leader can be judged against its own past."""

import math
from typing import Final

from etcd_retry_proxy._core.cluster.samples import Batch
from etcd_retry_proxy._core.timing import NEVER, Timing

LARGE_WRITE_BYTES: Final = 64 << 10

_SLOWER_RATIO: Final = 8
_BUSIER_RATIO: Final = 2
_MODEST_WRITES_PER_SECOND: Final = 200
_FEWEST_BATCHES: Final = 4


class PastWrites:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._log_seconds = 0.0
        """A mean of logarithms, which one long pause hardly moves."""
        self._per_second = 0.0
        self._batches = 0
        self._batch_at = NEVER
        self._had_large_write = False

    def large_write(self) -> None:
        self._had_large_write = True

    def add(self, batch: Batch) -> bool:
        """Returns whether these writes took far longer than usual, though they were no more and no larger."""
        timing = self._timing
        span = min(max(batch.at - self._batch_at, timing.probe_spacing), timing.probe_calm)
        self._batch_at, per_second = batch.at, batch.calls / max(span, batch.median)
        if self._had_large_write:
            self._had_large_write = False
            return False
        is_slower = self._batches >= _FEWEST_BATCHES and batch.median >= max(
            _SLOWER_RATIO * math.exp(self._log_seconds), timing.noticed_write
        )
        is_busier = per_second > max(_BUSIER_RATIO * self._per_second, _MODEST_WRITES_PER_SECOND)
        if is_slower:
            # A fault must not soon pass for the usual, and a lasting change must not be a fault for ever.
            weight = span / timing.slow_writes_memory
        else:
            self._batches += 1
            weight = max(1 / self._batches, span / timing.writes_memory)
        self._log_seconds += weight * (math.log(max(batch.median, 1e-6)) - self._log_seconds)
        self._per_second += weight * (per_second - self._per_second)
        return is_slower and not is_busier
