"""When a member, a leader or a single call counts as slow.

A member is judged by its quorum reads, because the probes ask the same of every member and real calls do not.
Real calls decide how long is too long, and an overdue one makes the probes come faster.
"""

import math
from collections.abc import Sequence
from typing import Final

from etcd_retry_proxy._core.cluster.member import (
    NEVER,
    OVERDUE_SECONDS,
    RECENT_SECONDS,
    STALL_SECONDS,
    Member,
    Probe,
)

_LATE_SECONDS: Final = 0.15
"""A quicker read is never late, however quick the others are: distance alone must not make a member slow."""
_LATE_RATIO: Final = 4
_COMPARED_SECONDS: Final = 1.0

SLOW_WRITE_SECONDS: Final = 0.25

LONG_REPLY_BYTES: Final = 1 << 20
_BULK_BYTES_PER_SECOND: Final = 8 << 20

_OVERDUE_RATIO: Final = 2.5
_LONGEST_OVERDUE_SECONDS: Final = 2.0


class Bulk:
    """The long replies of the last moments, and the lists that may bring more.

    One list of a few megabytes explains no delay, and many do.
    """

    def __init__(self) -> None:
        self._drained_at = NEVER
        self.unanswered: dict[object, float] = {}
        """When each list was first sent, oldest first."""

    @property
    def oldest_list_at(self) -> float:
        return next(iter(self.unanswered.values()), math.inf)

    def add(self, size: int, now: float) -> bool:
        """Returns whether there are now enough to keep a member busy."""
        seconds = max(self._drained_at - now, 0) + size / _BULK_BYTES_PER_SECOND
        self._drained_at = now + min(seconds, 1)
        return seconds >= 1


def is_late(member: Member, sent_at: float, serving: Sequence[Member], now: float) -> bool:
    """Whether the read that it has just passed took far longer than any of another member's meanwhile."""
    seconds = now - sent_at
    if seconds < _LATE_SECONDS:
        return False
    for other in serving:
        longest = other.read_probes.longest(sent_at - _COMPARED_SECONDS)
        if other is member or longest is None:
            continue
        if seconds >= _LATE_RATIO * max(longest, other.waited(Probe.READ, now)):
            return True
    return False


def lags(member: Member, now: float) -> bool:
    """Whether it has gone on answering Status through a stalled read, which a frozen member does not.

    Time without a leader does not count, or a member that was cut off would come back as a slow one.
    """
    waited = min(member.waited(Probe.READ, now), now - member.leaderless_at)
    return waited >= STALL_SECONDS and 2 * (member.status_probes.longest(now - waited) or 0) < waited


def is_slow_again(member: Member, sent_at: float) -> bool:
    """Whether a slow read began after the member was given up on. A single pause delays only one read."""
    return member.ejected_at is not None and sent_at > max(member.ejected_at, member.leaderless_at)


def slows_writes(leader: Member, serving: Sequence[Member], bulk: Bulk, now: float) -> bool:
    """Status needs no quorum and no disk. If that is slow everywhere too, the leader is not to blame."""
    return leader.leading_delays.convict(bulk.oldest_list_at, now) and any(
        (status.usual or 0) * _LATE_RATIO < SLOW_WRITE_SECONDS
        and (status.longest(now - RECENT_SECONDS) or 0) < SLOW_WRITE_SECONDS
        for status in (member.status_probes for member in serving)
    )


def overdue_seconds(member: Member, now: float) -> float:
    """How long a small call may wait for this member. It grows with the load, which hedging must not feed."""
    return min(max(_OVERDUE_RATIO * _longest_read(member, now), OVERDUE_SECONDS), _LONGEST_OVERDUE_SECONDS)


def is_worth_a_hedge(member: Member, overdue: float, now: float) -> bool:
    """Whether it has passed a read that was sent after an overdue one, and none has lately been slow.

    Where every disk is slow, members answer in turn, and one of them has always just done so.
    """
    longest = max(_longest_read(member, now), member.waited(Probe.READ, now))
    return now - member.read_sent_at < overdue and longest < _LATE_SECONDS


def _longest_read(member: Member, now: float) -> float:
    since = now - RECENT_SECONDS
    return max(member.read_probes.longest(since) or 0, member.reads.longest(since) or 0)
