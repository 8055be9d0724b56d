"""One connected member, and what its probes have shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Final, NamedTuple

from etcd_retry_proxy._core.cluster.timing import Delays, Timings
from etcd_retry_proxy._core.versions import Version
from etcd_retry_proxy._wire import etcd_pb2 as pb

NEVER: Final = -math.inf

OVERDUE_SECONDS: Final = 0.2
"""No call and no probe is overdue sooner."""
STALL_SECONDS: Final = 0.9
"""A probe is stuck if one sent this much later, to another member, comes back first."""
_STALL_RATIO: Final = 4
RECENT_SECONDS: Final = 3.0
"""How long a slow read counts as a sign of what a member's reads take."""
STEADY_SECONDS: Final = 0.5
"""After an election members recover one by one.

The first is a witness against the others only after this long.
"""


class State(StrEnum):
    SERVING = "serving"
    PROBING = "probing"
    DOWN = "down"
    STALLED = "stalled"
    NO_LEADER = "no_leader"
    LEARNER = "learner"
    FOREIGN = "foreign"
    SPLIT = "split"
    DIVERGED = "diverged"
    SLOW = "slow"
    UNREACHABLE = "unreachable"
    REMOVED = "removed"


class Probe(StrEnum):
    """Status says who leads; a linearizable read proves that the member can serve.

    Neither is enough alone.
    """

    STATUS = auto()
    READ = auto()


@dataclass(frozen=True, slots=True)
class Report:
    """A member's Status."""

    cluster_id: int
    member_id: int
    leader_id: int | None
    """0 when it has no leader; None when etcd's auth hides Status from us."""
    term: int
    version: Version = ()
    is_learner: bool = False
    applied_index: int | None = None
    alarms: tuple[str, ...] = ()
    database_bytes: int | None = None
    quota_bytes: int | None = None

    @property
    def no_space(self) -> bool:
        return "NOSPACE" in self.alarms


@dataclass(frozen=True, slots=True)
class Roster:
    """A member's own member list."""

    ids: frozenset[int]
    voters: frozenset[int]
    entries: Sequence[pb.Member] = ()


class Behind(NamedTuple):
    """A member's linearizable reads have returned a lower revision than one seen before they were sent."""

    since: float
    """When the first such read came back. The other fields are of the latest."""
    sent_at: float
    revision: int
    shown_by: "Member | None"
    """Who had shown the higher revision."""


@dataclass(eq=False, slots=True)
class Member:
    """Lives as long as its connections: a member that is dialled again is a new `Member`."""

    endpoint: str
    report: Report
    behind_balancer: bool = False
    """Calls on one connection reach different members, so it is never taken for the leader."""
    roster: Roster | None = None
    """None when etcd's auth hides it."""

    asked_at: dict[Probe, float] = field(default_factory=dict)
    """When each unanswered probe was sent."""
    status_sent_at: float = NEVER
    """When the latest answered Status was sent."""
    read_sent_at: float = NEVER
    """When the latest passed read was sent."""
    read_term: int = 0
    read_revision: int = 0
    read_error: str = ""
    passing_since: float | None = None
    """The start of an unbroken run of passed reads; None when the last sign was bad."""
    first_passed_at: float = math.inf
    index_to_reach: int = 0
    """The highest raft index that any member had applied when its latest Status was sent."""
    raft_lag: int | None = None

    behind: Behind | None = None
    diverged: bool = False
    on_probation: bool = False
    """It had diverged on an earlier connection, and counts as diverged until its reads have long agreed."""
    stalled: bool = False
    lagging: bool = False
    """Its reads have stalled although it answers and has a leader, as with a disk that cannot keep up."""
    leaderless_at: float = NEVER
    """When its Status last named no leader."""
    contradicted_at: float = NEVER
    """When a call last found it other than we thought. It gets no call until both probes are back."""
    challenged_at: float = NEVER
    """It may have lost its quorum since this time, unless it passes a read that was sent later."""
    calls_link_silent: bool = False
    """The connection for calls keeps a cheap question waiting."""

    reads: Timings = field(default_factory=Timings)
    writes: Timings = field(default_factory=Timings)
    read_probes: Timings = field(default_factory=Timings)
    status_probes: Timings = field(default_factory=Timings)
    late_reads: Delays = field(default_factory=Delays)
    """Quorum reads that took far longer than another member's."""
    leading_delays: Delays = field(default_factory=Delays)
    """Writes and quorum reads that were slow while it led."""

    # Derived by `Cluster`.
    state: State = State.PROBING
    serving_at: float = NEVER
    """The last moment at which it was serving."""
    served_epoch: int | None = None
    """The number of the epoch at that moment."""
    overdue_seconds: float = OVERDUE_SECONDS
    ejected_at: float | None = None
    """Since when it has been given up on: streams move off it, and its open attempts count as stuck."""

    @property
    def id(self) -> int:
        return self.report.member_id

    @property
    def ejected(self) -> bool:
        return self.ejected_at is not None

    @property
    def contradicted(self) -> bool:
        return min(self.status_sent_at, self.read_sent_at) < self.contradicted_at

    def in_doubt(self, now: float) -> bool:
        """Whether a write that is sent to it now is likely to end as unknown."""
        return (
            self.read_sent_at <= self.challenged_at
            or self.waited(Probe.READ, now) >= self.overdue_seconds
            or self.calls_link_silent
        )

    def waited(self, probe: Probe, now: float) -> float:
        return now - self.asked_at.get(probe, now)

    def longest_wait(self, now: float) -> float:
        return now - min(self.asked_at.values()) if self.asked_at else 0

    def steady(self, now: float) -> bool:
        return self.passing_since is not None and now - self.passing_since >= STEADY_SECONDS

    def overtaken(self, probe: Probe, witness: "Member", sent_at: float, now: float) -> None:
        """The witness has answered a probe sent at `sent_at`.

        Judging by a witness, not by a timer, means that a busy cluster or a busy proxy ejects nobody.
        """
        waited, witness_took = self.waited(probe, now), now - sent_at
        if waited - witness_took < STALL_SECONDS:
            return
        if probe is Probe.READ:
            # Where every disk is slow, a read is sometimes quick by luck.
            witness_took = max(witness_took, witness.read_probes.longest(now - RECENT_SECONDS) or 0)
        self.stalled |= waited >= _STALL_RATIO * witness_took

    def own_state(self) -> State:
        """Its state, leaving aside whether it belongs to our cluster, agrees with it, and is quick."""
        if self.report.is_learner:
            return State.LEARNER
        if self.stalled:
            return State.STALLED
        if self.report.leader_id == 0 or self.read_error:
            return State.NO_LEADER
        return State.PROBING if self.passing_since is None else State.SERVING
