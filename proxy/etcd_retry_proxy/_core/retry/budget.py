"""What the process can afford: retries that add load, and calls that wait in memory."""

import math
from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._core.timing import Timing

_SHARE_OF_CALLS: Final = 0.2
_PER_SECOND: Final = 10


class RetryBudget:
    """Allows retries for 20% of recent calls plus 10 a second, so that they cannot feed an overload."""

    def __init__(self, timing: Timing, now: float) -> None:
        self._memory = float(timing.budget_memory)
        self._tokens = self._resting = _PER_SECOND * self._memory
        self._at = now

    def tokens(self, now: float) -> float:
        # Old deposits fade and debts refill along the same curve, at 10 a second from empty.
        return self._resting + (self._tokens - self._resting) * math.exp((self._at - now) / self._memory)

    def deposit(self, now: float) -> None:
        self._tokens = self.tokens(now) + _SHARE_OF_CALLS
        self._at = now

    def withdraw(self, now: float) -> bool:
        tokens = self.tokens(now)
        if tokens < 1:
            return False
        self._tokens, self._at = tokens - 1, now
        return True


def backoff_seconds(timing: Timing, failures: int, *, failover: bool, chance: float) -> float:
    """The pause before a retry, given a `chance` in [0, 1)."""
    first = timing.first_failover_pause if failover else timing.first_backoff
    longest = timing.longest_failover_pause if failover else timing.longest_backoff
    return min(first * 2.0 ** min(failures - 1, 10), longest) * (0.5 + chance / 2)


@dataclass(slots=True)
class HoldQueue:
    """Counts the calls that wait with no attempt open."""

    max_calls: int
    max_bytes: int
    calls: int = 0
    bytes: int = 0

    def enter(self, size: int) -> str | None:
        """Take a place, or name the limit that forbids it."""
        if self.calls >= self.max_calls:
            return "held_calls"
        if self.bytes + size > self.max_bytes:
            return "held_bytes"
        self.calls += 1
        self.bytes += size
        return None

    def leave(self, size: int) -> None:
        self.calls -= 1
        self.bytes -= size
