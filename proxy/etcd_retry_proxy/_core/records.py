"""What the proxy decided, as records that feed both logs and metrics. None holds a key, value or token."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.rpc import Failure


class Resolution(StrEnum):
    APPLIED = "applied"
    NOT_APPLIED = "not_applied"
    UNRESOLVED = "unresolved"


@dataclass(slots=True)
class CallEnded:
    method: str
    failure: Failure | None
    seconds: float | None
    """None for a stream, whose length says nothing."""
    upstream_seconds: float = 0
    held_seconds: float = 0
    trouble: str = ""
    """Why it was first retried or held, if it was."""
    client: str = ""
    request_bytes: int = 0
    reply_bytes: int = 0
    queued_seconds: float = math.inf
    """How long it waited for the proxy to start it. Infinite if that never happened."""
    relay_seconds: float = 0
    """How long a reply in parts took to pass, which the client's pace decides as much as etcd's."""
    endpoints: tuple[str, ...] = ()
    """Those that it was sent to, each once."""


@dataclass(frozen=True, slots=True)
class Retried:
    method: str
    reason: str
    endpoint: str
    """Where the new attempt goes."""


@dataclass(frozen=True, slots=True)
class Hedged:
    """An overdue read was also sent to a second member."""

    method: str


@dataclass(frozen=True, slots=True)
class Shed:
    limit: str


@dataclass(frozen=True, slots=True)
class Overloaded:
    """Calls that were refused unread. They come in bulk, and have no `CallEnded`."""

    method: str
    calls: int


@dataclass(frozen=True, slots=True)
class BudgetExhausted:
    method: str


@dataclass(frozen=True, slots=True)
class WriteDoubted:
    """How a write that was for a time of unknown outcome ended."""

    method: str
    resolution: Resolution


@dataclass(frozen=True, slots=True)
class ReceiptSkipped:
    reason: str


@dataclass(frozen=True, slots=True)
class StreamResumed:
    method: str
    reason: str
    endpoint: str


@dataclass(frozen=True, slots=True)
class EndpointSummary:
    endpoint: str
    state: State
    detail: str = ""
    member_id: str = ""
    cluster_id: str = ""
    version: str = ""
    is_leader: bool = False
    serves: tuple[str, ...] = ()
    """Which of `reads`, `writes` and `watches` it gets now."""
    alarms: tuple[str, ...] = ()
    """etcd's alarms as this member reports them: `NOSPACE`, `CORRUPT`."""


class Quorum(StrEnum):
    HELD = "held"
    AT_RISK = "at_risk"
    """One more failure would lose it."""
    ELECTING = "electing"
    """No member has a quorum, but enough voters may be up."""
    LOST = "lost"
    OUT_OF_SIGHT = "out_of_sight"
    """No voter answers, so the fault may be the proxy's own network."""


@dataclass(frozen=True, slots=True)
class Voters:
    total: int
    up: int
    quorum: Quorum

    @property
    def trouble(self) -> str:
        """In an operator's words. Empty if there is none."""
        count = f"{self.up} of {self.total} voters"
        return {
            Quorum.AT_RISK: f"quorum at risk: {count} are up, and one more failure would lose it",
            Quorum.LOST: f"quorum lost: {count}"
            + (" answer, but elect no leader" * (2 * self.up > self.total)),
            Quorum.OUT_OF_SIGHT: f"quorum lost, or out of this proxy's reach: {count} answer",
        }.get(self.quorum, "")


@dataclass(frozen=True, slots=True)
class ClusterSummary:
    cluster_id: str
    leader_id: str
    term: int
    writable: bool
    endpoints: tuple[EndpointSummary, ...]
    leader_is_slow: bool = False
    advice: tuple[str, ...] = ()
    """What an operator should do now, each as a whole sentence with the exact step or command."""
    voters: Voters | None = None
    """None while the member list is not known."""

    @property
    def quorum(self) -> Quorum | None:
        return self.voters.quorum if self.voters else None

    leader_is_stalled: bool = False
    """It keeps the lead and renews no lease."""


@dataclass(frozen=True, slots=True)
class LeaderMoved:
    reason: str
    old_endpoint: str
    new_endpoint: str


@dataclass(frozen=True, slots=True)
class Restored:
    revision: int
    lost_revision: int


@dataclass(frozen=True, slots=True)
class CertificateLoaded:
    role: str
    expires_at: float


@dataclass(frozen=True, slots=True)
class CertificateRejected:
    role: str
    error: str


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that an operator should know and that has no metric of its own."""

    what: str
    detail: str
    repeat_seconds: float | None = None
    """How soon it may be logged again, if that is sooner than the next day."""


Record = (
    CallEnded
    | Retried
    | Hedged
    | Shed
    | Overloaded
    | BudgetExhausted
    | WriteDoubted
    | ReceiptSkipped
    | StreamResumed
    | ClusterSummary
    | LeaderMoved
    | Restored
    | CertificateLoaded
    | CertificateRejected
    | Problem
)
Emit = Callable[[Record], None]


@dataclass(frozen=True, slots=True)
class MemberLevels:
    """One endpoint's figures. None means that a figure is not known."""

    endpoint: str
    state_seconds: float
    """How long it has been in its present state."""
    errors: int = 0
    """Attempts that have failed on it since the proxy started."""
    read_seconds: float | None = None
    write_seconds: float | None = None
    """The usual time of a small read, and of a write, over the last few seconds."""
    raft_lag: int | None = None
    """How many entries it has applied fewer than the leader has."""
    database_bytes: int | None = None
    quota_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Levels:
    """Quantities that are sampled, not counted."""

    not_ready: str
    """Why calls cannot be served; empty if they can."""
    held_calls: int
    held_bytes: int
    held_calls_limit: int
    held_bytes_limit: int
    retry_budget_tokens: float
    receipt_slots: int
    open_streams: dict[str, int]
    members: tuple[MemberLevels, ...] = ()
    shedding: bool = False
    """Calls have been refused as overload for some seconds on end."""
    receipts_off: str = ""
    """Why `--exactly-once` is not in effect, with the remedy. Empty if it is, or is not set."""
    longest_wait_seconds: float = 0
    """The age of the oldest call that a client still waits for."""
    open_connections: int | None = None
    bytes_by_method: dict[str, tuple[int, int]] = field(default_factory=dict)
    """From clients, and to them."""
