"""When to ask the leader to hand over, and to whom.

Only the leader accepts the request, so several proxies need no coordination. Each sees every change of
leader, whoever caused it, and waits after one: longer each time that the next follows soon.
"""

from enum import StrEnum, auto
from typing import Final, NamedTuple

from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.cluster.view import View
from etcd_retry_proxy._core.timing import NEVER, Timing

_QUICKER_RATIO: Final = 4


class Reason(StrEnum):
    DRAINED = auto()
    STALLED = auto()
    SLOW = auto()


class Move(NamedTuple):
    leader: Member
    heir: Member
    reason: Reason


class Handover:
    def __init__(self, timing: Timing, *, unasked: bool) -> None:
        """`unasked` allows moves other than those that a drain calls for."""
        self._timing = timing
        self._unasked = unasked
        self._leader_id = self._previous_id = 0
        self._drained: frozenset[int] = frozenset()
        self._changed_at = NEVER
        self._wait = 0.0

    def next_move(self, view: View, now: float) -> Move | None:
        """Call it at every change of the view, and often."""
        if view.leader_id not in (0, self._leader_id):
            if self._leader_id:
                self.back_off(now)
            self._previous_id, self._leader_id = self._leader_id, view.leader_id
        if view.drained - self._drained:
            # An operator who drains one member after another is no sign of flapping.
            self._wait = min(self._wait, self._timing.first_move_wait)
        self._drained = view.drained
        move = wanted_move(view, self._previous_id, self._timing, now)
        is_allowed = move is not None and (self._unasked or move.reason is Reason.DRAINED)
        return move if is_allowed and now - self._changed_at >= self._wait else None

    def back_off(self, now: float) -> None:
        """The leader has changed, or has refused to."""
        timing = self._timing
        is_soon = now - self._changed_at < self._wait + timing.relapse
        self._wait = min(2 * self._wait, timing.longest_penalty) if is_soon else timing.first_move_wait
        self._changed_at = now


def wanted_move(view: View, previous_id: int, timing: Timing, now: float) -> Move | None:
    named = (m for m in view.members if m.id == view.leader_id and not m.behind_balancer)
    leader = view.leader or view.stalled_leader or next(named, None)
    if leader is None:
        return None
    heirs = [m for m in view.serving if m.state is State.SERVING and m.id != leader.id]
    if leader.id in view.drained:
        reason = Reason.DRAINED
    elif leader is view.stalled_leader:
        reason = Reason.STALLED
    elif view.leader_is_slow and leader is view.leader:
        reason = Reason.SLOW
    else:
        return None
    if reason is not Reason.DRAINED:
        # A slow leader delays every member's quorum reads. Status is local, and waits for each commit to the
        # member's own disk, so it shows whose disk or CPU is to blame.
        slowest = _longest_status(leader, timing, now)
        heirs = [m for m in heirs if _QUICKER_RATIO * _longest_status(m, timing, now) < slowest]
        if slowest < timing.slow_write:
            return None
    # Every proxy names the same heir, or one request would abort another. The previous leader comes last,
    # since another proxy may have drained it.
    heir = min(
        (m for m in heirs if not m.behind_balancer), key=lambda m: (m.id == previous_id, m.id), default=None
    )
    return None if heir is None else Move(leader, heir, reason)


def _longest_status(member: Member, timing: Timing, now: float) -> float:
    answered = member.latency.status_probes.longest(now - timing.latency_window) or 0
    return max(answered, member.liveness.waited(Probe.STATUS, now))
