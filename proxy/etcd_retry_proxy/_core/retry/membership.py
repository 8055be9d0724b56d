"""Membership changes: one at a time, held through refusals that pass, and resolved from the member list.

A round lists the members, and then sends the change if it may. Each event returns the next step.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.delivery import Hold, World
from etcd_retry_proxy._core.retry.steps import Fail
from etcd_retry_proxy._core.rpc import Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb

CHANGES: Final = (methods.MEMBER_ADD, methods.MEMBER_PROMOTE, methods.MEMBER_REMOVE, methods.MEMBER_UPDATE)

_CHANGE: Final = replace(methods.WRITE, settled_elsewhere=True)
# The check is for etcd 3.4, which has no linearizable list.
_LIST: Final = replace(methods.REPEATABLE, check=True)
_LINEARIZABLE: Final = pb.MemberListRequest(linearizable=True).SerializeToString()


@dataclass(frozen=True, slots=True)
class TakeTurn:
    """Wait until no other change of this process is under way: `turn_came`, or `turn_missed` at `until`."""

    until: float


@dataclass(frozen=True, slots=True)
class Ask:
    """Deliver a request by the usual rules. Its end is `answered` or `failed`."""

    method: methods.Method
    plan: methods.Plan
    request: bytes
    attempt_seconds: float | None = None
    """Each attempt's own time limit."""


@dataclass(frozen=True, slots=True)
class FollowUp:
    """Make a linearizable read on this member's connection for calls, and call `followed_up`."""

    member: Member
    seconds: float


@dataclass(frozen=True, slots=True)
class Pause:
    """Let the next change go, so that a waiting add never blocks the promotion that frees it. Then `woke`."""

    until: float


Step = TakeTurn | Ask | FollowUp | Pause | Reply | Failure


class _Awaits(Enum):
    LIST = auto()
    CHANGE = auto()
    LIST_OF_LEARNERS = auto()
    LIST_AFTER_REFUSAL = auto()


@dataclass(frozen=True, slots=True)
class Change:
    """Only a MemberUpdate is never repeated, and never looked for in the lists."""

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
    """One caller's change."""

    def __init__(
        self, world: World, change: Change, deadline: float | None, stats: records.CallEnded
    ) -> None:
        self._world, self._timing = world, world.cluster.timing
        self._change = change
        self._deadline = deadline or math.inf
        self._stats = stats
        self._awaits = _Awaits.LIST
        self._give_up_at = math.inf
        self._hold: Hold | None = None
        self._seconds = self._timing.first_join_attempt
        self._in_doubt = False
        """Some copy may have applied, or still may."""
        self._listed: pb.MemberListResponse | None = None
        """As this round began. None if the caller may not list the members."""
        self._before_doubt: pb.MemberListResponse | None = None
        self._may_send = True
        self._refusal: Failure | None = None
        self._learner_limit = math.inf
        self._why_again = ""

    # Events

    def begin(self, join_window: float, now: float) -> Step:
        self._give_up_at = min(now + (join_window or math.inf), self._deadline - self._timing.join_answer)
        return TakeTurn(math.inf if self._change.method is methods.MEMBER_UPDATE else self._deadline)

    def turn_came(self) -> Step:
        if self._change.method is not methods.MEMBER_UPDATE:
            return self._list(_Awaits.LIST)
        self._awaits = _Awaits.CHANGE
        return Ask(self._change.method, methods.WRITE, self._change.request, self._timing.member_update)

    def turn_missed(self) -> Step:
        return self._fail(self._refusal or outcomes.OUTCOME_UNKNOWN)

    def answered(self, reply: bytes, now: float) -> Step:
        if self._awaits is _Awaits.CHANGE:
            return Reply(reply)
        return self._saw(pb.MemberListResponse.FromString(reply), now)

    def failed(self, end: Fail, now: float) -> Step:
        if self._change.method is methods.MEMBER_UPDATE:
            return end.failure
        if self._awaits is _Awaits.CHANGE:
            return self._lost(end, now) if end.in_doubt else self._refused(end.failure, now)
        may_not_list = outcomes.verdict_of(end.failure) is outcomes.ANSWER
        return self._saw(None, now) if may_not_list else self._fail(end.failure)

    def followed_up(self, passed: bool, now: float) -> Step:
        self._may_send = passed
        return self._pause(now)

    def woke(self, now: float) -> Step:
        self._release(now)
        if now >= self._give_up_at - self._timing.join_poll / 2:
            return self.turn_missed()
        return TakeTurn(self._give_up_at if self._refusal else self._deadline)

    def ended(self, *, was_made: bool, now: float) -> None:
        """It was answered or cancelled, and nothing more will be asked of it."""
        self._release(now)
        if self._in_doubt:
            resolution = records.Resolution.APPLIED if was_made else records.Resolution.UNRESOLVED
            self._world.emit(records.WriteDoubted(self._change.method.name, resolution))

    # Steps

    def _list(self, awaits: _Awaits) -> Step:
        self._awaits = awaits
        return Ask(methods.MEMBER_LIST, _LIST, _LINEARIZABLE)

    def _saw(self, listed: pb.MemberListResponse | None, now: float) -> Step:
        if self._awaits is _Awaits.LIST_OF_LEARNERS:
            self._learner_limit = max(1, _learners(self._listed), _learners(listed))
            return self._pause(now)
        before = self._before_doubt
        if before is not None and listed is not None and (made := self._change.reply_if_made(before, listed)):
            return Reply(made)
        if self._awaits is _Awaits.LIST_AFTER_REFUSAL:
            return outcomes.OUTCOME_UNKNOWN
        # etcd counts learners only once the change is in its log, so each try would cost a raft entry.
        if not self._may_send or _learners(listed) >= self._learner_limit:
            return self._pause(now)
        if self._why_again:
            self._world.emit(records.Retried(self._change.method.name, self._why_again, ""))
        self._awaits, self._listed = _Awaits.CHANGE, listed
        return Ask(self._change.method, _CHANGE, self._change.request, self._seconds)

    def _lost(self, end: Fail, now: float) -> Step:
        self._in_doubt = True
        if self._listed is None or not outcomes.verdict_of(end.failure).retryable:
            return outcomes.OUTCOME_UNKNOWN
        self._why_again = outcomes.reason_of(end.cause or end.failure)
        self._before_doubt = self._before_doubt or self._listed
        self._seconds *= 2
        if not self._change.repeatable:
            # A copy that timed out is past etcd's door once a later call on its connection has passed. Then
            # raft has dropped it or has it in the log, ahead of the next copy, which etcd would refuse for
            # its peer URLs. A copy that is still on its way could bring the member back after its removal.
            timed_out = end.cause is not None and outcomes.is_timeout(end.cause)
            self._may_send = False
            # Behind a balancer, the later call could take another path.
            if timed_out and end.member is not None and not end.member.behind_balancer:
                return FollowUp(end.member, self._seconds)
        return self._pause(now)

    def _refused(self, failure: Failure, now: float) -> Step:
        if self._change.waits_its_turn and failure.message in outcomes.JOIN_REFUSALS:
            self._refusal, self._why_again = failure, outcomes.JOIN_REFUSALS[failure.message]
            self._stats.trouble = self._stats.trouble or self._why_again
            if failure.message == outcomes.TOO_MANY_LEARNERS and self._listed is not None:
                return self._list(_Awaits.LIST_OF_LEARNERS)
            return self._pause(now)
        # "Already exists" may be the work of our own earlier copy.
        return self._list(_Awaits.LIST_AFTER_REFUSAL) if self._in_doubt else failure

    def _pause(self, now: float) -> Step:
        if not self._may_send:
            self._give_up_at = min(self._give_up_at, now + self._world.patience.retry_window)
        self._hold = self._world.hold(len(self._change.request), self._stats, now)
        if self._hold is None:
            return self._fail(outcomes.HOLD_FULL)
        return Pause(min(now + self._timing.join_poll, self._give_up_at))

    def _release(self, now: float) -> None:
        if self._hold is not None:
            self._hold.release(now)
            self._hold = None

    def _fail(self, failure: Failure) -> Failure:
        """Unknown is sticky here too: no refusal is true once a copy may have applied."""
        return outcomes.OUTCOME_UNKNOWN if self._in_doubt else failure


def _learners(listed: pb.MemberListResponse | None) -> int:
    return 0 if listed is None else sum(member.is_learner for member in listed.members)
