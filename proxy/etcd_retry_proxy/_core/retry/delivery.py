"""One request on its way to etcd: when and where each attempt goes, until its ledger has an answer.

The driver reports each event (`answered`, `failed`, a timer, a change in the cluster) and then asks for the
`next_step`. A healthy call takes the same path as a retried one, only once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.metadata import has_token
from etcd_retry_proxy._core.order import WatchOrder
from etcd_retry_proxy._core.records import Resolution
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.budget import HoldQueue, RetryBudget, backoff_seconds
from etcd_retry_proxy._core.retry.ledger import Ledger
from etcd_retry_proxy._core.retry.methods import Method, Plan, Safety
from etcd_retry_proxy._core.retry.outcomes import Verdict
from etcd_retry_proxy._core.retry.patience import has_given_up, last_moment, limit_of
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb

_MAX_OPEN: Final = 4
_MAX_BREAKS: Final = 5
"""More than a cluster's members lose in turn. It is then the call that breaks the connections of others."""
_BEHIND_IN_ELECTION: Final = Verdict(outcomes.Outcome.NOT_APPLIED, "future_revision", stale_view=True)


@dataclass(slots=True)
class World:
    """What all deliveries share."""

    cluster: Cluster
    budget: RetryBudget
    holds: HoldQueue
    retry_window: float
    emit: records.Emit
    chance: Callable[[], float]
    """A number in [0, 1), for jitter."""
    order: WatchOrder = field(default_factory=WatchOrder)

    def hold(self, size: int, stats: records.CallEnded, now: float) -> "Hold | None":
        """Take a place in the hold queue, if there is one."""
        if full := self.holds.enter(size):
            self.emit(records.Shed(full))
            return None
        return Hold(self.holds, size, stats, now)


@dataclass(frozen=True, slots=True)
class Hold:
    queue: HoldQueue
    size: int
    stats: records.CallEnded
    since: float

    def release(self, now: float) -> None:
        self.queue.leave(self.size)
        self.stats.held_seconds += now - self.since


@dataclass(slots=True, eq=False)
class Attempt:
    """As a step: send the request to this member."""

    member: Member
    sent_at: float
    deadline: float | None
    term: int
    least_revision: int
    """The highest revision seen before it was sent. A linearizable reply cannot be older."""
    needs_leader: bool
    is_check: bool = False
    """Send a linearizable read of nothing in the request's place. It cannot change etcd."""
    stuck_at: float = math.inf


@dataclass(frozen=True, slots=True)
class Wait:
    """As a step: ask again at `until`, or at any event before that."""

    until: float
    stuck: bool = False
    """Attempts are open, and none of them is likely to be answered."""


Step = Attempt | Wait | Reply | Failure


class Delivery:
    """A stuck attempt stays open beside the next, since it may be only slow."""

    def __init__(
        self,
        world: World,
        method: Method,
        plan: Plan,
        request: bytes,
        caller: Caller,
        arrived_at: float,
        stats: records.CallEnded,
    ) -> None:
        """`stats` collects what the call goes through. Several deliveries of one call add to the same."""
        self._world = world
        self.method = method
        self.plan = plan
        self.request = request
        self.caller = caller
        self.arrived_at = arrived_at
        self.stats = stats
        self.ledger = Ledger(plan.safety, request)
        self._open: list[Attempt] = []
        self.attempt_seconds: float | None = None
        """Each attempt's own time limit, for a method on which etcd sets none."""
        self.passed_over: tuple[int, ...] = ()
        """The IDs of members that cannot do what the caller needs."""
        self.last_failure: Failure | None = None
        self._last_verdict: Verdict | None = None
        self._last: Attempt | None = None
        self._failures = self._breaks = 0
        self._not_before = 0.0
        self._hold: Hold | None = None
        self._hedged = False
        self._checked: Member | None = None
        self._token_refused_by: tuple[int, ...] = ()

    @property
    def last_member(self) -> Member | None:
        return self._last.member if self._last else None

    @property
    def may_hedge(self) -> bool:
        """Whether the mere passing of time may change the next step."""
        return self.plan is methods.READ and not self._hedged and bool(self._open)

    @property
    def needs_this_answer(self) -> bool:
        """Whether only its attempts can tell its outcome. A silent connection is then worth waiting for."""
        return self.plan.safety is not Safety.REPEATABLE and not self.plan.settled_elsewhere

    @property
    def may_reply_in_parts(self) -> bool:
        """Once a byte has gone to the client there is no retry, so only a call that it can repeat may."""
        return self.plan.safety is Safety.REPEATABLE

    # Events

    def fault_in(self, attempt: Attempt, header: pb.Header) -> Failure | None:
        """Why a reply with this header must be dropped, and count as that failure."""
        if header.cluster_id != attempt.member.report.cluster_id:
            return outcomes.WRONG_CLUSTER if header.cluster_id else None
        if header.revision >= attempt.least_revision:
            return None
        if self.plan.linearizable or attempt.is_check:
            return outcomes.STALE_REPLY
        # On one connection, a serializable read never goes back in time. With the quorum lost, the member
        # that has applied most gives the best answer that there is.
        goes_back = self.plan is methods.LOCAL_READ and self.method in methods.KEY_READS
        return outcomes.BEHIND if goes_back and not self._world.cluster.view.quorum_is_lost else None

    def answered(self, attempt: Attempt, reply: bytes, now: float) -> None:
        self._open.remove(attempt)
        self.stats.upstream_seconds += now - attempt.sent_at
        if attempt.is_check:
            self._checked = attempt.member
        else:
            self.ledger.answered(Reply(reply))

    def failed(self, attempt: Attempt, failure: Failure, now: float) -> Verdict:
        self._open.remove(attempt)
        self.stats.upstream_seconds += now - attempt.sent_at
        verdict = self._judge(attempt, failure)
        if not attempt.is_check:
            self.ledger.failed(failure, verdict)
        elif not verdict.retryable:
            # etcd judges a read's rights after the quorum round. The request will draw its own refusal.
            self._checked = attempt.member
            return verdict
        self.last_failure = failure
        if verdict is outcomes.CONNECTION_LOST:
            self._breaks += 1
        if verdict.retryable:
            self._last, self._last_verdict = attempt, verdict
            self._troubled(verdict.reason)
            if not verdict.at_once:
                self._failures += 1
                failover = verdict.stale_view or verdict is outcomes.CONNECTION_LOST
                pause = backoff_seconds(self._failures, failover=failover, chance=self._world.chance())
                self._not_before = now + pause
        return verdict

    def ended(self, now: float) -> None:
        """It was answered or cancelled, and nothing more will be asked of it."""
        self._release(now)
        ledger, plan = self.ledger, self.plan
        if self.stats.trouble and (ledger.overlapped or ledger.in_doubt) and not plan.settled_elsewhere:
            known = Resolution.UNRESOLVED if ledger.in_doubt else Resolution.NOT_APPLIED
            resolution = Resolution.APPLIED if ledger.applied else known
            self._world.emit(records.WriteDoubted(self.method.name, resolution))

    def _judge(self, attempt: Attempt, failure: Failure) -> Verdict:
        """The table's verdict, but for the refusals whose meaning depends on the member or the call."""
        message, member, cluster = failure.message, attempt.member, self._world.cluster
        if (
            message == outcomes.NOT_LEADER
            and member.id != cluster.view.leader_id
            and member is self._target()
        ):
            return outcomes.ANSWER  # We have no way to the leader, so this would never change.
        if message == outcomes.NO_LEADER and self.method is methods.MEMBER_PROMOTE:
            return outcomes.FORWARDED_IN_VAIN
        if failure is outcomes.BEHIND and not cluster.view.serving:
            return _BEHIND_IN_ELECTION
        if (
            message == outcomes.FUTURE_REVISION or failure is outcomes.BEHIND
        ) and self.plan is methods.LOCAL_READ:
            # The client may have learnt that revision from another member.
            self.plan, self.request = methods.LIST, methods.as_linearizable(self.method, self.request)
            return outcomes.MEMBER_LAGS
        if message == outcomes.INVALID_TOKEN and has_token(self.caller.metadata):
            # A simple token lives and expires on each member apart.
            self._token_refused_by += (member.id,)
            if self._may_know_token():
                return outcomes.TOKEN_UNKNOWN_THERE
            self._token_refused_by = self._token_refused_by[:-1]
        return outcomes.verdict_of(failure)

    # Steps

    def next_step(self, now: float) -> Step:
        if (answer := self.ledger.answer) is not None:
            return answer
        self._release(now)
        if self._open:
            stuck_at = max(self._stuck_at(attempt, now) for attempt in self._open)
            if stuck_at > now:
                return self._hedge(now) or Wait(stuck_at)
        if self.caller.has_left and not self._open:
            return self.ledger.give_up(outcomes.CALLER_GAVE_UP)
        if not self.ledger.may_send or self.caller.has_left or has_given_up(self.caller, now):
            return self._wait(math.inf, now)
        if self._breaks >= _MAX_BREAKS:
            return (
                self._wait(math.inf, now) if self._open else self.ledger.give_up(outcomes.BREAKS_CONNECTIONS)
            )
        if now < self._not_before:
            return self._wait(self._not_before, now)
        member = self._target()
        if member is None or (self._open and self._would_only_queue_behind(member)):
            return self._wait(math.inf, now)
        if self.plan.check or member is self._checked or self._doubts_token or self._follows_new_watch:
            return self._send_after_check(member, now)
        return self._send(member, now, needs_leader=self.plan.needs_leader)

    @property
    def _follows_new_watch(self) -> bool:
        limit = self._world.order.limit
        return limit is not None and limit.uncreated > 0 and self.plan.safety is not Safety.REPEATABLE

    @property
    def _doubts_token(self) -> bool:
        """A token that one member has refused may be revoked, and a member that lags would still accept it.

        etcd judges the token of a linearizable read after the quorum round, so such a read is its own check.
        """
        return (
            bool(self._token_refused_by) and self.plan is not methods.READ and self.plan is not methods.LIST
        )

    def _target(self) -> Member | None:
        member = self._world.cluster.view.routes[self.plan.route]
        if self.passed_over and member is not None and member.id in self.passed_over:
            member = next((m for m in self._world.cluster.view.serving if m.id not in self.passed_over), None)
        if self._token_refused_by and member is not None and member.id in self._token_refused_by:
            return self._may_know_token() or member
        return member

    def _may_know_token(self) -> Member | None:
        return next((m for m in self._world.cluster.view.serving if m.id not in self._token_refused_by), None)

    def _would_only_queue_behind(self, member: Member) -> bool:
        term = self._world.cluster.view.term
        return len(self._open) >= _MAX_OPEN or any(
            attempt.member is member and attempt.term == term and not attempt.is_check
            for attempt in self._open
        )

    def _stuck_at(self, attempt: Attempt, now: float) -> float:
        cluster, plan = self._world.cluster, self.plan
        if attempt.member.ejected or (attempt.is_check and attempt.member not in cluster.view.serving):
            return now
        # A new term can lose a proposal without a word. It never loses a read.
        if plan.to_leader and cluster.view.term > attempt.term:
            harmless = plan.safety is Safety.REPEATABLE or plan.settled_elsewhere
            attempt.stuck_at = min(attempt.stuck_at, now if harmless else now + cluster.timing.new_term)
        return attempt.stuck_at

    def _send_after_check(self, member: Member, now: float) -> Step:
        plan = self.plan
        if (
            plan.route is Route.BACKUP
            and member not in self._world.cluster.view.serving
            and not self._doubts_token
        ):
            # No quorum is when a backup matters most. An election is no such time, so one is waited out.
            limit, _ = limit_of(self.caller, self.arrived_at, self._world.retry_window)
            go_at = self.arrived_at + min(self._world.cluster.timing.election, (limit - self.arrived_at) / 2)
            return self._wait(go_at, now) if now < go_at else self._send(member, now, needs_leader=False)
        if member is self._checked:
            if self._last is not None and self._last.is_check:
                self._last = None  # The check and the request count as one attempt.
        elif any(attempt.member is member for attempt in self._open):
            return self._wait(math.inf, now)
        return self._send(member, now, needs_leader=True, is_check=member is not self._checked)

    def _send(self, member: Member, now: float, *, needs_leader: bool, is_check: bool = False) -> Step:
        if self._last is not None and not self._may_retry(self._last, member, now):
            return self.ledger.give_up(self._last_refusal())
        cluster = self._world.cluster
        deadline = last_moment(self.caller)
        if self.attempt_seconds is not None:
            deadline = min(deadline or math.inf, now + self.attempt_seconds)
        attempt = Attempt(member, now, deadline, cluster.view.term, cluster.revision, needs_leader, is_check)
        self._last = attempt
        self._open.append(attempt)
        if not is_check:
            self.ledger.sent()
            if self._world.order.limit is not None and self.plan.safety is not Safety.REPEATABLE:
                self._world.order.write_sent(cluster.revision)
        return attempt

    def _may_retry(self, last: Attempt, member: Member, now: float) -> bool:
        """A retry that follows a change of member or leader is free. Any other draws on the budget."""
        world, name = self._world, self.method.name
        verdict = None if last in self._open else self._last_verdict
        moved = member is not last.member or world.cluster.view.term != last.term
        free = moved or (verdict is not None and (verdict.stale_view or verdict.at_once))
        if not (free or world.budget.withdraw(now)):
            world.emit(records.BudgetExhausted(name))
            return False
        reason = verdict.reason if verdict else "stuck"
        self._troubled(reason)
        world.emit(records.Retried(name, reason, member.endpoint))
        return True

    def _hedge(self, now: float) -> Step | None:
        """A small read that is overdue also goes to a second member, once."""
        world, first = self._world, self._open[0]
        if not self.may_hedge or now - first.sent_at < world.cluster.view.overdue_seconds:
            return None
        second = world.cluster.view.routes[Route.SECOND]
        if second is first.member:
            second = world.cluster.view.routes[Route.FIRST]
        if second is None or any(attempt.member is second for attempt in self._open):
            return None
        self._hedged = True
        if has_given_up(self.caller, now) or not world.budget.withdraw(now):
            return None
        self._troubled("hedged")
        world.emit(records.Hedged(self.method.name))
        self._last = None  # It has paid, and is no retry.
        return self._send(second, now, needs_leader=True)

    def _wait(self, until: float, now: float) -> Step:
        """Nothing can be sent before `until`. Wait if the caller's patience and the hold queue allow it."""
        world = self._world
        if any(not a.member.ejected for a in self._open):
            return Wait(until, stuck=True)  # No limit cuts short an attempt that may yet be answered.
        self._troubled("stuck" if self._open else "no_leader")
        limit, failure = limit_of(self.caller, self.arrived_at, world.retry_window)
        if now >= limit:
            verdict = self._last_verdict
            overloaded = (
                failure is outcomes.NO_MEMBER and until < math.inf and verdict and not verdict.stale_view
            )
            return self.ledger.give_up(self._last_refusal() if overloaded else failure)
        if not self._open:
            self._hold = world.hold(len(self.request), self.stats, now)
            if self._hold is None:
                return self.ledger.give_up(outcomes.HOLD_FULL)
        return Wait(min(until, limit), stuck=bool(self._open))

    def _release(self, now: float) -> None:
        if self._hold is not None:
            self._hold.release(now)
            self._hold = None

    def _troubled(self, reason: str) -> None:
        self.stats.trouble = self.stats.trouble or reason

    def _last_refusal(self) -> Failure:
        failure = self.last_failure
        # Clients take these two codes for their own deadline or cancellation.
        if failure is None or failure.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED):
            return outcomes.OUTCOME_UNKNOWN
        return failure
