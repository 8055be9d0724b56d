"""The arithmetic of the last few seconds: times taken, delays, and penalties."""

import math
from collections import deque
from typing import Final, NamedTuple

from etcd_retry_proxy._core.timing import Timing

_MEDIAN_OF: Final = 100


class Batch(NamedTuple):
    at: float
    median: float
    longest: float
    calls: int


class Samples:
    """The times of one kind of call. A call only appends to `fresh`, and `fold` does the arithmetic."""

    __slots__ = ("_batches", "_window", "fresh")

    def __init__(self, timing: Timing) -> None:
        self._window = timing.latency_window
        self.fresh: list[float] = []
        self._batches: deque[Batch] = deque()

    def add(self, seconds: float, now: float) -> None:
        self.fresh.append(seconds)
        self.fold(now)

    def fold(self, now: float) -> Batch | None:
        """Sum up the fresh times, if there are any, and forget the old ones."""
        batches, fresh = self._batches, self.fresh
        while batches and now - batches[0].at > self._window:
            batches.popleft()
        if not fresh:
            return None
        batches.append(Batch(now, _median(fresh[:: len(fresh) // _MEDIAN_OF + 1]), max(fresh), len(fresh)))
        fresh.clear()
        return batches[-1]

    @property
    def usual(self) -> float | None:
        return _median([batch.median for batch in self._batches]) if self._batches else None

    def longest(self, since: float) -> float | None:
        longest = None
        for batch in reversed(self._batches):
            if batch.at < since:
                break
            if longest is None or batch.longest > longest:
                longest = batch.longest
        return longest


class Delays:
    """The stretches of time in which a member kept us waiting. They never overlap."""

    __slots__ = ("_counted_until", "_persisting_since", "_stretches", "_timing")

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._stretches: deque[tuple[float, float]] = deque()
        self._counted_until = -math.inf
        self._persisting_since = math.inf

    def add(self, start: float, end: float) -> None:
        if start >= self._counted_until:
            self._stretches.append((start, end))
            self._counted_until = end

    def excuse(self, start: float, end: float) -> None:
        """No delay that touches this time is the member's fault, be it over already or not."""
        while self._stretches and self._stretches[-1][1] >= start:
            self._stretches.pop()
        self._counted_until = max(self._counted_until, end)

    def ended_after(self, moment: float) -> bool:
        return bool(self._stretches) and self._stretches[-1][1] > moment

    def persist(self, oldest_list_at: float, now: float) -> bool:
        """Whether they persist, and no unanswered list may yet excuse them.

        A list's size shows only in its reply. Lists that come after the delays have persisted are not waited
        for, because a slow member of a busy cluster always has one open.
        """
        if not self._add_up(now):
            self._persisting_since = math.inf
            return False
        since = self._persisting_since = min(self._persisting_since, now)
        return oldest_list_at > since or now - since >= self._timing.list_wait

    def _add_up(self, now: float) -> bool:
        """Whether they have kept coming for some seconds, and add up to a good part of that time.

        One long pause is no pattern, so it counts no more than a short one.
        """
        stretches, timing = self._stretches, self._timing
        while stretches and now - stretches[0][1] > timing.latency_window:
            stretches.popleft()
        return (
            bool(stretches)
            and stretches[-1][1] - stretches[0][0] >= timing.slow_span
            and sum(min(end - start, timing.longest_counted_delay) for start, end in stretches)
            >= timing.slow_total
        )


class Penalty:
    """Time for which an endpoint is avoided. It doubles at each relapse, so that nothing flaps with it."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._ends_at = self._warned_at = -math.inf
        self._seconds = 0.0

    def lasts(self, now: float) -> bool:
        return now < self._ends_at

    def impose(self, now: float) -> None:
        """Begin it or, if it lasts, count it from now."""
        timing = self._timing
        if not self.lasts(now):
            relapsed = now - self._ends_at < max(timing.relapse, 2 * self._seconds)
            self._seconds = (
                min(2 * self._seconds, timing.longest_penalty) if relapsed else timing.first_penalty
            )
        self._ends_at = now + self._seconds

    def warn(self, now: float) -> None:
        """For a fault that can happen to any member once. The second soon after is penalised."""
        if now - max(self._warned_at, self._ends_at) < self._timing.relapse:
            self.impose(now)
        self._warned_at = now


def _median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
