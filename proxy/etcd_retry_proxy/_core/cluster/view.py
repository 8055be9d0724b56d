"""What calls and streams see of the cluster, and the function that says which member gets which call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from etcd_retry_proxy._core.cluster.history import Epoch
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.precedence import USABLE
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.records import Voters
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._core.versions import Version


class Route(StrEnum):
    FIRST = "the first healthy voter"
    """For a linearizable read, and for a watch."""
    SECOND = "a healthy voter other than the first"
    """Where an overdue read is hedged."""
    LEADER = "the leader"
    """For a write. Only the leader refuses safely in a handover; a follower's forward can vanish for 7 s."""
    SURE_LEADER = "the leader, while its lead is confirmed"
    """For a write that cannot be sent again."""
    LOCAL = "the leader, or the voter that has applied most if there is no quorum"
    """For a serializable read."""
    BACKUP = "the first healthy voter, or the voter that has applied most if there is no quorum"
    """For a snapshot."""
    OLDEST = "the healthy member with the lowest version"
    """For Status."""
    NOWHERE = "no member"


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """It is replaced whole, so nobody sees half an update."""

    cluster_id: int | None
    epoch: Epoch
    members: tuple[Member, ...]
    """Those that are connected, in order of preference."""
    serving: tuple[Member, ...]
    """Those that can take any call, slow ones included."""
    routes: Mapping[Route, Member | None]
    term: int
    leader_id: int
    leader: Member | None
    """The leader, if it serves us itself."""
    stalled_leader: Member | None
    """The leader, if it keeps its quorum and its connections but is stalled, as in a defragmentation."""
    drained: frozenset[int]
    """The IDs of the members that an operator has drained, whatever their states."""
    leader_is_slow: bool
    quorum_at: float
    """When a read last proved a leader."""
    quorum_is_lost: bool
    """No member has been usable for longer than an election takes."""
    voters: Voters | None
    overdue_seconds: float
    """How long a small call may go unanswered before it counts as overdue."""
    lowest_version: Version
    """Of the members in the member list, be they up or down. Empty while none is known."""

    @property
    def applied_index(self) -> int:
        """The highest raft index that a serving member has applied."""
        return max((member.report.applied_index or 0 for member in self.serving), default=0)


def choose_routes(
    members: Sequence[Member],
    *,
    leader: Member | None,
    leader_id: int,
    leader_absent_since: float | None,
    timing: Timing,
    now: float,
) -> dict[Route, Member | None]:
    serving = [member for member in members if member.state in USABLE]
    ready = sorted((m for m in serving if not m.liveness.awaits_probes), key=lambda m: USABLE.index(m.state))
    first = next(iter(ready), None)
    if leader is not None:
        writer = leader if leader in ready else None
    else:
        writer = next((m for m in ready if _can_forward(m, leader_id, leader_absent_since, now)), None)
    # With no leader anywhere, whoever answers is as good as a direct connection.
    answering = serving or [
        m for m in members if m.standing.is_ours and m.liveness.answers_status(timing.stall, now)
    ]
    furthest = max(answering, key=lambda member: member.report.progress, default=None)
    is_confirmed = writer is not None and writer.liveness.is_confirmed(writer.latency.overdue, now)
    return {
        Route.FIRST: first,
        Route.SECOND: next((m for m in ready[1:] if _is_worth_a_hedge(m, ready[0], timing, now)), None),
        Route.LEADER: writer,
        Route.SURE_LEADER: writer if is_confirmed else None,
        Route.LOCAL: writer if serving else furthest,
        Route.BACKUP: first if serving else furthest,
        Route.OLDEST: min(
            answering,
            key=lambda m: (
                m.state is State.DRAINED or m.liveness.is_spared(now),
                m.report.version,
                m is not leader,
            ),
            default=None,
        ),
        Route.NOWHERE: None,
    }


def _can_forward(follower: Member, leader_id: int, absent_since: float | None, now: float) -> bool:
    """Whether its quorum read shows the leader alive after that stopped serving us."""
    liveness = follower.liveness
    return (
        absent_since is not None
        and liveness.read_sent_at >= absent_since
        and follower.report.leader_id in (None, leader_id)
        and liveness.waited(Probe.READ, now) <= follower.latency.overdue
    )


def _is_worth_a_hedge(member: Member, first: Member, timing: Timing, now: float) -> bool:
    """Whether it has passed a read that was sent after an overdue one, and none has lately been slow.

    Where every disk is slow, members answer in turn, and one of them has always just done so.
    """
    longest = max(member.latency.longest_read(now), member.liveness.waited(Probe.READ, now))
    is_fresh = now - member.liveness.read_sent_at < first.latency.overdue
    return (
        member.id != first.id
        and member.state is not State.DRAINED
        and is_fresh
        and longest < timing.late_read
    )
