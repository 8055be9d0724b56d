"""What the proxy knows of the cluster: probe results and call times in, a member for each route out."""

from collections.abc import Sequence
from typing import Final

from etcd_retry_proxy._core.cluster import history, slowness
from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.history import Epoch, Mark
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

__all__ = ["Cluster", "Epoch"]

CALM_SECONDS: Final = 0.5
HURRIED_SECONDS: Final = 0.1
ELECTION_SECONDS: Final = 0.02
"""The pauses between probes: when all is well, when something is changing, and when writes are held."""

HANDOVER_SECONDS: Final = 1.0
"""A leader that closes its connections is usually about to hand over, and would drop a follower's forward."""
_WATCHFUL_SECONDS: Final = 10.0
_SUSPICIOUS_SECONDS: Final = 1.0
_SLOW_LEADER_SECONDS: Final = 5.0
_AFTER_BIG_REPLY_SECONDS: Final = 2.0

_USABLE: Final = (State.SERVING, State.SLOW)
_OTHER_HISTORY: Final = (State.FOREIGN, State.SPLIT, State.DIVERGED)
_UNFIT: Final = (State.STALLED, State.LEARNER, *_OTHER_HISTORY)


class Cluster:
    """Report events to it, then call `refresh`. Every public attribute is for others to read only."""

    def __init__(self, urls: Sequence[str], identity: Identity, now: float) -> None:
        self.endpoints = {url: Endpoint(url, now) for url in urls}
        """In order of preference."""
        self.identity = identity
        self.serving: list[Member] = []
        """The members that can take any call, slow ones included."""
        self.routes: dict[Route, Member | None] = dict.fromkeys(Route)
        self.leader: Member | None = None
        """The leader, if it serves us itself."""
        self.leader_id = 0
        self.leader_is_slow = False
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
        self._revision_shown_by: Member | None = None
        self._versions: dict[int, Version] = {}
        self._started_at = self._writable_at = now
        self._gone_at: dict[int, float] = {}
        self._overdue_at = NEVER
        self._bulk = slowness.Bulk()
        self._last_leader_id = 0
        self._leader_slow_at = NEVER

    @property
    def members(self) -> list[Member]:
        return [endpoint.member for endpoint in self.endpoints.values() if endpoint.member is not None]

    # Connections

    def add(self, url: str, now: float) -> None:
        self.endpoints.setdefault(url, Endpoint(url, now))

    def forget(self, url: str, now: float) -> None:
        self.disconnected(url, "", now)
        del self.endpoints[url]

    def connected(self, member: Member, now: float) -> None:
        self.add(member.endpoint, now)
        self.disconnected(member.endpoint, "", now)
        endpoint = self.endpoints[member.endpoint]
        endpoint.member, endpoint.path_in_doubt = member, False
        member.diverged = member.on_probation = member.id == endpoint.diverged_id

    def disconnected(self, url: str, why: str, now: float) -> None:
        endpoint = self.endpoints[url]
        if member := endpoint.member:
            member.state, member.ejected_at = State.DOWN, now
            endpoint.diverged_id = member.id if member.diverged else None
            endpoint.last_report = None if member.behind_balancer else member.report
            self._gone_at = {id_: at for id_, at in self._gone_at.items() if now - at < _WATCHFUL_SECONDS}
            self._gone_at[member.id] = now
        endpoint.member, endpoint.error = None, why

    def link_died(self, url: str, why: str, now: float) -> None:
        """One of its connections fell silent while the member answered on another."""
        endpoint = self.endpoints[url]
        if member := endpoint.member:
            self.disconnected(url, why, now)
            # It is not shutting down, so no handover is to be waited out.
            self._gone_at[member.id] = now - HANDOVER_SECONDS
        endpoint.path_in_doubt = True
        endpoint.unreachable.warn(now)

    def can_spare(self, url: str) -> bool:
        """Whether others serve, so that a doubtful path to this endpoint need not be used."""
        return any(member.endpoint != url for member in self.serving)

    # Probes

    def ask(self, member: Member, probe: Probe, now: float) -> Mark:
        member.asked_at[probe] = now
        if probe is Probe.STATUS:
            member.index_to_reach = self.applied_index
        return Mark(self.epoch.number, self.revision, self._revision_shown_by)

    def status_answered(self, member: Member, report: Report, now: float) -> None:
        sent_at = member.status_sent_at = member.asked_at.pop(Probe.STATUS)
        member.status_probes.add(now - sent_at, now)
        member.behind_balancer |= report.member_id != member.id
        if report.term > member.report.term and member.state in _USABLE:
            self.saw_term(report.term, now)
        member.report = report
        if report.applied_index is not None:
            member.raft_lag = max(member.index_to_reach - report.applied_index, 0)
        if report.leader_id == 0:
            member.passing_since, member.lagging, member.leaderless_at = None, False, now
        elif member.stalled and slowness.lags(member, now):
            member.lagging = True
        self._bear_witness(member, Probe.STATUS, sent_at, now)

    def listed(self, member: Member, roster: Roster | None) -> None:
        member.roster = roster

    def read_passed(self, member: Member, mark: Mark, *, revision: int, term: int, now: float) -> None:
        sent_at = member.read_sent_at = member.asked_at.pop(Probe.READ)
        member.read_term, member.read_revision, member.read_error = term, revision, ""
        member.first_passed_at = min(member.first_passed_at, now)
        if revision < mark.revision and mark.epoch == self.epoch.number:
            history.fell_behind(member, mark, now)
        self._time_read(member, sent_at, now)
        quick = now - sent_at < STALL_SECONDS
        if member.passing_since is None or not quick:
            member.passing_since = now
        if member.stalled and not quick and slowness.is_slow_again(member, sent_at):
            member.lagging = True
        if member.stalled and (quick or not self.serving):
            penalty = self.endpoints[member.endpoint].slow
            (penalty.impose if member.lagging else penalty.warn)(now)
            member.stalled = member.lagging = False
        if member.steady(now):
            self._bear_witness(member, Probe.READ, sent_at, now)

    def read_failed(self, member: Member, why: str) -> None:
        del member.asked_at[Probe.READ]
        # A new leader fails the reads that were waiting, which says nothing against the member.
        member.read_error, member.passing_since = "" if why == LEADER_CHANGED else why, None

    def _time_read(self, member: Member, sent_at: float, now: float) -> None:
        member.read_probes.add(now - sent_at, now)
        if slowness.is_late(member, sent_at, self.serving, now):
            member.late_reads.add(sent_at, now)
        if member is self.leader and now - sent_at >= slowness.SLOW_WRITE_SECONDS:
            member.leading_delays.add(sent_at, now)

    def _bear_witness(self, witness: Member, probe: Probe, sent_at: float, now: float) -> None:
        if witness.state in (*_USABLE, State.NO_LEADER):
            for member in self.members:
                if member.id != witness.id:
                    member.overtaken(probe, witness, sent_at, now)

    # Calls

    def saw_revision(self, member: Member, revision: int) -> None:
        if revision <= self.revision:
            return
        # An ejected member still acknowledges its open writes, but they may be from before a restore.
        ours = member.served_epoch == self.epoch.number and member.state not in _OTHER_HISTORY
        if ours or member.ejected_at is None:
            self.revision, self._revision_shown_by = revision, member

    def saw_term(self, term: int, now: float) -> None:
        """A reply carried this term. If it is a new one, the leader may have been deposed."""
        if term > self.term and (writer := self.routes[Route.LEADER]) and writer.read_term < term:
            writer.challenged_at = now

    def call_overdue(self, member: Member, sent_at: float, *, write: bool, now: float) -> None:
        self._overdue_at = now
        if write and now - sent_at >= member.overdue_seconds:
            member.challenged_at = max(member.challenged_at, sent_at)

    def attempt_failed(self, member: Member) -> None:
        if endpoint := self.endpoints.get(member.endpoint):
            endpoint.failed_attempts += 1

    def list_sent(self, call: object, now: float) -> None:
        self._bulk.unanswered.setdefault(call, now)

    def list_ended(self, call: object) -> None:
        self._bulk.unanswered.pop(call, None)

    def long_reply(self, sent_at: float, size: int, now: float) -> None:
        """A big list keeps its member, the network and this process busy, and more tend to follow."""
        if self._bulk.add(size, now):
            self.excuse(sent_at, now + _AFTER_BIG_REPLY_SECONDS)

    def excuse(self, start: float, end: float) -> None:
        """Hold no delay in this time against any member, as when the proxy itself was not running."""
        for member in self.members:
            member.late_reads.excuse(start, end)
            member.leading_delays.excuse(start, end)

    # Questions

    @property
    def applied_index(self) -> int:
        """The highest raft index that a serving member has applied."""
        return max((member.report.applied_index or 0 for member in self.serving), default=0)

    def has_leader(self, now: float, within: float) -> bool:
        return now - self.quorum_at < within

    def probe_pause(self, now: float) -> float:
        if self.routes[Route.LEADER] is None:
            return ELECTION_SECONDS if now - self._writable_at < _WATCHFUL_SECONDS else HURRIED_SECONDS
        unsettled = (
            now - self._gone_at.get(self.leader_id, NEVER) < _WATCHFUL_SECONDS
            or now - self._overdue_at < _SUSPICIOUS_SECONDS
            or any(self._is_suspect(member, now) for member in self.members if not member.ejected)
        )
        return HURRIED_SECONDS if unsettled else CALM_SECONDS

    def _is_suspect(self, member: Member, now: float) -> bool:
        lately = now - _SUSPICIOUS_SECONDS
        if member.leading_delays.ended_after(lately) and not self.leader_is_slow:
            return True
        return member.state is not State.SLOW and (
            member.state is not State.SERVING
            or member.longest_wait(now) >= member.overdue_seconds
            or member.late_reads.ended_after(lately)
        )

    # Conclusions

    def refresh(self, now: float) -> None:
        """Derive states and routes from what has been reported."""
        members = self.members
        self._judge_identity(members, now)
        self._judge_history(members, now)
        self._judge_speed(members, now)
        serving = self.serving = [member for member in members if member.state in _USABLE]
        for member in serving:
            member.serving_at, member.served_epoch, member.ejected_at = now, self.epoch.number, None
            self.saw_revision(member, member.read_revision)
            self.quorum_at = max(self.quorum_at, member.read_sent_at)
        self._find_leader(now)
        self._eject_unfit(members, now)
        self._remember_versions(members)
        self._choose_routes(members, now)
        for endpoint in self.endpoints.values():
            endpoint.enter(endpoint.member.state if endpoint.member else self._absence(endpoint), now)

    def _judge_identity(self, members: list[Member], now: float) -> None:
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

    def _judge_history(self, members: list[Member], now: float) -> None:
        passing = [member for member in members if member.state is State.SERVING]
        changed_side = self.identity.history_changed
        if passing and (
            changed_side or history.judge(passing, all_heard=len(passing) == len(self.endpoints), now=now)
        ):
            revision = min(m.behind.revision if m.behind else m.read_revision for m in passing)
            self.epoch = Epoch(self.epoch.number + 1, revision, max(self.revision, self.epoch.lost_revision))
            self.revision, self._revision_shown_by = revision, None
            self.identity.history_changed = False
            history.start_over(members, same_side=not changed_side)
            for endpoint in self.endpoints.values():
                endpoint.diverged_id = None
            for member in members:
                if member.state is not State.FOREIGN:
                    member.read_revision = min(member.read_revision, revision)
        for member in members:
            history.end_probation(member)
            if member.diverged and member.state not in (State.FOREIGN, State.SPLIT):
                member.state = State.DIVERGED
            elif member.behind and member.state is State.SERVING:
                member.state = State.PROBING

    def _judge_speed(self, members: list[Member], now: float) -> None:
        for member in members:
            member.reads.fold(now)
            writes = member.writes.fold(now)
            if writes and writes.median >= slowness.SLOW_WRITE_SECONDS and member is self.leader:
                member.leading_delays.add(now - writes.median, now)
            member.overdue_seconds = slowness.overdue_seconds(member, now)
            penalty = self.endpoints[member.endpoint].slow
            still_late = member.late_reads.ended_after(now - _SUSPICIOUS_SECONDS)
            convicted = member.late_reads.convict(self._bulk.oldest_list_at, now)
            if (convicted or penalty.lasts(now)) and still_late:
                penalty.impose(now)
            if member.state is State.SERVING and penalty.lasts(now):
                member.state = State.SLOW

    def _find_leader(self, now: float) -> None:
        # Only a member that passed the read is believed: a cut-off one inflates the term.
        serving = self.serving
        self.term = max((member.read_term for member in serving), default=self.term)
        current = [m for m in serving if m.report.leader_id and m.report.term >= self.term]
        latest = max(current, key=lambda m: (m.report.term, m.status_sent_at), default=None)
        self.leader_id = (latest and latest.report.leader_id) or 0
        self.leader = next(
            (m for m in current if m.id == m.report.leader_id == self.leader_id and not m.behind_balancer),
            None,
        )
        if self.leader_id not in (0, self._last_leader_id):
            self._depose(self._last_leader_id, now)
            self._last_leader_id, self._leader_slow_at = self.leader_id, NEVER
        if self.leader is not None and slowness.slows_writes(self.leader, serving, self._bulk, now):
            self._leader_slow_at = now
        self.leader_is_slow = now - self._leader_slow_at < _SLOW_LEADER_SECONDS

    def _depose(self, leader_id: int, now: float) -> None:
        """A leader that was replaced while it passed no read is cut off or frozen: no need to wait."""
        for member in self.members:
            unaware = member.id == leader_id and member.report.leader_id != self.leader_id
            if unaware and now - member.read_sent_at >= STALL_SECONDS and not member.ejected:
                member.ejected_at = now
                if member in self.serving:
                    member.stalled, member.state = True, State.STALLED
                    self.serving.remove(member)

    def _eject_unfit(self, members: list[Member], now: float) -> None:
        for member in members:
            if not member.ejected and (
                member.state in _UNFIT
                or (now - member.serving_at >= STEADY_SECONDS and any(m.steady(now) for m in self.serving))
            ):
                member.ejected_at = now

    def _remember_versions(self, members: list[Member]) -> None:
        for member in members:
            if member.report.cluster_id == self.identity.cluster_id and member.report.version:
                self._versions[member.id] = member.report.version
        self._versions = {id_: version for id_, version in self._versions.items() if not self._unlisted(id_)}
        self.lowest_version = min(self._versions.values(), default=())

    def _unlisted(self, member_id: int) -> bool:
        rosters = [member.roster for member in self.serving if member.roster]
        return bool(rosters) and not any(member_id in roster.ids for roster in rosters)

    def _absence(self, endpoint: Endpoint) -> State:
        """The state of an endpoint that has no connection."""
        last = endpoint.last_report
        was_ours = last is not None and last.cluster_id == self.identity.cluster_id
        if last and was_ours and (endpoint.state is State.REMOVED or self._unlisted(last.member_id)):
            return State.REMOVED
        if endpoint.path_in_doubt:
            return State.UNREACHABLE
        return State.DOWN if endpoint.error else State.PROBING

    # Routes

    def _choose_routes(self, members: list[Member], now: float) -> None:
        serving, routes = self.serving, self.routes
        sure = sorted((m for m in serving if not m.contradicted), key=lambda m: m.state is State.SLOW)
        first, writer = next(iter(sure), None), self._writer(sure, now)
        # With no leader anywhere, whoever answers is as good as a direct connection.
        usable = serving or self._answering(members, now)
        routes[Route.FIRST] = first
        routes[Route.LEADER] = writer
        routes[Route.SURE_LEADER] = None if writer is None or writer.in_doubt(now) else writer
        routes[Route.LOCAL] = writer if serving else next(iter(usable), None)
        routes[Route.OLDEST] = min(
            usable, key=lambda m: (m.report.version, m is not self.leader), default=None
        )
        routes[Route.BACKUP] = (
            first if serving else max(usable, key=lambda m: m.report.applied_index or 0, default=None)
        )
        self.overdue_seconds = first.overdue_seconds if first else OVERDUE_SECONDS
        others = (member for member in sure[1:] if member.id != sure[0].id)
        routes[Route.SECOND] = next(
            (m for m in others if slowness.is_worth_a_hedge(m, self.overdue_seconds, now)), None
        )
        if writer is not None:
            self._writable_at = now

    def _answering(self, members: list[Member], now: float) -> list[Member]:
        return [
            member
            for member in members
            if member.state in (State.NO_LEADER, State.PROBING, State.STALLED)
            and not member.behind
            and member.report.cluster_id == self.identity.cluster_id
            and member.waited(Probe.STATUS, now) < STALL_SECONDS
            and member.status_sent_at >= member.contradicted_at
        ]

    def _writer(self, sure: list[Member], now: float) -> Member | None:
        if self.leader is not None:
            return None if self.leader.contradicted else self.leader
        # A follower will do only if its quorum read shows the leader alive after it stopped serving us.
        leaders = [m for m in self.members if m.id == self.leader_id and not m.behind_balancer]
        if not all(leader.ejected for leader in leaders):
            return None
        if leaders:
            since = max(leader.ejected_at or NEVER for leader in leaders)
        elif any(e.member is None and not e.error for e in self.endpoints.values()):
            since = self._started_at + HANDOVER_SECONDS
        else:
            since = self._gone_at.get(self.leader_id, NEVER) + HANDOVER_SECONDS
        for member in sure:
            follows = member.report.leader_id is None or member.report.leader_id == self.leader_id
            answers = member.waited(Probe.READ, now) <= member.overdue_seconds
            if follows and answers and member.read_sent_at >= since:
                return member
        return None
