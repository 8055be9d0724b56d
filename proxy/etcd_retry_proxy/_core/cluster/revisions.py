"""How one member's linearizable reads compare with the other members', and with what clients were told.

A linearizable read never returns a lower revision than one seen before it was sent. A read that does is
*stale*. etcd before 3.6.9 can give a single stale read, so it takes two to make a dispute.
On a new connection one is enough to need a witness, because new writes soon hide a restore.
"""

import math
from typing import NamedTuple

from etcd_retry_proxy._core.timing import Timing


class Seen(NamedTuple):
    """What had been seen when a read was sent."""

    epoch: int
    revision: int
    """The highest of the served history, as are the term and the raft index."""
    term: int
    raft_index: int
    by_member: "dict[Revisions, int]"
    """The highest revision that each other member of the same cluster had shown."""


class _Stale(NamedTuple):
    reads: int
    latest_at: float


class Revisions:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._stale: dict[Revisions | None, _Stale] = {}
        """Its stale reads of late, by who had shown more. None stands for the served history."""
        self._reached: set[Revisions] = set()
        """The members whose revisions its latest read reached."""
        self._index_to_reach = 0
        self.first = self.latest = self.term = 0
        self.first_at = math.inf
        """When its first read passed."""
        self.highest = 0
        """In a read or in a reply to a call."""
        self.latest_is_stale = self.was_admitted = False
        self.went_back = False
        """It has shown less than the served history had. Unlike a stale read, this does not lapse."""
        self.holds_data: bool | None = None
        """Whether it held keys other than receipts when it was asked."""

    # Events

    def read_passed(self, seen: Seen, *, revision: int, term: int, admitted: bool, now: float) -> None:
        if self.first_at == math.inf:
            self.first, self.first_at, self._index_to_reach = revision, now, seen.raft_index
            self.went_back |= revision < seen.revision or term < seen.term
        # Behind a balancer, a connection can outlive a restore.
        self.latest_is_stale = revision < seen.revision or (admitted and term < self.term)
        self.latest, self.term, self.highest = revision, max(term, self.term), max(revision, self.highest)
        self._reached = {other for other, shown in seen.by_member.items() if 0 < shown <= revision}
        self._stale = {k: v for k, v in self._stale.items() if now - v.latest_at < self._timing.probation}
        ahead: list[Revisions | None] = [other for other, shown in seen.by_member.items() if shown > revision]
        for other in [None, *ahead] if self.latest_is_stale else ahead:
            self._stale[other] = _Stale(self._stale_reads(other) + 1, now)
        self.went_back |= self.is_behind

    def applied(self, index: int) -> None:
        """From a Status that was sent after a read had passed."""
        self.went_back |= index < self._index_to_reach

    def replied(self, revision: int) -> None:
        self.highest = max(revision, self.highest)

    def counted(self, *, holds_data: bool) -> None:
        self.holds_data = holds_data

    def admitted(self) -> None:
        self.was_admitted, self.went_back, self._index_to_reach = True, False, 0

    def disconnected(self) -> None:
        """Or one member that makes no more reads would keep every later connection in memory."""
        self._stale, self._reached = {}, set()

    def history_changed(self, *, is_new_history: bool) -> None:
        """Disputes between members stay, or one that was just outvoted would be admitted again at once."""
        self._stale.pop(None, None)
        self.highest, self.term, self._index_to_reach = self.latest, 0, 0
        self.latest_is_stale, self.was_admitted, self.went_back = False, False, not is_new_history

    # Verdicts

    @property
    def is_behind(self) -> bool:
        return self._stale_reads(None) >= 2

    def agrees_with(self, other: "Revisions") -> bool:
        return other in self._reached and self in other._reached and not self.disputes(other)

    def disputes(self, other: "Revisions", reads: int = 2) -> bool:
        return max(self._stale_reads(other), other._stale_reads(self)) >= reads

    def _stale_reads(self, other: "Revisions | None") -> int:
        return self._stale[other].reads if other in self._stale else 0
