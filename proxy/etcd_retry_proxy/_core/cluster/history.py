"""Which history is served, and which members hold it. A history is a cluster ID and a line of revisions.

A member cannot change its history without a restart. So each new connection must be *admitted* before it gets
a call, and then keeps that trust until its reads go back or it leaves the member list. A member with a quorum
that cannot be admitted is an *outsider*. It has diverged, or it belongs to another history, which
`succession` may allow to take over. So if the one member that was served turns out to have diverged, the
majority takes over as another history, and clients start again.

There are just three ways to get calls: admission (`_may_join`), a change of history (`_follow`), and, for the
calls that need no quorum, having no leader and nothing against one (`_may_answer_alone`).
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.cluster.endpoint import Endpoint, share_of_voters
from etcd_retry_proxy._core.cluster.liveness import Health, Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.memory import WHOLE_CLUSTER, Mark, Memory, Name
from etcd_retry_proxy._core.cluster.revisions import Seen
from etcd_retry_proxy._core.cluster.succession import Claim, Refusal, refusal_of, side_of, sides
from etcd_retry_proxy._core.timing import Timing

EMPTY_REVISION: Final = 1
_READS_TO_CONDEMN: Final = 4


class Belonging(Enum):
    OURS = auto()
    UNDECIDED = auto()
    FOREIGN = auto()
    SPLIT = auto()
    DIVERGED = auto()
    REMOVED = auto()


@dataclass(frozen=True, slots=True)
class Epoch:
    """A stretch of unbroken history. A restore from a snapshot starts the next."""

    number: int = 0
    first_revision: int = 0
    lost_revision: int = 0
    """The highest revision of the histories before it."""


class History:
    def __init__(
        self,
        configured: Collection[str],
        timing: Timing,
        now: float,
        *,
        pinned: int | None,
        memory: Memory | None,
    ) -> None:
        if memory is None or pinned not in (None, memory.cluster_id):
            memory = Memory(pinned or 0)
        self._configured, self._timing = configured, timing
        self.cluster_id = memory.cluster_id or None
        self.roster = memory.roster
        self.epoch = Epoch()
        self.revision, self._term, self._index = memory.revision, memory.term, 0
        """The highest that the served history has shown."""
        self.diverged: dict[int, bool] = {}
        """By member ID: whether a majority disagrees with it."""
        self.refused: list[tuple[list[Member], Refusal]] = []
        self._pinned = pinned is not None
        self._chosen = memory.revision > 0
        self._provisional = memory.provisional or (not self._chosen and (self._pinned or not self.cluster_id))
        """No majority has held the served history yet."""
        self._first_answer_at = math.inf
        self._quorum_at = now
        self._admitted: set[Member] = set()
        self._admitted_before: set[int] = set()
        """The IDs of the members that have been admitted in this epoch, on any connection."""
        self._outsiders: dict[Member, float] = {}
        """With the time since which each has been one."""
        self._marks = {mark: set(memory.marks.get(mark, ())) for mark in Mark}

    @property
    def memory(self) -> Memory | None:
        if self.cluster_id is None:
            return None
        # Rounded down to a power of two, so that it seldom has to be saved.
        revision = 1 << self.revision.bit_length() >> 1
        marks = {mark: frozenset(names) for mark, names in self._marks.items() if names}
        return Memory(self.cluster_id, self.roster, revision, self._term, marks, self._provisional)

    # Events

    def before_read(self, member: Member, members: Sequence[Member]) -> Seen:
        cluster_id = member.report.cluster_id
        # What a member with no quorum has shown is old, and even a member that lacks revisions reaches it.
        others = [
            m for m in members if m is not member and m.passes_reads and m.report.cluster_id == cluster_id
        ]
        served = (self.revision, self._term, self._index) if cluster_id == self.cluster_id else (0, 0, 0)
        return Seen(self.epoch.number, *served, {m.revisions: m.revisions.highest for m in others})

    def read_passed(self, member: Member, seen: Seen, *, revision: int, term: int, now: float) -> None:
        if seen.epoch != self.epoch.number:
            seen = Seen(self.epoch.number, 0, 0, 0, {})
        admitted = member in self._admitted
        member.revisions.read_passed(seen, revision=revision, term=term, admitted=admitted, now=now)

    def replied(self, member: Member, revision: int) -> None:
        """A member that has gone still answers its open writes, but they may be from before a restore."""
        if member.served_in == self.epoch.number:
            self.revision = max(self.revision, revision)
            member.revisions.replied(revision)

    def accept(self, member: Member, members: Sequence[Member], now: float) -> None:
        """The operator says that this member holds the history to serve. It must have a quorum."""
        if member in self._admitted:
            self._provisional = False
            return
        with_quorum = [other for other in members if other.passes_reads]
        side, rivals = side_of(member, with_quorum), {(it.report.cluster_id, it.id) for it in with_quorum}
        if member.report.roster is None and not member.behind_balancer:
            # Without lists nobody knows which of the absent members were left.
            rivals |= {(self.cluster_id or 0, id_) for id_ in self._admitted_before}
        self._follow(side, members, now)
        rivals -= {self._name(other) for other in side}
        self._marks[Mark.BESIDE] |= {
            it if it[0] == self.cluster_id else (it[0], WHOLE_CLUSTER) for it in rivals
        }

    # Verdicts

    def update(self, endpoints: Collection[Endpoint], now: float) -> None:
        """Each step uses the results of those before it: the choice, the admitted, and then the outsiders."""
        members = [endpoint.member for endpoint in endpoints if endpoint.member is not None]
        # Or a wrong cluster would confirm itself, by the members that were discovered through it.
        trusted = [it for it in endpoints if (it.name or it.url) in self._configured or not self._provisional]
        if not self._chosen:
            self._choose_first(members, trusted, now)
        self._admitted = {member for member in members if member in self._admitted and self._stays(member)}
        self._learn(members)
        newcomers = [m for m in members if m not in self._admitted and self._has_quorum(m, now)]
        for member in newcomers:
            if self._may_join(member, members, endpoints, now):
                self._admit(member)
                self._learn(members)
        if self._provisional and share_of_voters(self._admitted, trusted) > 0.5:
            self._provisional = False
        self._outsiders = {
            member: self._outsiders.get(member, now)
            for member in newcomers
            if member not in self._admitted
            and (self._is_at_odds(member) or any(member.revisions.disputes(m.revisions) for m in members))
        }
        self._find_diverged(members, endpoints, now)
        self._weigh_outsiders(members, endpoints, trusted, now)

    def verdict(self, member: Member) -> Belonging:
        if self.cluster_id not in (None, member.report.cluster_id):
            return Belonging.FOREIGN
        is_refused = any(member in side for side, _ in self.refused)
        if member in self._admitted and not is_refused:
            return Belonging.UNDECIDED if member.revisions.latest_is_stale else Belonging.OURS
        if member.id in self.diverged:
            return Belonging.DIVERGED
        if is_refused:
            return Belonging.SPLIT
        if not self.lists(member.id) and member.id in self._admitted_before:
            return Belonging.REMOVED
        return Belonging.OURS if self._may_answer_alone(member) else Belonging.UNDECIDED

    def lists(self, member_id: int) -> bool:
        return self.roster is None or member_id in self.roster.ids

    def has_removed(self, member_id: int) -> bool:
        """A provisional choice is not believed, or it would confirm itself by striking off its rivals."""
        return not self._provisional and not self.lists(member_id)

    def wants_count(self, member: Member) -> bool:
        """Whether the member should be asked if it holds any data."""
        return member in self._outsiders and member.revisions.holds_data is None

    # The first choice

    def _choose_first(self, members: Sequence[Member], endpoints: Collection[Endpoint], now: float) -> None:
        voters = [m for m in members if self._answers(m, now) and not m.report.is_learner]
        found = sides([member for member in voters if self.cluster_id in (None, member.report.cluster_id)])
        if found:
            self._first_answer_at = min(self._first_answer_at, now)
        unanimous = len(found) == 1 and now - self._first_answer_at >= self._timing.start_wait
        for side in found:
            if unanimous or share_of_voters(side, endpoints) > 0.5:
                report = _furthest(side).report
                self.cluster_id, self.roster, self._chosen = report.cluster_id, report.roster, True

    # Admission

    def _is_listed(self, member: Member) -> bool:
        """Whether its cluster ID and the member lists place it in the served history."""
        ours, theirs = self.roster, member.report.roster
        if not self._chosen or member.report.cluster_id != self.cluster_id:
            return False
        if self._is_marked(Mark.LEFT, [member]):
            return False
        if ours is None or theirs is None:
            return self.lists(member.id)
        # An unknown member may have joined unseen, unless ours is a list that was forced from its own.
        return not theirs.splits_from(ours) and (member.id in ours.ids or not ours.splits_from(theirs))

    def _is_at_odds(self, member: Member) -> bool:
        """Whether something speaks against it, which only agreement with an admitted member can outweigh."""
        return (
            not self._is_listed(member)
            or member.revisions.went_back
            or member.id in self.diverged
            or any(self._name(member) in self._marks[mark] for mark in (Mark.BESIDE, Mark.EMPTY))
        )

    @property
    def _is_outvoted(self) -> bool:
        return self._provisional and bool(self._marks[Mark.OUTVOTED])

    def _may_answer_alone(self, member: Member) -> bool:
        return (
            member.liveness.verdict is Health.NO_LEADER
            and self.lists(member.id)
            and not self._is_at_odds(member)
            and not self._is_outvoted
            and self._name(member) not in self._marks[Mark.OUTSIDER]
            and not member.report.revision == EMPTY_REVISION < self.revision
            and not self._has_other_revisions(member)
        )

    def _has_other_revisions(self, member: Member) -> bool:
        """One of ours that missed a term cannot have applied more than was committed in that term."""
        is_exact = self._index > 0  # A revision that is only remembered was rounded down.
        return is_exact and member.report.term < self._term and member.report.revision > self.revision

    def _stays(self, member: Member) -> bool:
        if member.behind_balancer and not self._is_listed(member):
            return False
        same = member.report.cluster_id == self.cluster_id and (self.lists(member.id) or member.passes_reads)
        return same and not member.revisions.is_behind

    def _may_join(
        self, member: Member, members: Sequence[Member], endpoints: Collection[Endpoint], now: float
    ) -> bool:
        revisions, timing = member.revisions, self._timing
        if not self._is_listed(member) or revisions.latest_is_stale or revisions.is_behind:
            return False
        if member.liveness.status_sent_at < revisions.first_at:
            return False  # Its raft index and its member list are from before it had caught up.
        # Without lists, a forced member looks like a restarted one until it is seen to take our writes.
        may_be_forced = member.report.roster is None and member.id in self._admitted_before

        if witnesses := self._witnesses(members, max(revisions.first_at, now - timing.silence)):
            if member.id in self.diverged and member.liveness.passing_for(now) < timing.probation:
                return False
            reads = 1 if member.id in self.diverged else 2
            return (
                any(revisions.agrees_with(witness.revisions) for witness in witnesses)
                and not any(revisions.disputes(witness.revisions, reads) for witness in witnesses)
                and not (may_be_forced and revisions.latest == revisions.first)
            )

        if self._is_at_odds(member):
            return False
        answering = [other for other in self._admitted if self._answers(other, now)]
        if may_be_forced and share_of_voters(answering, endpoints) > 0.5:
            return False  # They may be electing a leader without it.
        peers = [other for other in members if other.id != member.id and self._is_listed(other)]
        if any(revisions.agrees_with(peer.revisions) for peer in peers):
            return True
        more_to_hear = any(endpoint.is_first_dial for endpoint in endpoints) or any(
            peer.liveness.verdict in (Health.PASSING, Health.UNPROVEN) and not peer.report.is_learner
            for peer in peers
        )
        return not any(revisions.disputes(peer.revisions, 1) for peer in peers) and (
            not more_to_hear or now - revisions.first_at >= timing.start_wait
        )

    def _admit(self, member: Member) -> None:
        self._admitted.add(member)
        self._admitted_before.add(member.id)
        for names in self._marks.values():
            names.discard(self._name(member))
        self.diverged.pop(member.id, None)
        member.revisions.admitted()

    def _learn(self, members: Sequence[Member]) -> None:
        """Only admitted members that have just passed a read speak for the history."""
        witnesses = self._witnesses(members, -math.inf)
        for member in witnesses:
            self.revision = max(self.revision, member.revisions.latest)
            self._term = max(self._term, member.revisions.term)
            self._index = max(self._index, member.report.applied_index or 0)
            self._quorum_at = max(self._quorum_at, member.liveness.read_sent_at)
        # A Status from before the read may lack its list only because logging in needs a leader.
        current = [m for m in witnesses if m.liveness.status_sent_at >= (m.liveness.passing_since or 0)]
        if current:
            self.roster = _furthest(current).report.roster

    def _witnesses(self, members: Sequence[Member], since: float) -> list[Member]:
        """The admitted members that have passed a read which was sent after that time."""
        return [
            member
            for member in members
            if member in self._admitted
            and member.passes_reads
            and member.liveness.read_sent_at > since
            and not member.revisions.latest_is_stale
        ]

    # Outsiders

    def _find_diverged(self, members: Sequence[Member], endpoints: Collection[Endpoint], now: float) -> None:
        """One has diverged if it is in dispute, and the history lives on in at least as many members."""
        for member, since in self._outsiders.items():
            if member.behind_balancer:
                continue  # Its reads and its ID may be of different members.
            witnesses = [witness for witness in self._witnesses(members, since) if witness.id != member.id]
            against = [witness for witness in witnesses if member.revisions.disputes(witness.revisions)]
            if not self._is_listed(member) or not (against or member.revisions.is_behind):
                continue
            rest = {m.id for m in members if self._has_quorum(m, now) and self._is_listed(m)}
            ours = {witness.id for witness in witnesses}
            if len(ours) >= len(rest - ours):
                against = [it for it in against if member.revisions.disputes(it.revisions, _READS_TO_CONDEMN)]
                outvoted = (
                    self.roster.has_majority({witness.id for witness in against})
                    if self.roster
                    else share_of_voters(against, endpoints) > 0.5
                )
                self.diverged[member.id] = outvoted or self.diverged.get(member.id, False)

    def _weigh_outsiders(
        self,
        members: Sequence[Member],
        endpoints: Collection[Endpoint],
        trusted: Collection[Endpoint],
        now: float,
    ) -> None:
        self.refused = []
        groups = sides([m for m, since in self._outsiders.items() if m.liveness.read_sent_at > since])
        for side in groups:
            since = min(self._outsiders[member] for member in side)
            # Against its own cluster ID, the served history is no wrong address, and all its members vote.
            share = share_of_voters(
                side, endpoints if side[0].report.cluster_id == self.cluster_id else trusted
            )
            old_lives = self._quorum_at > since
            listed = all(self._is_listed(member) for member in side)
            if listed and share <= 0.5 and self._witnesses(members, now - self._timing.silence):
                continue  # It has at most diverged.
            names = {self._name(member) for member in side}
            self._marks[Mark.OUTSIDER] |= names
            if old_lives and not (self._has_our_members(side) or (listed and share == 1)):
                self._marks[Mark.BESIDE] |= names
            claim = self._claim(side, endpoints, share=share, rivals=len(groups) - 1, since=since, now=now)
            if (refusal := refusal_of(claim, self._timing)) is None:
                self._follow(side, members, now)
                return
            if refusal is Refusal.EMPTY:
                self._marks[Mark.EMPTY] |= names
            # A member that has just joined is on nobody's list for a moment.
            if claim.seconds >= self._timing.start_wait:
                self.refused.append((side, refusal))
                if claim.overrules and refusal in (Refusal.EMPTY, Refusal.WAS_EMPTY):
                    self._marks[Mark.OUTVOTED].add((self.cluster_id or 0, WHOLE_CLUSTER))
        if self._is_outvoted and self._admitted:
            self.refused.append(([m for m in members if m in self._admitted], Refusal.OUTVOTED))

    def _claim(
        self,
        side: list[Member],
        endpoints: Collection[Endpoint],
        *,
        share: float,
        rivals: int,
        since: float,
        now: float,
    ) -> Claim:
        report = side[0].report
        same_id = report.cluster_id == self.cluster_id
        counts = {member.revisions.holds_data for member in side} - {None}
        old = [
            member
            for member in (endpoint.member for endpoint in endpoints)
            if member and member not in self._outsiders and self._is_listed(member) and self.lists(member.id)
        ]
        was_written = self.revision > EMPTY_REVISION or not self._chosen
        only_diverged = share <= 0.5 and same_id and all(member.id in self.diverged for member in side)
        return Claim(
            share=share,
            rivals=rivals,
            seconds=now - since,
            nothing_served=not self._chosen and (same_id or self.cluster_id is None),
            breaks_pin=self._pinned and not same_id,
            is_empty=was_written and (False in counts if counts else None),
            was_empty=self._is_marked(Mark.EMPTY, side),
            was_left=self._is_marked(Mark.LEFT, side),
            was_seen_beside=any(self._name(member) in self._marks[Mark.BESIDE] for member in side)
            or only_diverged,
            is_blind=same_id and report.roster is None and not self._has_our_members(side),
            has_our_members=self._has_our_members(side),
            old_is_provisional=self._provisional,
            old_may_answer=bool(old) or any(endpoint.is_first_dial for endpoint in endpoints),
            old_answers=any(self._answers(member, now) for member in old),
            old_quorum_seconds=now - self._quorum_at,
        )

    def _has_our_members(self, side: Sequence[Member]) -> bool:
        """The lists say so or, where auth hides them, the members have not restarted since they served."""
        return all(self._is_listed(m) and (m.report.roster or m.revisions.was_admitted) for m in side)

    def _follow(self, side: list[Member], members: Sequence[Member], now: float) -> None:
        report = _furthest(side).report
        new_ids = report.roster.ids if report.roster else {member.id for member in side}
        if self.cluster_id == report.cluster_id and report.roster and not self._has_our_members(side):
            old_ids = self.roster.ids if self.roster else self._admitted_before
            self._marks[Mark.LEFT] |= {(report.cluster_id, id_) for id_ in old_ids if id_ not in new_ids}
        elif self.cluster_id not in (None, report.cluster_id):
            self._marks[Mark.LEFT].add((self.cluster_id or 0, WHOLE_CLUSTER))
        for names in self._marks.values():
            names.difference_update((report.cluster_id, id_) for id_ in (WHOLE_CLUSTER, *new_ids))

        revision = min(member.revisions.latest for member in side)
        if self.cluster_id is not None:
            self.epoch = Epoch(self.epoch.number + 1, revision, max(self.revision, self.epoch.lost_revision))
        self.cluster_id, self.roster = report.cluster_id, report.roster
        self.revision, self._term, self._index, self._quorum_at = revision, 0, 0, now
        self._chosen, self._provisional = True, False
        self._admitted, self._admitted_before, self._outsiders = set(), set(), {}
        self.diverged, self.refused = {}, []
        for member in members:
            member.revisions.history_changed(is_new_history=member in side)
        for member in side:
            self._admit(member)

    def _name(self, member: Member) -> Name:
        cluster_id = member.report.cluster_id
        return cluster_id, member.id if cluster_id == self.cluster_id else WHOLE_CLUSTER

    def _is_marked(self, mark: Mark, side: Sequence[Member]) -> bool:
        """Whether any of them is, or any member on their lists."""
        names = {self._name(member) for member in side}
        names.update(
            (m.report.cluster_id, id_) for m in side if m.report.roster for id_ in m.report.roster.ids
        )
        return not names.isdisjoint(self._marks[mark])

    def _answers(self, member: Member, now: float) -> bool:
        return member.liveness.waited(Probe.STATUS, now) < self._timing.silence

    def _has_quorum(self, member: Member, now: float) -> bool:
        return member.passes_reads and now - member.liveness.read_sent_at < self._timing.silence


def _furthest(members: Sequence[Member]) -> Member:
    return max(members, key=lambda member: member.report.progress)
