"""What a member says of itself, and the states that the proxy gives it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from etcd_retry_proxy._core.versions import Version
from etcd_retry_proxy._wire import etcd_pb2 as pb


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
    DRAINED = "drained"


@dataclass(frozen=True, slots=True)
class Roster:
    """A member list."""

    ids: frozenset[int]
    voters: frozenset[int]
    entries: Sequence[pb.Member] = field(default=(), compare=False)

    def has_majority(self, ids: frozenset[int] | set[int]) -> bool:
        return 2 * len(self.voters & ids) > len(self.voters)

    def splits_from(self, earlier: "Roster") -> bool:
        """Whether it lacks members that could elect a leader without it, as after `--force-new-cluster`."""
        return earlier.has_majority(earlier.voters - self.ids)


@dataclass(frozen=True, slots=True)
class Report:
    """A member's Status, and its own member list of just before."""

    cluster_id: int
    member_id: int
    leader_id: int | None
    """0 when it has no leader; None when etcd's auth hides Status from us."""
    term: int
    revision: int = 0
    version: Version = ()
    is_learner: bool = False
    applied_index: int | None = None
    alarms: tuple[str, ...] = ()
    database_bytes: int | None = None
    quota_bytes: int | None = None
    roster: Roster | None = None
    """None when etcd's auth hides it, and for a learner."""

    @property
    def no_space(self) -> bool:
        return "NOSPACE" in self.alarms

    @property
    def progress(self) -> tuple[int, int]:
        """Orders the members of one history by how much they have applied."""
        return self.applied_index or 0, self.revision
