"""Which cluster to serve, and which side of it if it has been split."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final

from etcd_retry_proxy._core.member import NEVER, Member, State

START_WAIT_SECONDS: Final = 1.0
"""How long silent endpoints have to contradict the first answers."""


class Identity:
    """Only a majority of the configured endpoints changes a choice; silence never does."""

    def __init__(self, configured: Collection[str], *, pinned: int | None, remembered: int | None) -> None:
        self._configured = frozenset(configured)
        self._pinned = pinned is not None
        self.cluster_id = pinned or remembered
        self._first_answer_at: float | None = None
        self._outvoted: set[int] = set()
        self.history_changed = False
        """Set when what is served from now on does not continue what was served before."""

    def choose_cluster(self, members: Sequence[Member], now: float) -> None:
        voters = [member for member in members if member.endpoint in self._configured]
        if self._pinned or not voters:
            return
        if self._first_answer_at is None:
            self._first_answer_at = now
        votes = Counter(member.report.cluster_id for member in voters)
        for cluster_id in votes.keys() - {self.cluster_id}:
            if self._is_majority([m for m in voters if m.report.cluster_id == cluster_id], voters):
                self.history_changed |= self.cluster_id is not None
                self.cluster_id = cluster_id
                self._outvoted.clear()
        if self.cluster_id is None and len(votes) == 1 and now - self._first_answer_at >= START_WAIT_SECONDS:
            (self.cluster_id,) = votes

    def split_off(self, members: Sequence[Member]) -> set[Member]:
        """Those of our cluster's members that must not serve, because the cluster has two histories.

        `--force-new-cluster` keeps the cluster ID, so only leaders and member lists tell the sides apart.
        """
        if not self._outvoted and len({member.roster for member in members}) == 1:
            return set()
        barred = set()
        for member in members:
            rivals = _rivals(member, members)
            allies = [other for other in members if other not in rivals]
            if self._is_majority(allies, members):
                self._outvoted.discard(member.id)
                continue
            if self._is_majority(rivals, members) and any(_outlives(rival, member) for rival in rivals):
                # It stays outvoted while the others are silent, as they are in each of their elections.
                self.history_changed |= member.id not in self._outvoted and member.serving_at > NEVER
                self._outvoted.add(member.id)
            elif any(self._vouches(ally, member) for ally in allies):
                self._outvoted.discard(member.id)
            contenders = [rival for rival in rivals if rival.id not in self._outvoted]
            if (
                member.id in self._outvoted
                or _could_elect(contenders)
                or any(rival.own_state() is State.SERVING for rival in contenders)
            ):
                barred.add(member)
        return barred

    def _vouches(self, ally: Member, member: Member) -> bool:
        return ally.id not in self._outvoted and ally.report.leader_id == member.report.leader_id != 0

    def _is_majority(self, side: Sequence[Member], everyone: Sequence[Member]) -> bool:
        """Of the configured endpoints, counting a member under two URLs once."""

        def distinct(members: Sequence[Member]) -> int:
            return len({(m.report.cluster_id, m.id) for m in members if m.endpoint in self._configured})

        twice = sum(member.endpoint in self._configured for member in everyone) - distinct(everyone)
        return 2 * distinct(side) > len(self._configured) - twice


def _disowns(member: Member, other: Member) -> bool:
    return member.roster is not None and other.id != member.id and other.id not in member.roster.ids


def _rivals(member: Member, members: Sequence[Member]) -> list[Member]:
    # The old members may still name the forced one as their leader, until their election.
    forced = _could_elect([other for other in members if _disowns(member, other)])
    return [
        other
        for other in members
        if (forced and _disowns(member, other))
        or (
            other.report.leader_id != member.report.leader_id
            and (_disowns(member, other) or _disowns(other, member))
        )
    ]


def _could_elect(side: Sequence[Member]) -> bool:
    ids = {member.id for member in side}
    return any(m.roster and 2 * len(ids & m.roster.voters) > len(m.roster.voters) for m in side)


def _outlives(rival: Member, member: Member) -> bool:
    """Whether a rival has reached a quorum since the lists parted.

    A member that was merely removed cannot.
    """
    return (
        rival.own_state() is State.SERVING
        and rival.report.leader_id != member.report.leader_id
        and rival.read_sent_at > max(member.roster_at, rival.roster_at)
    )
