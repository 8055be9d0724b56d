"""The proxy's view of the cluster: probe results in, a member for each route out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from etcd_retry_proxy._core.cluster.identity import Identity
from etcd_retry_proxy._core.cluster.member import (
    NEVER,
    OVERDUE_SECONDS,
    STALL_SECONDS,
    STEADY_SECONDS,
    Member,
    Probe,
    Report,
    Roster,
    State,
)
from etcd_retry_proxy._core.retry.methods import Route
from etcd_retry_proxy._core.retry.outcomes import LEADER_CHANGED
from etcd_retry_proxy._core.versions import Version

HANDOVER_SECONDS: Final = 1.0
"""A leader that closes its connections is usually about to hand over, and would drop a follower's forward."""
_WATCHFUL_SECONDS: Final = 10.0
_UNFIT: Final = (State.STALLED, State.LEARNER, State.FOREIGN, State.SPLIT)


class Mark(NamedTuple):
    """What had been seen when a read was sent."""

    epoch: int
    revision: int


@dataclass(frozen=True, slots=True)
class Epoch:
    """A stretch of unbroken history. A restore from a snapshot starts the next."""

    number: int = 0
    first_revision: int = 0
    lost_revision: int = 0
    """The highest revision of the histories before it."""


class Cluster:
    def __init__(self, endpoints: Sequence[str], identity: Identity, now: float) -> None:
        self.endpoints: dict[str, Member | None] = dict.fromkeys(endpoints)
        """In order of preference. None while there is no connection."""
        self.errors: dict[str, str] = {}
        """Why an endpoint has no connection."""
        self.identity = identity
        self.routes: dict[Route, Member | None] = dict.fromkeys(Route)
        self.leader: Member | None = None
        """The leader, if it serves us itself."""
        self.leader_id = 0
        self.term = 0
        self.revision = 0
        """The highest revision that any reply has shown in this epoch."""
        self.epoch = Epoch()
        self.quorum_at = NEVER
        """When a read last proved a leader."""
        self.overdue_seconds = OVERDUE_SECONDS
        """How long a small call may go unanswered before it counts as overdue."""
        self.lowest_version: Version = ()
        """Of the members in the member list, be they up or down. Empty while none is known."""
        self._versions: dict[int, Version] = {}
        self._started_at = now
        self._gone_at: dict[int, float] = {}

    @property
    def members(self) -> list[Member]:
        return [member for member in self.endpoints.values() if member is not None]

    @property
    def serving(self) -> list[Member]:
        return [member for member in self.members if member.state is State.SERVING]

    def connected(self, member: Member, now: float) -> None:
        self.disconnected(member.endpoint, "", now)
        del self.errors[member.endpoint]
        self.endpoints[member.endpoint] = member

    def disconnected(self, endpoint: str, why: str, now: float) -> None:
        if member := self.endpoints.get(endpoint):
            member.state, member.left_at = State.DOWN, now
            self._gone_at = {id_: at for id_, at in self._gone_at.items() if now - at < _WATCHFUL_SECONDS}
            self._gone_at[member.id] = now
        self.endpoints[endpoint] = None
        self.errors[endpoint] = why

    def forget(self, endpoint: str, now: float) -> None:
        self.disconnected(endpoint, "", now)
        del self.endpoints[endpoint], self.errors[endpoint]

    def ask(self, member: Member, probe: Probe, now: float) -> Mark:
        member.asked_at[probe] = now
        return Mark(self.epoch.number, self.revision)

    def status_answered(self, member: Member, report: Report, now: float) -> None:
        member.status_sent_at = member.asked_at.pop(Probe.STATUS)
        member.roaming |= report.member_id != member.id
        member.report = report
        if report.leader_id == 0:
            member.passing_since = None
        self._bear_witness(member, Probe.STATUS, member.status_sent_at, now)

    def listed(self, member: Member, roster: Roster, now: float) -> None:
        if roster != member.roster:
            member.roster, member.roster_at = roster, now

    def read_passed(self, member: Member, mark: Mark, *, revision: int, term: int, now: float) -> None:
        sent_at = member.read_sent_at = member.asked_at.pop(Probe.READ)
        member.read_term, member.read_revision, member.read_error = term, revision, ""
        if revision < mark.revision:
            member.behind_in_epoch = mark.epoch
        quick = now - sent_at < STALL_SECONDS
        if member.passing_since is None or not quick:
            member.passing_since = now
        if quick or not self.serving:
            member.stalled = False
        if member.steady(now):
            self._bear_witness(member, Probe.READ, sent_at, now)

    def read_failed(self, member: Member, why: str) -> None:
        del member.asked_at[Probe.READ]
        # A new leader fails the reads that were waiting, which says nothing against the member.
        member.read_error, member.passing_since = "" if why == LEADER_CHANGED else why, None

    def saw_revision(self, member: Member, revision: int) -> None:
        # A late reply from a member that was left may belong to the history before a restore.
        if revision > self.revision and member.left_at is None:
            self.revision = revision

    def has_leader(self, now: float, within: float) -> bool:
        return now - self.quorum_at < within

    def unsettled(self, now: float) -> bool:
        """Whether something is changing, so that probes should come faster."""
        return (
            self.routes[Route.LEADER] is None
            or now - self._gone_at.get(self.leader_id, NEVER) < _WATCHFUL_SECONDS
            or any(
                member.state is not State.SERVING or member.longest_wait(now) > OVERDUE_SECONDS
                for member in self.members
                if not member.left
            )
        )

    def refresh(self, now: float) -> None:
        """Derive states and routes from what has been reported."""
        members = self.members
        self._judge(members, now)
        serving = self.serving
        self._leave_unfit(members, serving, now)
        self._notice_restore(serving)
        for member in serving:
            self.revision = max(self.revision, member.read_revision)
            self.quorum_at = max(self.quorum_at, member.read_sent_at)
        self._find_leader(serving)
        self._remember_versions(serving)

        sure = [member for member in serving if not member.doubted]
        writer = self._writer(sure, now)
        # With no leader anywhere, whoever answers is as good as a direct connection.
        usable = serving or self._answering(members, now)
        self.routes[Route.LEADER] = writer
        self.routes[Route.SURE_LEADER] = writer
        self.routes[Route.FIRST] = self.routes[Route.BACKUP] = next(iter(sure), None)
        self.routes[Route.SECOND] = next((member for member in sure if member.id != sure[0].id), None)
        self.routes[Route.LOCAL] = writer if serving else next(iter(usable), None)
        self.routes[Route.OLDEST] = min(
            usable, key=lambda m: (m.report.version, m is not self.leader), default=None
        )

    def _answering(self, members: list[Member], now: float) -> list[Member]:
        return [
            member
            for member in members
            if member.state in (State.NO_LEADER, State.PROBING, State.STALLED)
            and member.report.cluster_id == self.identity.cluster_id
            and member.waited(Probe.STATUS, now) < STALL_SECONDS
            and member.status_sent_at >= member.doubted_at
        ]

    def _bear_witness(self, witness: Member, probe: Probe, sent_at: float, now: float) -> None:
        if witness.state in (State.SERVING, State.NO_LEADER):
            for member in self.members:
                if member.id != witness.id:
                    member.overtaken(probe, sent_at, now)

    def _judge(self, members: list[Member], now: float) -> None:
        self.identity.choose_cluster(members, now)
        cluster_id = self.identity.cluster_id
        barred = self.identity.split_off(
            [m for m in members if m.report.cluster_id == cluster_id and not m.report.is_learner]
        )
        disputed = cluster_id is None and len({member.report.cluster_id for member in members}) > 1
        for member in members:
            if cluster_id is None:
                member.state = State.SPLIT if disputed else State.PROBING
            elif member.report.cluster_id != cluster_id:
                member.state = State.FOREIGN
            else:
                member.state = State.SPLIT if member in barred else member.own_state()

    def _leave_unfit(self, members: list[Member], serving: list[Member], now: float) -> None:
        for member in members:
            if member.state is State.SERVING:
                member.serving_at, member.left_at = now, None
            elif not member.left and (
                member.state in _UNFIT
                or (now - member.serving_at >= STEADY_SECONDS and any(other.steady(now) for other in serving))
            ):
                member.left_at = now

    def _notice_restore(self, serving: list[Member]) -> None:
        restored = [
            member
            for member in serving
            if self.identity.history_changed or member.behind_in_epoch == self.epoch.number
        ]
        if not restored:
            return
        self.identity.history_changed = False
        revision = restored[0].read_revision
        self.epoch = Epoch(self.epoch.number + 1, revision, max(self.revision, self.epoch.lost_revision))
        self.revision = revision
        for member in self.members:
            member.read_revision = min(member.read_revision, revision)

    def _find_leader(self, serving: list[Member]) -> None:
        # Only a member that passed the read is believed: a cut-off one inflates the term.
        self.term = max((member.read_term for member in serving), default=self.term)
        current = [m for m in serving if m.report.leader_id and m.report.term >= self.term]
        latest = max(current, key=lambda m: (m.report.term, m.status_sent_at), default=None)
        self.leader_id = (latest and latest.report.leader_id) or 0
        self.leader = next(
            (m for m in current if m.id == m.report.leader_id == self.leader_id and not m.roaming), None
        )

    def _remember_versions(self, serving: list[Member]) -> None:
        for member in self.members:
            if member.report.cluster_id == self.identity.cluster_id and member.report.version:
                self._versions[member.id] = member.report.version
        if rosters := [member.roster.ids for member in serving if member.roster]:
            listed = frozenset.union(*rosters)
            self._versions = {id_: version for id_, version in self._versions.items() if id_ in listed}
        self.lowest_version = min(self._versions.values(), default=())

    def _writer(self, sure: list[Member], now: float) -> Member | None:
        if self.leader is not None:
            return None if self.leader.doubted else self.leader
        # A follower will do only if its quorum read shows the leader alive after it stopped serving us.
        leaders = [m for m in self.members if m.id == self.leader_id and not m.roaming]
        if not all(leader.left for leader in leaders):
            return None
        if leaders:
            since = max(leader.left_at or NEVER for leader in leaders)
        elif any(m is None and endpoint not in self.errors for endpoint, m in self.endpoints.items()):
            since = self._started_at + HANDOVER_SECONDS
        else:
            since = self._gone_at.get(self.leader_id, NEVER) + HANDOVER_SECONDS
        for member in sure:
            follows = member.report.leader_id is None or member.report.leader_id == self.leader_id
            if follows and member.read_sent_at >= since and member.waited(Probe.READ, now) <= OVERDUE_SECONDS:
                return member
        return None
