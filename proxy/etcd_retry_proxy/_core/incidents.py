"""Groups what goes wrong at one time into an incident, with what it cost the clients.

A leader's death is an ejection, a time with no leader and an election, and it is one incident. That lasts
until the cluster has been quiet for a moment, and the calls that it caught have ended.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Final

from etcd_retry_proxy._core import records as r
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.timing import Timing

MAX_INCIDENTS: Final = 200
MAX_EVENTS: Final = 12

WAIT_BY_DESIGN: Final = frozenset(
    ("Lock/Lock", "Election/Campaign", "Cluster/MemberAdd", "Cluster/MemberPromote")
)
"""These wait their turn, so the time that they take is no sign of trouble."""

_IN_USE: Final = ("serving", "slow", "drained")
_NO_FAULT: Final = ("serving", "probing", "learner", "drained")


class Kind(StrEnum):
    """The gravest first."""

    RESTORE = "restore"
    QUORUM_LOST = "quorum lost"
    ELECTION = "election"
    LEAD_MOVED = "lead moved"
    NO_LEADER = "no leader"
    SLOW_LEADER = "slow leader"
    SHEDDING = "shedding"
    EJECTION = "ejection"
    RECEIPTS_OFF = "receipts off"


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    detail: str
    member_id: str = ""
    """The member that was ejected, or that lost the lead."""


@dataclass(slots=True)
class Effects:
    longest_wait_seconds: float = 0
    """The longest that a client waited for a unary call, whether the proxy held it or etcd did."""
    absorbed: int = 0
    errors: int = 0
    retries: int = 0
    streams_resumed: int = 0

    def add(self, other: "Effects") -> None:
        self.longest_wait_seconds = max(self.longest_wait_seconds, other.longest_wait_seconds)
        self.absorbed += other.absorbed
        self.errors += other.errors
        self.retries += other.retries
        self.streams_resumed += other.streams_resumed


@dataclass(slots=True)
class Incident:
    time: float
    """When it was noticed, in seconds since 1970."""
    began_at: float
    troubled_at: float
    """The last moment at which something was wrong."""
    events: tuple[Event, ...] = ()
    effects: Effects = field(default_factory=Effects)
    leaders: tuple[str, str] | None = None
    """Before and after, if the leader changed."""
    ongoing: bool = True

    @property
    def kind(self) -> Kind:
        return min((event.kind for event in self.events), key=list(Kind).index)


def is_error(call: r.CallEnded) -> bool:
    """Whether it failed for another cause than its client's leaving, or an ordinary refusal by etcd."""
    failure = call.failure
    return not (
        failure is None or failure is outcomes.CALLER_GAVE_UP or outcomes.reason_of(failure) == "answer"
    )


class Incidents:
    def __init__(self, calendar_time: Callable[[], float], timing: Timing) -> None:
        self._timing = timing
        self._calendar_time = calendar_time
        self._past: deque[Incident] = deque(maxlen=MAX_INCIDENTS - 1)
        self._open: Incident | None = None
        self._effects = Effects()
        """Since the last tick."""
        self._recent: deque[tuple[float, Effects]] = deque()
        self._summary: r.ClusterSummary | None = None
        self._leader_id = self._leader_name = ""
        self._has_served = False
        self._receipts_off = ""

    def history(self) -> tuple[Incident, ...]:
        """Oldest first. Nothing changes these afterwards."""
        if self._open is None:
            return tuple(self._past)
        effects = replace(self._open.effects)
        effects.add(self._effects)
        return (*self._past, replace(self._open, effects=effects))

    def waited(self, seconds: float) -> None:
        """Of the calls between two ticks, only the longest need be told."""
        self._effects.longest_wait_seconds = max(self._effects.longest_wait_seconds, seconds)

    def record(self, record: r.Record, now: float) -> None:
        match record:
            case r.CallEnded():
                self._effects.absorbed += record.failure is None and bool(record.trouble)
                self._effects.errors += is_error(record)
            case r.Retried():
                self._effects.retries += 1
            case r.StreamResumed():
                self._effects.streams_resumed += 1
            case r.Shed():
                self._add(
                    Event(Kind.SHEDDING, f"calls refused at --max-{record.limit.replace('_', '-')}"), now
                )
            case r.Overloaded():
                self._effects.errors += record.calls
                self._add(Event(Kind.SHEDDING, "calls came faster than the proxy could serve them"), now)
            case r.Restored():
                self._add(
                    Event(Kind.RESTORE, f"revision {record.lost_revision} became {record.revision}"), now
                )
            case r.ClusterSummary():
                before, self._summary = self._summary, record
                if before is not None:
                    self._cluster_changed(before, record, now)
                if record.leader_id != self._leader_id and record.leader_id:
                    self._leader_id, self._leader_name = record.leader_id, f"member {record.leader_id}"
                # An endpoint that is down no longer says which member it was.
                self._leader_name = _endpoint_of(record, self._leader_id) or self._leader_name
                self._has_served |= record.writable

    def tick(self, levels: r.Levels, now: float) -> Incident | None:
        """Call this a few times within `Timing.incident_quiet`. Returns an incident that has just ended."""
        if levels.receipts_off and not self._receipts_off:
            self._add(Event(Kind.RECEIPTS_OFF, levels.receipts_off), now)
        self._receipts_off = levels.receipts_off
        effects, self._effects = self._effects, Effects()
        if (incident := self._open) is None:
            self._recent.append((now, effects))
            while self._recent[0][0] < now - self._timing.incident_look_back:
                self._recent.popleft()
            return None
        effects.add(Effects(levels.longest_wait_seconds))
        incident.effects.add(effects)
        if self._summary is not None and self._is_troubled(self._summary):
            incident.troubled_at = now
        quiet_seconds, timing = now - incident.troubled_at, self._timing
        if quiet_seconds < max(timing.incident_quiet, min(levels.longest_wait_seconds, timing.straggler)):
            return None
        incident.ongoing, self._open = False, None
        self._past.append(incident)
        return incident

    def _is_troubled(self, summary: r.ClusterSummary) -> bool:
        cannot_write = summary.quorum is r.Quorum.LOST or (self._has_served and not summary.writable)
        return cannot_write or summary.leader_is_slow

    def _cluster_changed(self, before: r.ClusterSummary, summary: r.ClusterSummary, now: float) -> None:
        if self._open is not None and self._is_troubled(before):
            self._open.troubled_at = now
        were = {endpoint.endpoint: endpoint for endpoint in before.endpoints}
        for endpoint in summary.endpoints:
            was = were.get(endpoint.endpoint)
            if was is None or was.state not in _IN_USE or endpoint.state in (was.state, *_NO_FAULT):
                continue
            # Every member lacks a leader in an election, and that is the fault of none.
            if endpoint.state != "no_leader" or summary.writable:
                detail = f"{endpoint.endpoint} {endpoint.state}" + (
                    endpoint.detail and f" ({endpoint.detail})"
                )
                self._add(
                    Event(Kind.EJECTION, detail, was.member_id if endpoint.state != "slow" else ""), now
                )
        if before.writable and not summary.writable:
            self._add(Event(Kind.NO_LEADER, "no member could take a write"), now)
        if summary.voters and summary.quorum is r.Quorum.LOST and before.quorum is not r.Quorum.LOST:
            self._add(Event(Kind.QUORUM_LOST, summary.voters.trouble.partition(": ")[2]), now)
        if summary.leader_is_slow and not before.leader_is_slow:
            self._add(Event(Kind.SLOW_LEADER, _name(summary, summary.leader_id)), now)
        if self._leader_id and summary.leader_id not in ("", self._leader_id):
            self._leader_changed(summary, now)

    def _leader_changed(self, summary: r.ClusterSummary, now: float) -> None:
        old_id = self._leader_id
        old_is_well = any(
            e.member_id == old_id and e.state in (*_IN_USE, "drained") for e in summary.endpoints
        )
        detail = f"from {self._leader_name} to {_name(summary, summary.leader_id)}"
        incident = self._add(Event(Kind.LEAD_MOVED if old_is_well else Kind.ELECTION, detail, old_id), now)
        incident.leaders = incident.leaders[0] if incident.leaders else old_id, summary.leader_id

    def _add(self, event: Event, now: float) -> Incident:
        if (incident := self._open) is None:
            incident = self._open = Incident(self._calendar_time(), now, now)
            while self._recent:
                incident.effects.add(self._recent.pop()[1])
        incident.troubled_at = now
        events = incident.events
        if event.kind is Kind.EJECTION:
            # The others can replace a frozen leader before the proxy has given it up.
            events = tuple(
                replace(e, kind=Kind.ELECTION)
                if (e.kind, e.member_id) == (Kind.LEAD_MOVED, event.member_id)
                else e
                for e in events
            )
        is_new_kind = all(e.kind is not event.kind for e in events)
        if is_new_kind or (event not in events and len(events) < MAX_EVENTS):
            events += (event,)
        incident.events = events
        return incident


def _name(summary: r.ClusterSummary, member_id: str) -> str:
    return _endpoint_of(summary, member_id) or f"member {member_id}"


def _endpoint_of(summary: r.ClusterSummary, member_id: str) -> str:
    return next((e.endpoint for e in summary.endpoints if member_id and e.member_id == member_id), "")
