"""One request on its way to etcd: when and where each attempt goes, until its ledger has an answer.

Each event returns the next step. What an attempt shows of its member comes out first, as a `Measure` or a
`Report`, because the step after it depends on what the cluster makes of that. The driver then calls `woke`.
A healthy call takes the same path as a retried one, only once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.cluster.latency import LONG_REPLY_BYTES
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.past_writes import LARGE_WRITE_BYTES
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.header import header_of
from etcd_retry_proxy._core.metadata import has_token
from etcd_retry_proxy._core.order import StartLimit, WatchOrder
from etcd_retry_proxy._core.records import Resolution
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.budget import HoldQueue, RetryBudget, backoff_seconds
from etcd_retry_proxy._core.retry.ledger import Ledger
from etcd_retry_proxy._core.retry.methods import Safety
from etcd_retry_proxy._core.retry.outcomes import Verdict
from etcd_retry_proxy._core.retry.patience import Patience, has_given_up
from etcd_retry_proxy._core.retry.steps import Attempt, Fail, Measure, Report, Request, Step, Wait
from etcd_retry_proxy._core.rpc import Code, Failure, Reply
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
    patience: Patience
    emit: records.Emit
    chance: Callable[[], float]
    """A number in [0, 1), for jitter."""
    order: WatchOrder = field(default_factory=WatchOrder)

    def backoff(self, failures: int, *, failover: bool) -> float:
        return backoff_seconds(self.cluster.timing, failures, failover=failover, chance=self.chance())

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


class Delivery:
    """A stuck attempt stays open beside the next, since it may be only slow."""

    def __init__(
        self,
        world: World,
        request: Request,
        attempt_seconds: float | None = None,
        passed_over: tuple[int, ...] = (),
    ) -> None:
        self._world = world
        self._request = request
        self._plan, self._body, self._caller = request.plan, request.body, request.caller
        self._attempt_seconds = attempt_seconds
        """Each attempt's own time limit, for a method on which etcd sets none."""
        self._passed_over = passed_over
        """The IDs of members that cannot do what the caller needs."""
        self._ledger = Ledger(request.plan.safety, request.body)
        self._open: dict[Attempt, float] = {}
        """Each open attempt, and when a new term makes it stuck."""
        self._last_failure: Failure | None = None
        self._last_verdict: Verdict | None = None
        self._last: Attempt | None = None
        self._failures = self._breaks = 0
        self._not_before = 0.0
        self._hold: Hold | None = None
        self._may_hedge = request.plan is methods.READ
        self._checked: Member | None = None
        self._token_refused_by: tuple[int, ...] = ()
        self._start_limits: tuple[StartLimit, ...] = ()
        if request.plan.safety is not Safety.REPEATABLE and world.order.limits:
            self._start_limits = world.order.write_came()

    # Events

    def woke(self, now: float) -> Step:
        """The start, the timer, a change in the cluster, or the end of a `Measure` or a `Report`."""
        if (answer := self._ledger.answer) is None:
            return self._next_step(now)
        return answer if isinstance(answer, Reply) else self._fail(answer)

    def answered(self, attempt: Attempt, reply: bytes, now: float) -> Step:
        header, plan = header_of(reply), self._plan
        if header is not None and (fault := self._fault_in(attempt, header)):
            return self.failed(attempt, fault, now)
        self._close(attempt, now)
        if attempt.is_check:
            self._checked = attempt.member
        else:
            self._ledger.answered(Reply(reply))
        seconds = now - attempt.sent_at if plan.quick else None
        long_bytes = len(reply) if len(reply) > LONG_REPLY_BYTES else 0
        is_large_write = plan.is_quick_write and len(self._body) > LARGE_WRITE_BYTES
        return Measure(attempt, header, seconds, long_bytes, is_large_write)

    def reply_began(self, attempt: Attempt, start: bytes, size: int, now: float) -> Step | None:
        """A `Measure` lets a long reply go in parts, and is for after `handed_over`. None asks for it whole.

        With any other step, the reply is dropped and the attempt has ended.
        """
        # Once a byte has gone to the client there is no retry, so only a call that it can repeat may.
        if self._plan.safety is not Safety.REPEATABLE or (header := header_of(start)) is None:
            return None
        if fault := self._fault_in(attempt, header):
            return self.failed(attempt, fault, now)
        return Measure(attempt, header, None, size, False)

    def handed_over(self, attempt: Attempt, now: float) -> None:
        """Someone else reads this attempt to its end. Only `ended` follows."""
        self._close(attempt, now)
        self._ledger.answered(Reply(b""))

    def failed(self, attempt: Attempt, failure: Failure, now: float) -> Step:
        self._close(attempt, now)
        verdict = self._judge(attempt, failure)
        if not attempt.is_check:
            self._ledger.failed(failure, verdict)
        elif not verdict.retryable:
            # etcd judges a read's rights after the quorum round. The request will draw its own refusal.
            self._checked = attempt.member
            return self.woke(now)
        self._last_failure = failure
        if verdict is outcomes.CONNECTION_LOST:
            self._breaks += 1
        if verdict.retryable:
            self._last, self._last_verdict = attempt, verdict
            self._troubled(verdict.reason)
            if not verdict.at_once:
                self._failures += 1
                failover = verdict.stale_view or verdict is outcomes.CONNECTION_LOST
                self._not_before = now + self._world.backoff(self._failures, failover=failover)
                return Report(attempt.member, None if failure is outcomes.STALE_REPLY else verdict)
        return self.woke(now)

    def ended(self, now: float) -> None:
        """It was answered or cancelled, and nothing more will be asked of it."""
        self._release(now)
        ledger, request = self._ledger, self._request
        if (
            request.stats.trouble
            and (ledger.overlapped or ledger.in_doubt)
            and not self._plan.settled_elsewhere
        ):
            known = Resolution.UNRESOLVED if ledger.in_doubt else Resolution.NOT_APPLIED
            resolution = Resolution.APPLIED if ledger.applied else known
            self._world.emit(records.WriteDoubted(request.method.name, resolution))

    # What an attempt has shown

    def _close(self, attempt: Attempt, now: float) -> None:
        del self._open[attempt]
        self._request.stats.upstream_seconds += now - attempt.sent_at

    def _fault_in(self, attempt: Attempt, header: pb.Header) -> Failure | None:
        """Why a reply with this header must be dropped, and count as that failure."""
        if header.cluster_id != attempt.member.report.cluster_id:
            return outcomes.WRONG_CLUSTER if header.cluster_id else None
        if header.revision >= attempt.least_revision:
            return None
        if self._plan.linearizable or attempt.is_check:
            return outcomes.STALE_REPLY
        # On one connection, a serializable read never goes back in time. With the quorum lost, the member
        # that has applied most gives the best answer that there is.
        goes_back = self._plan is methods.LOCAL_READ and self._request.method in methods.KEY_READS
        return outcomes.BEHIND if goes_back and not self._world.cluster.view.quorum_is_lost else None

    def _judge(self, attempt: Attempt, failure: Failure) -> Verdict:
        """The table's verdict, but for the refusals whose meaning depends on the member or the call."""
        message, member, cluster = failure.message, attempt.member, self._world.cluster
        if (
            message == outcomes.NOT_LEADER
            and member.id != cluster.view.leader_id
            and member is self._target()
        ):
            return outcomes.ANSWER  # We have no way to the leader, so this would never change.
        if message == outcomes.NO_LEADER and self._request.method is methods.MEMBER_PROMOTE:
            return outcomes.FORWARDED_IN_VAIN
        if failure is outcomes.BEHIND and not cluster.view.serving:
            return _BEHIND_IN_ELECTION
        if (
            message == outcomes.FUTURE_REVISION or failure is outcomes.BEHIND
        ) and self._plan is methods.LOCAL_READ:
            # The client may have learnt that revision from another member.
            self._plan, self._body = methods.LIST, methods.as_linearizable(self._request.method, self._body)
            return outcomes.MEMBER_LAGS
        if message == outcomes.INVALID_TOKEN and has_token(self._caller.metadata):
            # A simple token lives and expires on each member apart.
            self._token_refused_by += (member.id,)
            if self._may_know_token():
                return outcomes.TOKEN_UNKNOWN_THERE
            self._token_refused_by = self._token_refused_by[:-1]
        return outcomes.verdict_of(failure)

    # Steps

    def _next_step(self, now: float) -> Step:
        self._release(now)
        if self._open:
            stuck_at = max(self._stuck_at(attempt, now) for attempt in self._open)
            if stuck_at > now:
                return self._hedge(now) or Wait(stuck_at, may_hedge=self._may_hedge)
        if self._caller.has_left and not self._open:
            return self._give_up(outcomes.CALLER_GAVE_UP)
        if not self._ledger.may_send or self._caller.has_left or has_given_up(self._caller, now):
            return self._wait(math.inf, now)
        if self._breaks >= _MAX_BREAKS:
            return self._wait(math.inf, now) if self._open else self._give_up(outcomes.BREAKS_CONNECTIONS)
        if now < self._not_before:
            return self._wait(self._not_before, now)
        member = self._target()
        if member is None or (self._open and self._would_only_queue_behind(member)):
            return self._wait(math.inf, now)
        if self._plan.check or member is self._checked or self._token_was_refused or self._follows_new_watch:
            return self._send_after_check(member, now)
        return self._send(member, now, needs_leader=self._plan.needs_leader)

    @property
    def _follows_new_watch(self) -> bool:
        return any(limit.is_awaited for limit in self._start_limits)

    @property
    def _token_was_refused(self) -> bool:
        """A token that one member has refused may be revoked, and a member that lags would still accept it.

        etcd judges the token of a linearizable read after the quorum round, so such a read is its own check.
        """
        return (
            bool(self._token_refused_by) and self._plan is not methods.READ and self._plan is not methods.LIST
        )

    def _target(self) -> Member | None:
        member = self._world.cluster.view.routes[self._plan.route]
        if self._passed_over and member is not None and member.id in self._passed_over:
            member = next(
                (m for m in self._world.cluster.view.serving if m.id not in self._passed_over), None
            )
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
        cluster, plan = self._world.cluster, self._plan
        if attempt.member.ejected or (attempt.is_check and attempt.member not in cluster.view.serving):
            return now
        # A new term can lose a proposal without a word. It never loses a read.
        if plan.to_leader and cluster.view.term > attempt.term:
            harmless = plan.safety is Safety.REPEATABLE or plan.settled_elsewhere
            self._open[attempt] = min(self._open[attempt], now if harmless else now + cluster.timing.new_term)
        return self._open[attempt]

    def _send_after_check(self, member: Member, now: float) -> Step:
        plan = self._plan
        if (
            plan.route is Route.BACKUP
            and member not in self._world.cluster.view.serving
            and not self._token_was_refused
        ):
            # No quorum is when a backup matters most. An election is no such time, so one is waited out.
            world, arrived_at = self._world, self._request.arrived_at
            limit, _ = world.patience.limit_of(self._caller, arrived_at)
            go_at = arrived_at + min(world.cluster.timing.election, (limit - arrived_at) / 2)
            return self._wait(go_at, now) if now < go_at else self._send(member, now, needs_leader=False)
        if member is self._checked:
            if self._last is not None and self._last.is_check:
                self._last = None  # The check and the request count as one attempt.
        elif any(attempt.member is member for attempt in self._open):
            return self._wait(math.inf, now)
        return self._send(member, now, needs_leader=True, is_check=member is not self._checked)

    def _send(self, member: Member, now: float, *, needs_leader: bool, is_check: bool = False) -> Step:
        if self._last is not None and not self._may_retry(self._last, member, now):
            return self._give_up(self._last_refusal())
        cluster = self._world.cluster
        deadline = self._world.patience.last_moment(self._caller)
        if self._attempt_seconds is not None:
            deadline = min(deadline or math.inf, now + self._attempt_seconds)
        is_write = self._plan.safety is not Safety.REPEATABLE
        keep_open = is_write and not self._plan.settled_elsewhere and not is_check
        body, term, revision = None if is_check else self._body, cluster.view.term, cluster.revision
        attempt = self._last = Attempt(
            member, body, now, deadline, term, revision, needs_leader, keep_open, self._may_hedge
        )
        self._open[attempt] = math.inf
        if member.endpoint not in (stats := self._request.stats).endpoints:
            stats.endpoints += (member.endpoint,)
        if not is_check:
            self._ledger.sent()
            for limit in self._start_limits:
                limit.write_sent(revision)
        return attempt

    def _may_retry(self, last: Attempt, member: Member, now: float) -> bool:
        """A retry that follows a change of member or leader is free. Any other draws on the budget."""
        world, name = self._world, self._request.method.name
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
        world, first = self._world, next(iter(self._open))
        if not self._may_hedge or now - first.sent_at < world.cluster.view.overdue_seconds:
            return None
        second = world.cluster.view.routes[Route.SECOND]
        if second is first.member:
            second = world.cluster.view.routes[Route.FIRST]
        if second is None or any(attempt.member is second for attempt in self._open):
            return None
        self._may_hedge = False
        if has_given_up(self._caller, now) or not world.budget.withdraw(now):
            return None
        self._troubled("hedged")
        world.emit(records.Hedged(self._request.method.name))
        self._last = None  # It has paid, and is no retry.
        return self._send(second, now, needs_leader=True)

    def _wait(self, until: float, now: float) -> Step:
        """Nothing can be sent before `until`. Wait if the caller's patience and the hold queue allow it."""
        world = self._world
        if any(not a.member.ejected for a in self._open):
            # No limit cuts short an attempt that may yet be answered.
            return Wait(until, stuck=True, may_hedge=self._may_hedge)
        self._troubled("stuck" if self._open else "no_leader")
        limit, failure = world.patience.limit_of(self._caller, self._request.arrived_at)
        if now >= limit:
            verdict = self._last_verdict
            overloaded = (
                failure is outcomes.NO_MEMBER and until < math.inf and verdict and not verdict.stale_view
            )
            return self._give_up(self._last_refusal() if overloaded else failure)
        if not self._open:
            self._hold = world.hold(len(self._body), self._request.stats, now)
            if self._hold is None:
                return self._give_up(outcomes.HOLD_FULL)
        return Wait(min(until, limit), stuck=bool(self._open), may_hedge=self._may_hedge)

    def _give_up(self, failure: Failure) -> Fail:
        return self._fail(self._ledger.give_up(failure))

    def _fail(self, failure: Failure) -> Fail:
        member = self._last.member if self._last else None
        return Fail(failure, self._ledger.in_doubt, self._last_failure, member)

    def _release(self, now: float) -> None:
        if self._hold is not None:
            self._hold.release(now)
            self._hold = None

    def _troubled(self, reason: str) -> None:
        self._request.stats.trouble = self._request.stats.trouble or reason

    def _last_refusal(self) -> Failure:
        failure = self._last_failure
        # Clients take these two codes for their own deadline or cancellation.
        if failure is None or failure.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED):
            return outcomes.OUTCOME_UNKNOWN
        return failure
