"""Whether one member is slow, as a follower or as the leader, and when a call to it is overdue.

A member is judged by its quorum reads, because the probes ask the same of every member and real calls do not.
Real calls decide how long is too long, and an overdue one makes the probes come faster.
"""

import math
from collections.abc import Iterable
from typing import Final

from etcd_retry_proxy._core.cluster.past_writes import PastWrites
from etcd_retry_proxy._core.cluster.samples import Batch, Delays, Penalty, Samples
from etcd_retry_proxy._core.timing import NEVER, Timing

LONG_REPLY_BYTES: Final = 1 << 20
_BULK_BYTES_PER_SECOND: Final = 8 << 20
_LATE_RATIO: Final = 4
_OVERDUE_RATIO: Final = 2.5


class Lists:
    """The long replies of the last moments, and the lists that may bring more.

    One list of a few megabytes explains no delay, and many do.
    """

    def __init__(self) -> None:
        self._drained_at = NEVER
        self.unanswered: dict[object, float] = {}
        """When each list was first sent, oldest first."""

    @property
    def oldest_at(self) -> float:
        return next(iter(self.unanswered.values()), math.inf)

    def sent(self, call: object, now: float) -> None:
        self.unanswered.setdefault(call, now)

    def ended(self, call: object) -> None:
        self.unanswered.pop(call, None)

    def add(self, size: int, now: float) -> bool:
        """Returns whether there are now enough to keep a member busy."""
        seconds = max(self._drained_at - now, 0) + size / _BULK_BYTES_PER_SECOND
        self._drained_at = now + min(seconds, 1)
        return seconds >= 1


class Latency:
    def __init__(self, timing: Timing, penalty: Penalty, past_writes: PastWrites) -> None:
        """The penalty and the past are the endpoint's, so that a new connection does not end them."""
        self.past_writes = past_writes
        self._timing = timing
        self._penalty = penalty
        self._stall_was_slowness = False
        self._late_reads = Delays(timing)
        """Quorum reads that took far longer than another member's."""
        self._leading_delays = Delays(timing)
        """Writes and quorum reads that were slow while it led."""
        self.reads, self.writes = Samples(timing), Samples(timing)
        self.read_probes, self.status_probes = Samples(timing), Samples(timing)
        self.overdue = timing.overdue
        """How long a small call may wait for it. This grows with the load, which hedging must not feed."""

    # Events

    def read_passed(self, sent_at: float, *, best_other: float, leads: bool, now: float) -> None:
        """`best_other` is the longest read, meanwhile, of whichever other member did best."""
        seconds = now - sent_at
        self.read_probes.add(seconds, now)
        if seconds >= max(self._timing.late_read, _LATE_RATIO * best_other):
            self._late_reads.add(sent_at, now)
        if leads and seconds >= self._timing.slow_write:
            self._leading_delays.add(sent_at, now)

    def status_answered_in_stall(self, read_waited: float, now: float) -> None:
        """A member with a slow disk goes on answering Status through a stalled read. A frozen one stops."""
        prompt = 2 * (self.status_probes.longest(now - read_waited) or 0) < read_waited
        self._stall_was_slowness |= prompt and read_waited >= self._timing.stall

    def read_slow_again(self) -> None:
        """A single pause delays only one read."""
        self._stall_was_slowness = True

    def lost_its_leader(self) -> None:
        """That explains a stall, or a member that was cut off would come back as a slow one."""
        self._stall_was_slowness = False

    def stall_ended(self, now: float) -> None:
        (self._penalty.impose if self._stall_was_slowness else self._penalty.warn)(now)
        self._stall_was_slowness = False

    def excuse(self, start: float, end: float) -> None:
        self._late_reads.excuse(start, end)
        self._leading_delays.excuse(start, end)

    def update(self, lists: Lists, everyone: Iterable["Latency"], *, leads: bool, now: float) -> None:
        """Take in the calls' times since the last update."""
        timing = self._timing
        self.reads.fold(now)
        writes = self.writes.fold(now)
        if leads and writes and (self._has_slowed(writes, everyone) or writes.median >= timing.slow_write):
            self._leading_delays.add(now - max(writes.median, timing.slow_write), now)
        self.overdue = min(
            max(_OVERDUE_RATIO * self.longest_read(now), timing.overdue), timing.longest_overdue
        )
        persists = self._late_reads.persist(lists.oldest_at, now)
        if (persists or self._penalty.lasts(now)) and self.was_just_late(now):
            self._penalty.impose(now)

    def _has_slowed(self, writes: Batch, everyone: Iterable["Latency"]) -> bool:
        """Against its own past. A slower network or a busy proxy would delay every member's Status as well.

        Its own Status is no guide, because that waits for its disk (measured on etcd 3.6).
        """
        since = writes.at - self._timing.compared
        return self.past_writes.add(writes) and any(
            longest is not None and _LATE_RATIO * longest <= writes.median
            for longest in (other.status_probes.longest(since) for other in everyone)
        )

    # Verdicts

    def is_slow(self, now: float) -> bool:
        return self._penalty.lasts(now)

    def leads_slowly(self, lists: Lists, now: float) -> bool:
        return self._leading_delays.persist(lists.oldest_at, now)

    def has_quick_status(self, now: float) -> bool:
        """Status needs no quorum and no disk. If that is slow everywhere, no leader is to blame."""
        status, timing = self.status_probes, self._timing
        longest = status.longest(now - timing.recent) or 0
        return max((status.usual or 0) * _LATE_RATIO, longest) < timing.slow_write

    def was_just_late(self, now: float) -> bool:
        return self._late_reads.ended_after(now - self._timing.hurry_after_delay)

    def just_led_slowly(self, now: float) -> bool:
        return self._leading_delays.ended_after(now - self._timing.hurry_after_delay)

    def longest_read(self, now: float) -> float:
        since = now - self._timing.recent
        return max(self.read_probes.longest(since) or 0, self.reads.longest(since) or 0)
