"""Which cluster to serve, and which side of it if it has been split."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.cluster.member import NEVER, STEADY_SECONDS, Member, Probe, State

START_WAIT_SECONDS: Final = 1.0
"""How long silent endpoints have to contradict the first answers."""
_VERDICT_SECONDS: Final = 3.0
"""How long a newcomer waits for the side that we served to prove that it lives on."""
DISASTER_SECONDS: Final = 30.0
"""How long our cluster must be silent before a minority of the endpoints can replace it."""
_SILENT_SECONDS: Final = 3.0
_EMPTY_REVISION: Final = 1


class Refusal(Enum):
    """Why a cluster that answers while ours is silent is not served."""

    PINNED = auto()
    SEEN_BESIDE = auto()
    """It has answered while ours did, so its address is wrong: it is no restore of ours."""
    EMPTY = auto()
    """Serving it would tell clients that everything was deleted."""
    ONE_OF_SEVERAL = auto()
    TOO_SOON = auto()


class Identity:
    """A majority of the configured endpoints changes a choice. Silence alone never does."""

    def __init__(self, configured: Collection[str], *, pinned: int | None, remembered: int | None) -> None:
        self._configured = frozenset(configured)
        self._pinned = pinned is not None
        self.cluster_id = pinned or remembered
        self.history_changed = False
        """Set when what is served from now on does not continue what was served before."""
        self.refused: dict[int, Refusal] = {}
        """The only cluster that answers, if it is not ours."""
        self._heard_at: float | None = None
        """When the latest Status that our cluster answered was sent."""
        self._first_heard_at: dict[int, float] = {}
        """For each other cluster."""
        self._now = NEVER
        self._first_answer_at: float | None = None
        self._rivals: dict[Member, dict[Member, float]] = {}
        """For each member, those that it is at odds with, and since when."""
        self._served: set[Member] = set()
        """The connected members that have served the present history. A restart makes a new `Member`."""
        self._outsiders: dict[int, float] = {}
        """The IDs of members proven to be no part of that history, and since when."""

    def choose_cluster(self, members: Sequence[Member], now: float) -> None:
        self._now = now
        voters = [member for member in members if member.endpoint in self._configured]
        if voters and self._first_answer_at is None:
            self._first_answer_at = now
        if not self._pinned:
            self._follow_majority(voters)
        self._follow_recovery(members)

    def _follow_majority(self, voters: Sequence[Member]) -> None:
        # What a frozen member last said must not undo a choice that was made during its silence.
        voters = [member for member in voters if self._answers(member)]
        reported = {member.report.cluster_id for member in voters}
        for cluster_id in reported - {self.cluster_id}:
            if self._is_majority([m for m in voters if m.report.cluster_id == cluster_id], voters):
                self._adopt(cluster_id)
        if self.cluster_id is None and len(reported) == 1 and not self._starting:
            self._adopt(*reported)

    def _follow_recovery(self, members: Sequence[Member]) -> None:
        """Recovery from a disaster begins with one restored member, under a new cluster ID."""
        self.refused = {}
        heard_at = self._now if self._heard_at is None else self._heard_at
        others = []
        for member in members:
            if member.report.cluster_id == self.cluster_id:
                heard_at = max(heard_at, member.status_sent_at)
            elif self.cluster_id is not None:
                self._first_heard_at.setdefault(member.report.cluster_id, self._now)
                others.append(member)
        self._heard_at = heard_at
        if self._now - heard_at < _SILENT_SECONDS:
            return
        answering: dict[int, list[Member]] = {}
        for member in filter(self._answers, others):
            answering.setdefault(member.report.cluster_id, []).append(member)
        for cluster_id, its_members in answering.items():
            if self._pinned:
                self.refused[cluster_id] = Refusal.PINNED
            elif self._first_heard_at[cluster_id] < heard_at:
                self.refused[cluster_id] = Refusal.SEEN_BESIDE
            elif all(member.read_revision == _EMPTY_REVISION for member in its_members):
                self.refused[cluster_id] = Refusal.EMPTY
            elif len(answering) > 1:
                self.refused[cluster_id] = Refusal.ONE_OF_SEVERAL
            elif self._now - heard_at >= DISASTER_SECONDS and any(
                member.endpoint in self._configured and member.read_revision > _EMPTY_REVISION
                for member in its_members
            ):
                self._adopt(cluster_id)
            else:
                self.refused[cluster_id] = Refusal.TOO_SOON

    def _answers(self, member: Member) -> bool:
        return member.waited(Probe.STATUS, self._now) < _SILENT_SECONDS

    def _adopt(self, cluster_id: int) -> None:
        if self.cluster_id is not None:
            self._change_history()
        self.cluster_id, self._heard_at = cluster_id, self._now
        self._first_heard_at.clear()

    def split_off(self, members: Sequence[Member]) -> set[Member]:
        """Those of our cluster's members that must not serve, because the cluster has two histories.

        `--force-new-cluster` keeps the cluster ID, so only leaders and member lists tell the sides apart.
        At first sight a removed member, or a list that lags, looks the same. So a mere dispute only holds
        members back, and it takes a proven one to exclude a member or to change the history.
        """
        self._served.intersection_update(members)
        if self._may_be_split(members):
            barred = self._judge_split(members)
        else:
            self._rivals, barred = {}, set()
        for member in members:
            if member not in self._served and member not in barred and member.own_state() is State.SERVING:
                self._served.add(member)
        return barred

    def _may_be_split(self, members: Sequence[Member]) -> bool:
        """With no outsider, and every member on every list, there are no rivals and nobody has to wait."""
        ids = {member.id for member in members}
        for member in members:
            if member.roster is not None and (not ids <= member.roster.ids or self._may_be_forced(member)):
                return True
        return bool(self._outsiders)

    def _judge_split(self, members: Sequence[Member]) -> set[Member]:
        self._rivals = {
            member: {
                other: self._rivals.get(member, {}).get(other, self._now)
                for other in members
                if _at_odds(member, other)
            }
            for member in members
        }
        for member in filter(self._is_proven_outsider, members):
            self._outsiders.setdefault(member.id, self._now)
        if any(member.id in self._outsiders and self._takes_over(member) for member in members):
            self._change_history()
        return {member for member in members if member.id in self._outsiders or self._must_wait(member)}

    @property
    def _starting(self) -> bool:
        return self._first_answer_at is not None and self._now - self._first_answer_at < START_WAIT_SECONDS

    def _change_history(self) -> None:
        self.history_changed = True
        self._served.clear()
        self._outsiders.clear()

    def _is_proven_outsider(self, member: Member) -> bool:
        return any(
            rival in self._served
            and _lives_on(rival, since)
            and (_disowns(rival, member) or _lives_on(member, since))
            for rival, since in self._rivals[member].items()
        )

    def _takes_over(self, outsider: Member) -> bool:
        """Its side has the majority, or has gained a member while ours is gone."""
        if outsider.own_state() is not State.SERVING or outsider.read_sent_at <= self._outsiders[outsider.id]:
            return False
        rebuilt = any(_agree(outsider, other) and other.id not in self._outsiders for other in self._rivals)
        return self._has_majority(outsider) or (rebuilt and not self._is_contested(outsider))

    def _must_wait(self, member: Member) -> bool:
        if self._has_majority(member):
            # Clients must hear that the history has changed before they see the other one.
            return member not in self._served and any(
                rival in self._served
                and rival.own_state() is State.SERVING
                and self._now - since < _VERDICT_SECONDS
                for rival, since in self._rivals[member].items()
            )
        return self._may_be_forced(member) or self._is_contested(member)

    def _may_be_forced(self, member: Member) -> bool:
        """A forced member may be the first to answer."""
        return member.roster is not None and len(member.roster.ids) < len(self._configured) and self._starting

    def _is_contested(self, member: Member) -> bool:
        rivals = [rival for rival in self._rivals[member] if rival.id not in self._outsiders]
        return could_elect(rivals) or any(r.own_state() in (State.SERVING, State.PROBING) for r in rivals)

    def _has_majority(self, member: Member) -> bool:
        everyone = list(self._rivals)
        return self._is_majority([other for other in everyone if other not in self._rivals[member]], everyone)

    def _is_majority(self, side: Sequence[Member], everyone: Sequence[Member]) -> bool:
        """Of the configured endpoints, counting a member under two URLs once."""

        def distinct(members: Sequence[Member]) -> int:
            return len({(m.report.cluster_id, m.id) for m in members if m.endpoint in self._configured})

        twice = sum(member.endpoint in self._configured for member in everyone) - distinct(everyone)
        return 2 * distinct(side) > len(self._configured) - twice


def _disowns(member: Member, other: Member) -> bool:
    return member.roster is not None and other.id != member.id and other.id not in member.roster.ids


def _agree(member: Member, other: Member) -> bool:
    # The old members may still name the forced one as their leader, but in an earlier term.
    ours, theirs = member.report, other.report
    return bool(ours.leader_id) and (ours.leader_id, ours.term) == (theirs.leader_id, theirs.term)


def _at_odds(member: Member, other: Member) -> bool:
    return (_disowns(member, other) or _disowns(other, member)) and not _agree(member, other)


def could_elect(side: Sequence[Member]) -> bool:
    ids = {member.id for member in side}
    return any(m.roster and 2 * len(ids & m.roster.voters) > len(m.roster.voters) for m in side)


def _lives_on(member: Member, since: float) -> bool:
    """Whether it has kept a quorum well into a dispute, and has been asked for its list again meanwhile.

    A removed member cannot, and the list of one that can does not lag.
    """
    return (
        member.passing_since is not None
        and min(member.read_sent_at, member.status_sent_at)
        > max(since, member.passing_since) + STEADY_SECONDS
    )
