"""Whether `--exactly-once` is in effect. A write whose shape allows no receipt does not count against it."""

import math
from typing import Final

from etcd_retry_proxy._core.retry.receipts import Skip
from etcd_retry_proxy._core.timing import Timing

_FULL: Final = "etcd's database is full; free space and disarm the alarm"
_NO_SLOTS: Final = {
    Skip.PERMISSION_DENIED: "the proxy may not write under --receipt-prefix; grant the user of its --cert or "
    "--user readwrite on that prefix",
    Skip.NO_SPACE: _FULL,
    Skip.NO_SLOT: "etcd refuses to create the receipt keys; the proxy's log gives the error",
}
_FAULTS: Final = {
    Skip.PERMISSION_DENIED: "their client may not write under --receipt-prefix; grant each client's user "
    "readwrite on that prefix",
    Skip.NO_SPACE: _FULL,
    Skip.NO_SLOT: "no receipt key was to be had; look for something that deletes under --receipt-prefix",
}


class Fallbacks:
    def __init__(self, timing: Timing) -> None:
        self._memory = timing.fallback_memory
        self._reason = Skip.NO_SLOT
        self._at = -math.inf

    def applied_without_receipt(self, reason: Skip, now: float) -> None:
        """For a write that succeeded. One that etcd refuses either way says nothing of receipts."""
        if reason in _FAULTS:
            self._reason, self._at = reason, now

    def why_off(self, obstacle: Skip | None, now: float) -> str:
        """Empty if all is well. `obstacle` is why no slot can be created."""
        if obstacle is not None:
            return f"writes go without a receipt: {_NO_SLOTS[obstacle]}"
        if now - self._at < self._memory:
            minutes = self._memory / 60
            return f"writes went without a receipt in the last {minutes:g} minutes: {_FAULTS[self._reason]}"
        return ""
