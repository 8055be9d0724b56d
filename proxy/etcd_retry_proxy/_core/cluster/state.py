"""Hands each event to its tracker, and publishes the view that follows from their verdicts."""

import math
from collections.abc import Sequence

from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.history import Belonging, History
from etcd_retry_proxy._core.cluster.latency import Latency, Lists
from etcd_retry_proxy._core.cluster.leadership import Leadership
from etcd_retry_proxy._core.cluster.liveness import Health, Liveness, Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.memory import Memory
from etcd_retry_proxy._core.cluster.past_writes import PastWrites
from etcd_retry_proxy._core.cluster.precedence import USABLE, Verdicts, standing_after, state_of
from etcd_retry_proxy._core.cluster.quorum import count_voters
from etcd_retry_proxy._core.cluster.report import Report, State
from etcd_retry_proxy._core.cluster.revisions import Revisions, Seen
from etcd_retry_proxy._core.cluster.samples import Penalty
from etcd_retry_proxy._core.cluster.view import Route, View, choose_routes
from etcd_retry_proxy._core.timing import NEVER, Timing
from etcd_retry_proxy._core.versions import Version


class Cluster:
    """Report events to it, then call `refresh`. Every public attribute is for others to read only."""

    def __init__(
        self,
        urls: Sequence[str],
        timing: Timing,
        now: float,
        *,
        pinned: int | None = None,
        memory: Memory | None = None,
        moves_leader: bool = False,
    ) -> None:
        self.timing = timing
        self.endpoints: dict[str, Endpoint] = {}
        """In order of preference."""
        self._ranks = {url: urls.index(url) for url in urls}
        self.history = History(urls, timing, now, pinned=pinned, memory=memory)
        self.lists = Lists()
        self._leadership = Leadership(timing, now)
        self._versions: dict[int, Version] = {}
        self._writable_at = self._usable_at = now
        self._overdue_at = self._handover_at = NEVER
        self._moves_leader = moves_leader
        self._drained_until: dict[int, float] = {}
        for url in urls:
            self.add(url, now)
        self.view = self._route((), now)

    @property
    def revision(self) -> int:
        """The highest that any reply has shown in this epoch. It rises between two views."""
        return self.history.revision

    # Connections

    def add(self, url: str, now: float, *, name: str = "") -> None:
        """An address of a configured `name` takes that name's place in the order of preference."""
        timing, ranks = self.timing, self._ranks
        self.endpoints.setdefault(
            url, Endpoint(url, now, Penalty(timing), Penalty(timing), PastWrites(timing), name)
        )
        ordered = sorted(self.endpoints.values(), key=lambda it: ranks.get(it.name or it.url, math.inf))
        self.endpoints = {endpoint.url: endpoint for endpoint in ordered}

    def forget(self, url: str, now: float) -> None:
        self.disconnected(url, "", now)
        del self.endpoints[url]

    def new_member(self, url: str, report: Report) -> Member:
        """It counts for nothing until it is `connected`."""
        timing = self.timing
        liveness = Liveness(timing, has_leader=report.leader_id != 0)
        latency = Latency(timing, self.endpoints[url].slow, self.endpoints[url].past_writes)
        return Member(url, report, liveness, latency, Revisions(timing))

    def connected(self, member: Member, now: float) -> None:
        self.disconnected(member.endpoint, "", now)
        endpoint = self.endpoints[member.endpoint]
        endpoint.member, endpoint.path_untested = member, False

    def disconnected(self, url: str, why: str, now: float, *, in_silence: bool = False) -> None:
        """`in_silence` says that one of its connections died while the member answered on another."""
        endpoint = self.endpoints[url]
        if member := endpoint.member:
            member.standing = member.standing._replace(state=State.DOWN, ejected_at=now)
            member.revisions.disconnected()
            endpoint.last_report = None if member.behind_balancer else member.report
            self._leadership.member_gone(member.id, may_hand_over=not in_silence, now=now)
        endpoint.member, endpoint.error = None, why
        if in_silence:
            endpoint.path_untested = True
            endpoint.unreachable.warn(now)

    def drain(self, member_id: int, until: float) -> None:
        self._drained_until[member_id] = until

    def handing_over(self, now: float) -> None:
        """This proxy is about to ask the leader to hand over."""
        self._handover_at = now

    # Probes

    def status_sent(self, member: Member, now: float) -> int:
        """Returns the raft index with which to compare the answer."""
        member.liveness.asked(Probe.STATUS, now)
        return self.view.applied_index

    def status_answered(self, member: Member, report: Report, index: int, *, took: float, now: float) -> None:
        """`took` is the time of the slower of its two calls, the member list and Status."""
        liveness, latency = member.liveness, member.latency
        if report.term > member.report.term and member.state in USABLE:
            self.saw_term(report.term, now)
        self.saw_member(member, report.member_id)
        member.report = report
        liveness.status_answered(has_leader=report.leader_id != 0, now=now)
        latency.status_probes.add(took, now)
        if report.leader_id == 0:
            latency.lost_its_leader()
        elif liveness.verdict is Health.STALLED:
            with_leader = now - liveness.leaderless_at
            latency.status_answered_in_stall(min(liveness.waited(Probe.READ, now), with_leader), now)
        if report.applied_index is not None:
            member.raft_lag = max(index - report.applied_index, 0)
            if liveness.status_sent_at >= member.revisions.first_at and not member.behind_balancer:
                member.revisions.applied(report.applied_index)
        self._overtake_others(member, Probe.STATUS, took=now - liveness.status_sent_at, usual=0, now=now)

    def read_sent(self, member: Member, now: float) -> Seen:
        member.liveness.asked(Probe.READ, now)
        return self.history.before_read(member, self._members())

    def read_passed(self, member: Member, seen: Seen, *, revision: int, term: int, now: float) -> None:
        liveness, latency, view, timing = member.liveness, member.latency, self.view, self.timing
        was_stalled = liveness.verdict is Health.STALLED
        liveness.read_passed(others_serve=bool(view.serving), now=now)
        self.history.read_passed(member, seen, revision=revision, term=term, now=now)

        sent_at, best_other = liveness.read_sent_at, math.inf
        for other in view.serving:
            longest = other.latency.read_probes.longest(sent_at - timing.compared)
            if other is not member and longest is not None:
                best_other = min(best_other, max(longest, other.liveness.waited(Probe.READ, now)))
        latency.read_passed(sent_at, best_other=best_other, leads=member is view.leader, now=now)
        given_up_at = max(member.standing.ejected_at or math.inf, liveness.leaderless_at)
        if was_stalled and now - sent_at >= timing.stall and sent_at > given_up_at:
            latency.read_slow_again()
        if was_stalled and liveness.verdict is not Health.STALLED:
            latency.stall_ended(now)
        if liveness.is_steady(now):
            # Where every disk is slow, a read is sometimes quick by luck.
            usual = latency.read_probes.longest(now - timing.recent) or 0
            self._overtake_others(member, Probe.READ, took=now - sent_at, usual=usual, now=now)

    def _overtake_others(
        self, member: Member, probe: Probe, *, took: float, usual: float, now: float
    ) -> None:
        if member.standing.is_ours and member.state in (*USABLE, State.NO_LEADER):
            for other in self.view.members:
                if other.id != member.id:
                    other.liveness.overtaken(probe, took=took, usual=usual, now=now)

    # Calls

    def saw_member(self, member: Member, member_id: int) -> None:
        member.behind_balancer |= member_id not in (0, member.id)

    def saw_term(self, term: int, now: float) -> None:
        """A reply carried this term. If it is a new one, the leader may have been deposed."""
        writer = self.view.routes[Route.LEADER]
        if term > self.view.term and writer and writer.revisions.term < term:
            writer.liveness.may_have_lost_quorum(now)

    def call_overdue(self, member: Member, sent_at: float, *, write: bool, now: float) -> None:
        self._overdue_at = now
        if write and now - sent_at >= member.latency.overdue:
            member.liveness.may_have_lost_quorum(sent_at)

    def attempt_failed(self, member: Member) -> None:
        if endpoint := self.endpoints.get(member.endpoint):
            endpoint.failed_attempts += 1

    def long_reply(self, sent_at: float, size: int, now: float) -> None:
        """A big list keeps its member, the network and this process busy, and more tend to follow."""
        if self.lists.add(size, now):
            self.excuse(sent_at, now + self.timing.after_big_lists)

    def excuse(self, start: float, end: float) -> None:
        """Hold no delay in this time against any member, as when the proxy itself was not running."""
        for member in self.view.members:
            member.latency.excuse(start, end)

    # Observe, judge, route

    def refresh(self, now: float) -> None:
        members = self._members()
        self._observe(members, now)
        self._judge(members, now)
        self.view = self._route(members, now)

    def _observe(self, members: Sequence[Member], now: float) -> None:
        history, leadership = self.history, self._leadership
        history.update(self.endpoints.values(), now)
        if history.epoch is not self.view.epoch:
            leadership.history_changed()
        latencies = [member.latency for member in members]
        for member in members:
            member.latency.update(self.lists, latencies, leads=member is self.view.leader, now=now)
            if member.report.cluster_id == history.cluster_id and member.report.version:
                self._versions[member.id] = member.report.version
        self._versions = {id_: version for id_, version in self._versions.items() if history.lists(id_)}
        usable = [member for member in members if state_of(self._verdicts(member, now)) in USABLE]
        replaced_id = leadership.update(usable, self.lists, now)
        for member in members:
            if member.id == replaced_id and member.report.leader_id != leadership.leader_id:
                member.liveness.lost_the_lead_unawares(now)

    def _judge(self, members: Sequence[Member], now: float) -> None:
        judged = [(member, self._verdicts(member, now)) for member in members]
        others_steady = any(m.liveness.is_steady(now) for m, it in judged if state_of(it) in USABLE)
        for member, verdicts in judged:
            is_late = others_steady and now - member.standing.usable_at >= self.timing.steady
            left_behind = is_late or member.liveness.replaced
            member.standing = standing_after(member.standing, verdicts, left_behind=left_behind, now=now)
            if verdicts.history is Belonging.OURS:
                member.served_in = self.history.epoch.number
            elif verdicts.history not in (Belonging.UNDECIDED, Belonging.REMOVED):
                member.served_in = None
        for endpoint in self.endpoints.values():
            endpoint.enter(endpoint.member.state if endpoint.member else self._absence(endpoint), now)

    def _route(self, members: Sequence[Member], now: float) -> View:
        leadership, timing = self._leadership, self.timing
        routes = choose_routes(
            members,
            leader=leadership.leader,
            leader_id=leadership.leader_id,
            leader_absent_since=leadership.absent_since(self.endpoints.values()),
            timing=timing,
            now=now,
        )
        stalled = leadership.stalled(members) if routes[Route.LEADER] else None
        if stalled and self._moves_leader and stalled.standing.ejected_at is not None:
            self._handover_at = max(self._handover_at, stalled.standing.ejected_at)  # Any proxy may ask now.
        if stalled and now - self._handover_at < timing.handover:
            # A leader that hands over drops what a follower forwards, and says nothing.
            routes[Route.SURE_LEADER] = None
        serving, first = tuple(m for m in members if m.state in USABLE), routes[Route.FIRST]
        if routes[Route.LEADER] is not None:
            self._writable_at = now
        if serving:
            self._usable_at = now
        return View(
            cluster_id=self.history.cluster_id,
            epoch=self.history.epoch,
            members=tuple(members),
            serving=serving,
            routes=routes,
            term=leadership.term,
            leader_id=leadership.leader_id,
            leader=leadership.leader,
            stalled_leader=stalled,
            drained=frozenset(id_ for id_, until in self._drained_until.items() if until > now),
            leader_is_slow=leadership.is_slow(now),
            quorum_at=leadership.quorum_at,
            quorum_is_lost=now - self._usable_at > timing.election,
            voters=count_voters(
                self.history.roster,
                self.endpoints.values(),
                usable_at=self._usable_at,
                timing=timing,
                now=now,
            ),
            overdue_seconds=first.latency.overdue if first else timing.overdue,
            lowest_version=min(self._versions.values(), default=()),
        )

    def _members(self) -> list[Member]:
        return [endpoint.member for endpoint in self.endpoints.values() if endpoint.member is not None]

    def _verdicts(self, member: Member, now: float) -> Verdicts:
        history, liveness = self.history.verdict(member), member.liveness.verdict
        return Verdicts(
            history,
            liveness,
            member.report.is_learner,
            self._drained_until.get(member.id, NEVER) > now,
            member.latency.is_slow(now),
        )

    def _absence(self, endpoint: Endpoint) -> State:
        """The state of an endpoint that has no connection."""
        last, history = endpoint.last_report, self.history
        if last and last.cluster_id == history.cluster_id and history.has_removed(last.member_id):
            return State.REMOVED
        if endpoint.path_untested:
            return State.UNREACHABLE
        return State.DOWN if endpoint.error else State.PROBING

    # How often to probe

    def probe_pause(self, now: float) -> float:
        view, timing = self.view, self.timing
        if view.routes[Route.LEADER] is None:
            is_recent = now - self._writable_at < timing.hurry_after_loss
            return timing.probe_leaderless if is_recent else timing.probe_hurried
        unsettled = (
            self._leadership.has_just_gone(now)
            or now - self._overdue_at < timing.hurry_after_delay
            or any(self._may_be_changing(member, now) for member in view.members)
        )
        return timing.probe_hurried if unsettled else timing.probe_calm

    def _may_be_changing(self, member: Member, now: float) -> bool:
        latency = member.latency
        if member.ejected:
            return member.state is State.PROBING and now - member.revisions.first_at < self.timing.start_wait
        if latency.just_led_slowly(now) and not self.view.leader_is_slow:
            return True
        return member.state is not State.SLOW and (
            member.state not in USABLE
            or member.liveness.longest_wait(now) >= latency.overdue
            or latency.was_just_late(now)
        )
