"""Membership changes: one at a time, held through refusals that pass, and resolved from the member list.

`Join.steps` yields what to do, and is sent what came of it.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Final, TypeVar

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb

CHANGES: Final = (methods.MEMBER_ADD, methods.MEMBER_PROMOTE, methods.MEMBER_REMOVE, methods.MEMBER_UPDATE)

_POLL_SECONDS: Final = 0.25
# etcd has no timeout of its own here, and raft drops a change that overlaps another without a word.
_FIRST_ATTEMPT_SECONDS: Final = 2.0
_UPDATE_SECONDS: Final = 15.0
# Leaves time for etcd's refusal to reach the caller before its deadline.
_ANSWER_SECONDS: Final = 0.3
_CHANGE: Final = replace(methods.WRITE, settled_elsewhere=True)
# The check is for etcd 3.4, which has no linearizable list.
_LIST: Final = replace(methods.REPEATABLE, check=True)
_LINEARIZABLE: Final = pb.MemberListRequest(linearizable=True).SerializeToString()


@dataclass(frozen=True, slots=True)
class TakeTurn:
    """Wait until no other change of this process is under way. Fails if that is not so by `until`."""

    until: float


@dataclass(frozen=True, slots=True)
class Ask:
    """Deliver a request by the usual rules. With `attempt_seconds`, each attempt has that deadline."""

    method: methods.Method
    plan: methods.Plan
    request: bytes
    attempt_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class FollowUp:
    """Make a linearizable read on this member's connection for calls. Fails if that has gone."""

    member: Member
    seconds: float


@dataclass(frozen=True, slots=True)
class EndTurn:
    """Let the next change go, so that a waiting add never blocks the promotion that frees it."""


@dataclass(frozen=True, slots=True)
class Pause:
    """Wait as a held call. Fails if there is no room for one."""

    until: float


@dataclass(frozen=True, slots=True)
class Result:
    now: float
    reply: bytes = b""
    failure: Failure | None = None
    in_doubt: bool = False
    """The verdict of the request's ledger."""
    cause: Failure | None = None
    member: Member | None = None
    """How its last attempt ended, and where."""


Step = TakeTurn | Ask | FollowUp | EndTurn | Pause
_T = TypeVar("_T")
_Steps = Generator[Step, Result, _T]


@dataclass(frozen=True, slots=True)
class Change:
    """A MemberAdd, MemberPromote or MemberRemove."""

    method: methods.Method
    request: bytes

    @property
    def waits_its_turn(self) -> bool:
        return self.method is not methods.MEMBER_REMOVE

    @property
    def repeatable(self) -> bool:
        """Member IDs are never reused, so a late promote or remove cannot act twice. A late add could."""
        return self.method is not methods.MEMBER_ADD

    def reply_if_made(self, before: pb.MemberListResponse, after: pb.MemberListResponse) -> bytes | None:
        """The reply to the change, if the lists show it. That they do not proves nothing."""
        if before.header.cluster_id != after.header.cluster_id:
            return None
        was, now = self._subject(before), self._subject(after)
        if self.method is methods.MEMBER_ADD:
            if now is None or any(member.id == now.id for member in before.members):
                return None
            if now.is_learner and not pb.MemberAddRequest.FromString(self.request).is_learner:
                return None  # A voter never becomes a learner, so this is another caller's.
            return pb.MemberAddResponse(
                header=after.header, member=now, members=after.members
            ).SerializeToString()
        if self.method is methods.MEMBER_PROMOTE:
            made = was is not None and was.is_learner and now is not None and not now.is_learner
        else:
            made = was is not None and now is None
        return after.SerializeToString() if made else None

    def _subject(self, listed: pb.MemberListResponse) -> pb.Member | None:
        if self.method is methods.MEMBER_ADD:
            urls = {url.strip().lower() for url in pb.MemberAddRequest.FromString(self.request).peer_urls}
            return next((m for m in listed.members if {url.lower() for url in m.peer_urls} == urls), None)
        member_id = pb.MemberRequest.FromString(self.request).id
        return next((member for member in listed.members if member.id == member_id), None)


class Join:
    """One caller's change. `steps` returns the reply, or raises `RpcError`."""

    def __init__(self, change: Change, stats: records.CallEnded, emit: records.Emit) -> None:
        self._change = change
        self._stats = stats
        self._emit = emit
        self._seconds = _FIRST_ATTEMPT_SECONDS
        self.in_doubt = False
        """Some copy may have applied, or still may."""
        self._before_doubt: pb.MemberListResponse | None = None
        self._may_send = True
        self._refusal: Failure | None = None
        self._learner_limit = math.inf
        self._why_again = ""

    def steps(
        self, now: float, deadline: float | None, join_window: float, retry_window: float
    ) -> _Steps[bytes]:
        if self._change.method is methods.MEMBER_UPDATE:
            yield TakeTurn(math.inf)
            result = yield Ask(self._change.method, methods.WRITE, self._change.request, _UPDATE_SECONDS)
            if result.failure:
                raise RpcError(result.failure)
            return result.reply
        give_up_at = min(now + (join_window or math.inf), (deadline or math.inf) - _ANSWER_SECONDS)
        try:
            while not (yield TakeTurn(give_up_at if self._refusal else deadline or math.inf)).failure:
                if (reply := (yield from self._round())) is not None:
                    return reply
                now = (yield EndTurn()).now
                if not self._may_send:
                    give_up_at = min(give_up_at, now + (retry_window or math.inf))
                paused = yield Pause(min(now + _POLL_SECONDS, give_up_at))
                if paused.failure:
                    raise RpcError(paused.failure)
                if paused.now >= give_up_at - _POLL_SECONDS / 2:
                    break
            raise RpcError(self._refusal or outcomes.OUTCOME_UNKNOWN)
        except RpcError as error:
            # Unknown is sticky here too: no refusal is true once a copy may have applied.
            raise RpcError(outcomes.OUTCOME_UNKNOWN if self.in_doubt else error.failure) from None

    def _round(self) -> _Steps[bytes | None]:
        listed = yield from self._list()
        if made := self._reply_if_made(listed):
            return made
        # etcd counts learners only once the change is in its log, so each try would cost a raft entry.
        if not self._may_send or (listed is not None and _learners(listed) >= self._learner_limit):
            return None
        if self._why_again:
            self._emit(records.Retried(self._change.method.name, self._why_again, ""))
        result = yield Ask(self._change.method, _CHANGE, self._change.request, self._seconds)
        if result.failure is None:
            return result.reply
        if result.in_doubt:
            yield from self._lost(result.failure, result, listed)
            return None
        return (yield from self._refused(result.failure, listed))

    def _lost(self, failure: Failure, result: Result, listed: pb.MemberListResponse | None) -> _Steps[None]:
        self.in_doubt, cause, member = True, result.cause, result.member
        if listed is None or not outcomes.verdict_of(failure).retryable:
            raise RpcError(failure)
        self._why_again = outcomes.reason_of(cause or failure)
        self._before_doubt = self._before_doubt or listed
        self._seconds *= 2
        if not self._change.repeatable:
            # A copy that timed out is past etcd's door once a later call on its connection has passed. Then
            # raft has dropped it or has it in the log, ahead of the next copy, which etcd would refuse for
            # its peer URLs. A copy that is still on its way could bring the member back after its removal.
            timed_out = cause is not None and cause.code is Code.DEADLINE_EXCEEDED
            self._may_send = False
            # Behind a balancer, the later call could take another path.
            if timed_out and member is not None and not member.behind_balancer:
                self._may_send = (yield FollowUp(member, self._seconds)).failure is None

    def _refused(self, failure: Failure, listed: pb.MemberListResponse | None) -> _Steps[bytes | None]:
        if self._change.waits_its_turn and failure.message in outcomes.JOIN_REFUSALS:
            self._refusal, self._why_again = failure, outcomes.JOIN_REFUSALS[failure.message]
            self._stats.trouble = self._stats.trouble or self._why_again
            if failure.message == outcomes.TOO_MANY_LEARNERS and listed is not None:
                now_listed = (yield from self._list()) or listed
                self._learner_limit = max(1, _learners(listed), _learners(now_listed))
            return None
        # "Already exists" may be the work of our own earlier copy.
        if self.in_doubt and (made := self._reply_if_made((yield from self._list()))):
            return made
        raise RpcError(failure)

    def _reply_if_made(self, listed: pb.MemberListResponse | None) -> bytes | None:
        if self._before_doubt is None or listed is None:
            return None
        return self._change.reply_if_made(self._before_doubt, listed)

    def _list(self) -> _Steps[pb.MemberListResponse | None]:
        """The current members, or None if the caller may not list them."""
        result = yield Ask(methods.MEMBER_LIST, _LIST, _LINEARIZABLE)
        if result.failure is None:
            return pb.MemberListResponse.FromString(result.reply)
        if outcomes.verdict_of(result.failure) is outcomes.ANSWER:
            return None
        raise RpcError(result.failure)


def _learners(listed: pb.MemberListResponse) -> int:
    return sum(member.is_learner for member in listed.members)
