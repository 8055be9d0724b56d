"""How long one member's answers have taken over the last few seconds."""

import math
from collections import deque
from typing import Final, NamedTuple

WINDOW_SECONDS: Final = 5.0

# One long pause is no pattern, so it counts no more than a short one.
_LONGEST_COUNTED_SECONDS: Final = 0.35
_PERSISTENT_TOTAL_SECONDS: Final = 1.4
_PERSISTENT_SPAN_SECONDS: Final = 2.0
_LONGEST_WAIT_FOR_LISTS_SECONDS: Final = 10.0
_MEDIAN_OF: Final = 100


class Batch(NamedTuple):
    at: float
    median: float
    longest: float


class Timings:
    """The times of one kind of call. A call only appends to `fresh`, and `fold` does the arithmetic."""

    __slots__ = ("_batches", "fresh")

    def __init__(self) -> None:
        self.fresh: list[float] = []
        self._batches: deque[Batch] = deque()

    def add(self, seconds: float, now: float) -> None:
        self.fresh.append(seconds)
        self.fold(now)

    def fold(self, now: float) -> Batch | None:
        """Sum up the fresh times, if there are any, and forget the old ones."""
        batches, fresh = self._batches, self.fresh
        while batches and now - batches[0].at > WINDOW_SECONDS:
            batches.popleft()
        if not fresh:
            return None
        batches.append(Batch(now, _median(fresh[:: len(fresh) // _MEDIAN_OF + 1]), max(fresh)))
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

    __slots__ = ("_counted_until", "_persisting_since", "_stretches")

    def __init__(self) -> None:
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

    def convict(self, oldest_list_at: float, now: float) -> bool:
        """Whether they persist, and no unanswered list may yet excuse them.

        A list's size shows only in its reply. Lists that come after the delays have persisted are not waited
        for, because a slow member of a busy cluster always has one open.
        """
        if not self._persist(now):
            self._persisting_since = math.inf
            return False
        since = self._persisting_since = min(self._persisting_since, now)
        return oldest_list_at > since or now - since >= _LONGEST_WAIT_FOR_LISTS_SECONDS

    def _persist(self, now: float) -> bool:
        """Whether they have kept coming for some seconds, and add up to a good part of that time."""
        stretches = self._stretches
        while stretches and now - stretches[0][1] > WINDOW_SECONDS:
            stretches.popleft()
        return (
            bool(stretches)
            and stretches[-1][1] - stretches[0][0] >= _PERSISTENT_SPAN_SECONDS
            and sum(min(end - start, _LONGEST_COUNTED_SECONDS) for start, end in stretches)
            >= _PERSISTENT_TOTAL_SECONDS
        )


def _median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
