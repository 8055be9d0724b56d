"""Who leads, whether it is slow, and when a follower may stand in for it."""

from collections.abc import Collection, Sequence

from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.latency import Lists
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.report import Report, State
from etcd_retry_proxy._core.timing import NEVER, Timing


class Leadership:
    def __init__(self, timing: Timing, now: float) -> None:
        self._timing = timing
        self._started_at = now
        self._last_leader_id = self._replaced_id = self._named_in_term = 0
        self._changed_at = NEVER
        self._slow_at = NEVER
        self._gone_at: dict[int, float] = {}
        self.term = 0
        self.leader_id = 0
        self.leader: Member | None = None
        """The leader, if it serves us itself."""
        self.quorum_at = NEVER
        """When a read last proved a leader."""

    def member_gone(self, member_id: int, *, may_hand_over: bool, now: float) -> None:
        timing = self._timing
        self._gone_at = {id_: at for id_, at in self._gone_at.items() if now - at < timing.hurry_after_loss}
        self._gone_at[member_id] = now if may_hand_over else now - timing.handover

    def history_changed(self) -> None:
        self._changed_at = NEVER

    def update(self, usable: Sequence[Member], lists: Lists, now: float) -> int:
        """Only a usable member is believed: one that is cut off inflates the term.

        Returns the ID of the leader that has just been replaced, or 0.
        """
        self.term = max((member.revisions.term for member in usable), default=self.term)
        self.quorum_at = max([self.quorum_at, *(member.liveness.read_sent_at for member in usable)])
        current = [m for m in usable if m.report.leader_id and m.report.term >= self.term]
        current = [member for member in current if not self._is_outdated(member.report, now)]
        latest = max(current, key=lambda m: (m.report.term, m.liveness.status_sent_at), default=None)
        self.leader_id = (latest and latest.report.leader_id) or 0
        self.leader = next(
            (m for m in current if m.id == m.report.leader_id == self.leader_id and not m.behind_balancer),
            None,
        )
        replaced_id = 0
        if latest and self.leader_id != self._last_leader_id:
            replaced_id = self._replaced_id = self._last_leader_id
            self._last_leader_id, self._named_in_term = self.leader_id, latest.report.term
            self._changed_at, self._slow_at = now, NEVER
        leads_slowly = self.leader is not None and self.leader.latency.leads_slowly(lists, now)
        if leads_slowly and any(member.latency.has_quick_status(now) for member in usable):
            self._slow_at = now
        return replaced_id

    def _is_outdated(self, report: Report, now: float) -> bool:
        """Whoever named a new leader may be unusable for a moment, which leaves only older reports.

        Status has the term of the latest entry that was applied, so it can name a new leader in an old term.
        """
        if now - self._changed_at >= self._timing.election or report.leader_id == self._last_leader_id:
            return False
        return report.term < self._named_in_term + (report.leader_id == self._replaced_id)

    def is_slow(self, now: float) -> bool:
        return now - self._slow_at < self._timing.slow_leader

    def stalled(self, members: Sequence[Member]) -> Member | None:
        leaders = (m for m in members if m.id == self.leader_id and not m.behind_balancer)
        return next(
            (m for m in leaders if m.state is State.STALLED and not m.liveness.calls_link_silent), None
        )

    def has_just_gone(self, now: float) -> bool:
        return now - self._gone_at.get(self.leader_id, NEVER) < self._timing.hurry_after_loss

    def absent_since(self, endpoints: Collection[Endpoint]) -> float | None:
        """A follower's quorum read from after this time shows a leader alive that does not serve us.

        None while the leader itself may yet serve.
        """
        members = (endpoint.member for endpoint in endpoints)
        leaders = [m for m in members if m and m.id == self.leader_id and not m.behind_balancer]
        if leaders:
            ejected = [m.standing.ejected_at for m in leaders if m.standing.ejected_at is not None]
            return max(ejected) if len(ejected) == len(leaders) else None
        if any(endpoint.is_first_dial for endpoint in endpoints):
            return self._started_at + self._timing.handover
        return self._gone_at.get(self.leader_id, NEVER) + self._timing.handover
