"""Sends one request until its ledger has an answer, choosing the member again each time."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._core.records import BudgetExhausted, Resolution, Retried, WriteDoubted
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.ledger import Ledger
from etcd_retry_proxy._core.retry.limits import backoff_seconds
from etcd_retry_proxy._core.retry.methods import Plan, Route
from etcd_retry_proxy._core.retry.outcomes import Verdict
from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, RpcError
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._waiting import discard_task

Reply = TypeVar("Reply")
Send = Callable[[MemberLinks, str, bytes, Metadata, float | None], Awaitable[Reply]]

# A proposal that survived a change of leader is answered well within this.
_NEW_TERM_SECONDS: Final = 1.0
_MAX_OPEN: Final = 4


def send_unary(
    connection: MemberLinks, path: str, request: bytes, metadata: Metadata, timeout: float | None
) -> Awaitable[bytes]:
    return connection.calls.unary(path, request, metadata, timeout)


@dataclass(slots=True)
class _Attempt(Generic[Reply]):
    task: asyncio.Future[Reply]
    connection: MemberLinks
    term: int
    to_leader: bool
    sent_at: float
    overdue_at: float = math.inf
    """When a new term will have had time to answer it."""


class Attempts(Generic[Reply]):
    """A stuck attempt stays open beside the next, since it may be only slow."""

    # Defaults that the common call, with its one attempt, never sets.
    on_stuck: Callable[[], None] | None = None
    """Called whenever all open attempts are stuck."""
    last_failure: Failure | None = None
    _verdict: Verdict | None = None
    _last: _Attempt[Reply] | None = None
    _failures = 0
    _not_before = 0.0
    _interrupted = False

    def __init__(self, flight: Flight, plan: Plan, request: bytes, send: Send[Reply]) -> None:
        self.ledger: Ledger[Reply] = Ledger(plan.safety, request)
        self._flight = flight
        self._context = flight.context
        self._plan = plan
        self._request = request
        self._send = send
        self._open: list[_Attempt[Reply]] = []

    @property
    def last_connection(self) -> MemberLinks | None:
        return self._last.connection if self._last else None

    def interrupt(self) -> None:
        """Make `run` give up."""
        self._interrupted = True
        self._flight.wake()

    async def run(self) -> Reply:
        flight, ledger, listeners = self._flight, self.ledger, self._context.members.listeners
        listeners.add(flight.wake)
        try:
            while ledger.result is None:
                try:
                    until = self._act(self._context.loop.time())
                    await (flight.wait(until) if self._open else flight.hold(until))
                except RpcError as error:
                    raise RpcError(ledger.abandon(error.failure)) from None
                self._collect()
        finally:
            listeners.discard(flight.wake)
            for attempt in self._open:
                discard_task(attempt.task)
        if isinstance(ledger.result, Failure):
            raise RpcError(ledger.result)
        return ledger.result

    def _collect(self) -> None:
        for attempt in [attempt for attempt in self._open if attempt.task.done()]:
            if self.ledger.result is not None:
                return
            self._open.remove(attempt)
            try:
                reply = attempt.task.result()
                if isinstance(reply, bytes):
                    self._context.members.learn_from(attempt.connection.member, reply)
            except RpcError as error:
                self._failed(attempt, error.failure)
                error.__traceback__ = None  # Or a cycle through this frame would keep the request in memory.
            else:
                self.ledger.answered(reply)
            self._flight.upstream_seconds += self._context.loop.time() - attempt.sent_at

    def _failed(self, attempt: _Attempt[Reply], failure: Failure) -> None:
        verdict = outcomes.verdict_of(failure, self._plan.safety)
        if failure.message == outcomes.NOT_LEADER and not attempt.to_leader:
            verdict = outcomes.ANSWER  # We have no way to the leader, so this would never change.
        self.ledger.failed(failure, verdict)
        self.last_failure = failure
        if verdict.passes:
            context, now = self._context, self._context.loop.time()
            self._verdict = verdict
            self._failures += 1
            failover = verdict.stale_view or verdict is outcomes.CONNECTION_LOST
            self._not_before = now + backoff_seconds(
                self._failures, failover=failover, chance=context.random.random()
            )
            self._flight.troubled(verdict.reason, now)
            context.members.attempt_failed(attempt.connection.member, verdict)

    def _act(self, now: float) -> float:
        """Send if it is time to, and return when to look again. Raise to give up."""
        if self._interrupted:
            raise RpcError(outcomes.OUTCOME_UNKNOWN)
        if self._open:
            stuck_at = max(self._stuck_at(attempt, now) for attempt in self._open)
            if stuck_at > now:
                return stuck_at
            if self.on_stuck is not None:
                self.on_stuck()

        until = math.inf
        if self.ledger.may_send and not self._flight.abandoned(now):
            if now < self._not_before:
                until = self._not_before
            elif connection := self._target():
                self._start(connection, now)
                return math.inf

        if any(self._plan.blocks or not attempt.connection.member.left for attempt in self._open):
            return until
        self._flight.troubled("stuck" if self._open else "no_leader", now)
        limit, failure = self._flight.limit()
        if now >= limit:
            verdict = self._verdict
            overloaded = (
                failure is outcomes.NO_MEMBER and verdict and not verdict.stale_view and until < math.inf
            )
            raise RpcError(self._last_refusal() if overloaded else failure)
        return min(until, limit)

    def _stuck_at(self, attempt: _Attempt[Reply], now: float) -> float:
        if attempt.connection.member.left:
            return now
        # A new term can lose a proposal without a word. It never loses a read.
        if self._plan.route is Route.LEADER and self._context.members.cluster.term > attempt.term:
            attempt.overdue_at = min(attempt.overdue_at, now + _NEW_TERM_SECONDS)
        return attempt.overdue_at

    def _target(self) -> MemberLinks | None:
        members = self._context.members
        connection = members.route(self._plan.route)
        if self._open and (
            len(self._open) >= _MAX_OPEN
            or any(a.connection is connection and a.term == members.cluster.term for a in self._open)
        ):
            return None
        return connection

    def _start(self, connection: MemberLinks, now: float) -> None:
        context, flight = self._context, self._flight
        cluster = context.members.cluster
        if self._last is not None:
            self._account_for_retry(self._last, connection, now)
        metadata = connection.metadata_for(flight.caller, needs_leader=self._plan.needs_leader)
        sending = self._send(connection, flight.method.path, self._request, metadata, flight.timeout(now))
        task = asyncio.ensure_future(sending)
        task.add_done_callback(flight.wake)
        self._last = _Attempt(task, connection, cluster.term, connection.member is cluster.leader, now)
        self._open.append(self._last)
        self.ledger.sent()

    def _account_for_retry(self, last: _Attempt[Reply], connection: MemberLinks, now: float) -> None:
        context, name = self._context, self._flight.method.name
        verdict = self._verdict if last.task.done() else None
        moved = connection is not last.connection or context.members.cluster.term != last.term
        if not (moved or (verdict and verdict.stale_view) or context.budget.withdraw(now)):
            context.emit(BudgetExhausted(name))
            raise RpcError(self._last_refusal())
        reason = verdict.reason if verdict else "stuck"
        self._flight.troubled(reason, now)
        context.emit(Retried(name, reason, connection.member.endpoint))

    def _last_refusal(self) -> Failure:
        failure = self.last_failure
        # Clients take these two codes for their own deadline or cancellation.
        if failure is None or failure.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED):
            return outcomes.OUTCOME_UNKNOWN
        return failure


async def forward(flight: Flight, plan: Plan, request: bytes) -> bytes:
    """A unary call under the default rules."""
    attempts = Attempts(flight, plan, request, send_unary)
    ledger = attempts.ledger
    try:
        return await attempts.run()
    finally:
        if flight.trouble and not plan.blocks and (ledger.overlapped or ledger.in_doubt):
            if ledger.in_doubt and not ledger.applied:
                resolution = Resolution.UNRESOLVED
            else:
                resolution = Resolution.APPLIED if ledger.applied else Resolution.NOT_APPLIED
            flight.context.emit(WriteDoubted(flight.method.name, resolution))
