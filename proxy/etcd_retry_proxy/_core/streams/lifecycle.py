"""When a Watch or LeaseKeepAlive stream attaches to a member, moves, backs off and gives up.

    WAITING   has no member. It attaches as soon as one is usable.
    ATTACHED  has an upstream stream. A failure, an unfit member, a new leader or a restore makes it wait.
    REFUSED   is attached, and a create was refused for its token. The members are asked about the token.
    LEAVING   is attached to a slow or ejected member, and asks the others whether they could resume it.
    SHUT_OUT  has had its whole stream refused for its token. The members are asked about the token.
    ENDED     follows any other: a cancel, a deadline, no leader, or an error that is etcd's answer.

Events come in as method calls. Out go `actions`, the messages that `state` queues, and `wake_at`.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.member import Member, State
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.order import StartLimit
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.budget import backoff_seconds
from etcd_retry_proxy._core.retry.delivery import World
from etcd_retry_proxy._core.retry.methods import Route, Safety
from etcd_retry_proxy._core.retry.outcomes import Verdict
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, Origin
from etcd_retry_proxy._core.streams.base import (
    QuorumIsBack,
    ResumeRefused,
    StaleMember,
    StreamState,
    WrongCluster,
)
from etcd_retry_proxy._core.streams.tokens import TokenSearch, is_usable
from etcd_retry_proxy._wire import etcd_pb2 as pb

_TICK_SECONDS: Final = 3.0
_FIRST_IMPATIENT_SECONDS: Final = 0.01
_PAUSE_SECONDS: Final = 1.0
"""A timer this late means that the process was not running."""
_DEADLINE_SLACK_SECONDS: Final = 0.05
"""Lets the caller's own timer fire first, so that it sees what a direct stream would show it."""
_TOKEN_CHECK_SECONDS: Final = 2.0
_LEAVE_SLOW_SECONDS: Final = 60.0
_LEAVE_EJECTED_SECONDS: Final = 1.0
"""The pauses before a stream that no other member could resume asks again."""
_STAY_SECONDS: Final = 30.0
"""After this long an ejected member is not expected back, and an error is better than a silent watch."""
_ELECTION_SECONDS: Final = 3.0
_QUICK_FAILURES: Final = 5

# Requests are read ahead so that those which arrive together can share a quorum read.
_MAX_UNREAD: Final = 512
_MAX_UNREAD_BYTES: Final = 64 << 10

_NOT_OUR_HISTORY: Final = frozenset((State.DIVERGED, State.FOREIGN, State.SPLIT))
_UNREADABLE: Final = Failure(
    Code.INTERNAL, "grpc: error unmarshalling request", Origin.PROXY, reason="answer"
)
WRONG_CLUSTER: Final = replace(outcomes.CONNECTION_LOST, reason="wrong_cluster", stale_view=True)


class Phase(Enum):
    WAITING = auto()
    ATTACHED = auto()
    REFUSED = auto()
    LEAVING = auto()
    SHUT_OUT = auto()
    ENDED = auto()


@dataclass(frozen=True, slots=True)
class Open:
    """Open an upstream stream."""

    member: Member
    why_moved: str
    """Empty for the first one."""
    needs_leader: bool
    """A watch does without, or its member would end it in a long election, when it might not be resumable."""


@dataclass(frozen=True, slots=True)
class Close:
    """Cancel the upstream stream, and any read that this stream waits for."""


@dataclass(frozen=True, slots=True)
class AwaitRead:
    """Call `member_is_fresh` once a quorum read that began after this arrival has passed on the member."""

    arrival: int


@dataclass(frozen=True, slots=True)
class CheckToken:
    """Make a read with the caller's metadata, and call `token_checked`."""

    member: Member
    seconds: float
    request: bytes | None = None
    """None for a quorum read."""


@dataclass(frozen=True, slots=True)
class ReportFailure:
    member: Member
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class ReportStale:
    member: Member


@dataclass(frozen=True, slots=True)
class End:
    failure: Failure | None


Action = Open | Close | AwaitRead | CheckToken | ReportFailure | ReportStale | End


def pause_after(failures: int, chance: float) -> float:
    return backoff_seconds(failures, failover=failures < _QUICK_FAILURES, chance=chance)


class Lifecycle:
    """One client stream. It reads `cluster` and never writes it."""

    def __init__(self, state: StreamState, world: World, route: Route, caller: Caller, now: float) -> None:
        self.state = state
        self.phase = Phase.WAITING
        self.actions: deque[Action] = deque()
        self._cluster, self._route, self._chance = world.cluster, route, world.chance
        self._order = world.order
        self._epoch = world.cluster.epoch
        self._deadline = math.inf if caller.deadline is None else caller.deadline + _DEADLINE_SLACK_SECONDS
        self._requires_leader = HAS_LEADER in caller.metadata or route is Route.LEADER
        self._window = math.inf if self._requires_leader else _ELECTION_SECONDS
        """How long members may say that they have no leader, before the stream ends or does without."""
        if HAS_LEADER in caller.metadata:
            self._window = world.retry_window or math.inf
        self._leaderless_since = math.inf
        self._no_quorum = False

        self._member: Member | None = None
        self._routed_to: Member | None = None
        """Where the route led when the stream attached. It attaches elsewhere only for its token."""
        self._served_by: Member | None = None
        """Who sent the latest response."""
        self._why_moved = ""
        self._failures = 0
        self._failed_on: tuple[Member | None, int] = (None, 0)
        """The route and the term at the latest failure. The pause holds only while both stay."""
        self._not_before = -math.inf

        self._unread: deque[tuple[bytes, int, StartLimit | None]] = deque()
        self._unread_bytes = 0
        self._half_closed = False
        self._arrival = 0
        """That of the latest request that `state` has taken."""
        self._awaits_read = False

        self._asked_to_leave_at = -math.inf
        self._successors: deque[Member] = deque()
        """While LEAVING: the member that is being asked, and those to ask after it."""
        self._search: TokenSearch | None = None
        self._if_shut_out = outcomes.REOPEN
        self._accepts_token: Member | None = None
        """The member that a search found. If it refuses too, that is the answer."""

        self._tick_seconds = _TICK_SECONDS
        self.tick_at = now + _TICK_SECONDS
        """Of what a response changes, only this can bring `wake_at` forward."""
        self._attach(now)

    @property
    def wake_at(self) -> float:
        """When to call `timer_fired`."""
        at = min(self.tick_at, self._deadline)
        if not self._no_quorum:
            at = min(at, self._leaderless_since + self._window)
        if self.phase is Phase.WAITING and self._not_before > -math.inf:
            return min(at, self._not_before)
        return at

    @property
    def reads_client(self) -> bool:
        return len(self._unread) < _MAX_UNREAD and self._unread_bytes < _MAX_UNREAD_BYTES

    # The client

    def from_client(self, request: bytes, arrival: int, now: float) -> None:
        try:
            limit = self._order.watch_asked() if self.state.starts_now(request) else None
        except DecodeError:
            limit = None  # It ends the stream when its turn comes.
        self._unread.append((request, arrival, limit))
        self._unread_bytes += len(request)
        self.go_on(now)

    def client_half_closed(self, now: float) -> None:
        self._half_closed = True
        self.go_on(now)

    def end(self, failure: Failure | None) -> None:
        if self.phase is not Phase.ENDED:
            self._detach("")
            self.phase = Phase.ENDED
            self._unread.clear()
            self.actions.append(End(failure))

    def go_on(self, now: float) -> None:
        """Take the client's requests while there is room. Call it when `state.to_member` has shrunk."""
        state, unread = self.state, self._unread
        while unread and state.accepting:
            request, self._arrival, limit = unread.popleft()
            self._unread_bytes -= len(request)
            try:
                state.from_client(request, self._cluster.revision, limit)
            except DecodeError:
                self.end(_UNREADABLE)
                return
            if state.impatient:
                self._tick_in(_FIRST_IMPATIENT_SECONDS, now)
        if self._half_closed and not unread:
            state.half_closed = True
            if state.finished:
                self.end(None)
        while self._no_quorum and state.wants_fresh_member:
            self._awaits_read = False
            state.member_is_fresh(self._cluster.revision, quorum=False)
        if not self._awaits_read and state.wants_fresh_member:
            self._awaits_read = True
            self.actions.append(AwaitRead(self._arrival))

    # The member

    def from_member(self, response: bytes, now: float) -> pb.Header | None:
        """Returns the response's header, if it is one to learn from."""
        member, state = self._member, self.state
        assert member is not None
        if member.state in _NOT_OUR_HISTORY:
            self._move(member.state, now)
            return None
        try:
            header = state.take_response(response)
        except WrongCluster:
            self._back_off(WRONG_CLUSTER.reason, ReportFailure(member, WRONG_CLUSTER), now)
            return None
        except StaleMember:
            self._back_off("stale", ReportStale(member), now)
            return None
        except QuorumIsBack:
            self._move("quorum_back", now)
            return None
        except ResumeRefused:
            # The client can log in again; we cannot.
            self._shut_out(member, outcomes.REOPEN, now)
            return None
        self._failures, self._served_by = 0, member
        if state.refused and self.phase is Phase.ATTACHED:
            self._refused(member, now)
        if self._accepts_token is not None and state.admitted:
            self._accepts_token = None
        if self._unread or self._half_closed:
            self.go_on(now)
        return header

    def upstream_ended(self, failure: Failure | None, now: float) -> None:
        member = self._member
        assert member is not None
        if failure is None:
            self._back_off("stream_ended", None, now)
        elif failure.message in outcomes.TOKEN_ERRORS:
            # Only a simple token can be good where the stream was and bad where the proxy has taken it.
            our_doing = failure.message == outcomes.INVALID_TOKEN and self._served_by not in (None, member)
            self._shut_out(member, outcomes.REOPEN if our_doing else failure, now)
        elif (verdict := outcomes.verdict_of(failure, Safety.REPEATABLE)).passes:
            self._back_off(verdict.reason, ReportFailure(member, verdict), now)
        else:
            self.end(failure)

    def member_is_fresh(self, revision: int, now: float) -> None:
        if self._awaits_read:
            self._awaits_read = False
            self.state.member_is_fresh(revision)
            self.go_on(now)

    # The cluster, and time

    def cluster_changed(self, now: float) -> None:
        member, cluster = self._member, self._cluster
        if self.phase is Phase.ENDED:
            return
        self._leaderless_since = min(self._leaderless_since, now) if self._is_leaderless(now) else math.inf
        self._no_quorum = now >= self._leaderless_since + self._window
        if self._no_quorum and self._requires_leader:
            self.end(outcomes.NO_MEMBER)
        elif cluster.epoch is not self._epoch:
            self._epoch = cluster.epoch
            self._wait("restore")
            self.state.history_changed(cluster.epoch)
        elif member is not None and (reason := self._reason_to_leave(member)):
            self._wait(reason)
        elif member is not None and self._route is not Route.LEADER:
            self._try_to_leave(member, now)
        if self.phase is Phase.WAITING:
            self._attach(now)
        elif self._no_quorum:
            self.go_on(now)

    @property
    def _routed(self) -> Member | None:
        return self._cluster.routes[Route.BACKUP if self._no_quorum else self._route]

    def _is_leaderless(self, now: float) -> bool:
        """Whether members say so. While none answers, a direct client waits too."""
        return not self._cluster.serving and any(
            (
                member.state is State.NO_LEADER
                or (member.state is State.STALLED and member.report.leader_id == 0)
            )
            and member.liveness.waited(Probe.STATUS, now) < self._cluster.timing.stall
            for member in self._cluster.members
        )

    def _reason_to_leave(self, member: Member) -> str:
        if member.state is State.DOWN or member.state in _NOT_OUR_HISTORY:
            return member.state
        if member.ejected and self._route is Route.LEADER:
            return member.state
        routed = self._cluster.routes[self._route]
        if routed is member:
            self._routed_to = member
        elif self._route is Route.LEADER and routed not in (None, self._routed_to):
            # A follower's forward to a dead leader would hold a renewal for 7 s.
            return "leader_changed"
        return ""

    def _try_to_leave(self, member: Member, now: float) -> None:
        """Make before break: a watch outlives its token and a compaction only where it is.

        It never moves back, so it does not flap with its member.
        """
        routed = self._routed
        if routed is None or not self._is_better(routed, member):
            return
        pause = _LEAVE_EJECTED_SECONDS if member.ejected else _LEAVE_SLOW_SECONDS
        if member.standing.ejected_at is not None and now - member.standing.ejected_at >= _STAY_SECONDS:
            self._wait(member.state)
        elif self.phase is Phase.ATTACHED and now - self._asked_to_leave_at >= pause:
            self.phase, self._asked_to_leave_at = Phase.LEAVING, now
            self._successors = deque([routed, *(m for m in self._cluster.serving if m is not routed)])
            self._ask_successor(now)

    def _is_better(self, other: Member, member: Member) -> bool:
        if member.ejected:
            return other is not member and (is_usable(other) or other is self._routed)
        return member.state is State.SLOW and other.state is State.SERVING

    def _ask_successor(self, now: float) -> None:
        member, successors = self._member, self._successors
        assert member is not None
        while successors and not self._is_better(successors[0], member):
            successors.popleft()
        if not successors:
            self.phase = Phase.ATTACHED
            if self.state.refused:
                self._refused(member, now)
        elif trial := self.state.trial_read():
            self.actions.append(CheckToken(successors[0], _TOKEN_CHECK_SECONDS, trial))
        else:
            self._move(member.state, now)

    def _successor_answered(self, failure: Failure | None, now: float) -> None:
        member, successor = self._member, self._successors.popleft()
        assert member is not None
        if (failure is None or failure.message == outcomes.FUTURE_REVISION) and self._is_better(
            successor, member
        ):
            self._accepts_token = successor
            self._move(member.state, now)
        else:
            self._ask_successor(now)

    def compacting(self, revision: int, now: float) -> None:
        """A Compact up to this revision is about to be sent."""
        self.state.compacting(revision)
        if self.state.impatient:
            self._tick_in(_FIRST_IMPATIENT_SECONDS, now)

    def timer_fired(self, now: float) -> None:
        if now - self.wake_at > _PAUSE_SECONDS:
            self._leaderless_since = math.inf  # No probe could have found a leader meanwhile.
        if now >= self._deadline:
            self.end(outcomes.DEADLINE_PASSED)
        elif now >= self.tick_at:
            self._tick(now)
        self.cluster_changed(now)

    def _tick(self, now: float) -> None:
        if self.phase is Phase.ATTACHED:
            self._failures = 0
        self.state.tick(self._cluster.revision)
        soon = min(2 * self._tick_seconds, _TICK_SECONDS)
        self._tick_in(soon if self.state.impatient else _TICK_SECONDS, now)

    def _tick_in(self, seconds: float, now: float) -> None:
        self._tick_seconds, self.tick_at = seconds, now + seconds

    # Attaching and leaving

    def _attach(self, now: float) -> None:
        """From WAITING: attach if the pause is over and a member is usable."""
        if now >= self._not_before or self._failed_on != (self._routed, self._cluster.term):
            self._not_before = -math.inf
            self._routed_to = self._routed
            if self._accepts_token is not None and not is_usable(self._accepts_token):
                self._accepts_token = None
            if member := self._accepts_token or self._routed_to:
                self.phase, self._member = Phase.ATTACHED, member
                self.actions.append(Open(member, self._why_moved, self._route is Route.LEADER))
                report = member.report
                version = versions.FIRST_TO_HIDE_STATUS if report.leader_id is None else report.version
                self.state.attach(version, report.cluster_id)
                if self.state.impatient:
                    self._tick_in(_FIRST_IMPATIENT_SECONDS, now)
        self.go_on(now)

    def _detach(self, reason: str) -> None:
        """Leave the upstream stream at once, even while the client is not reading."""
        if self.phase is not Phase.WAITING:
            self.actions.append(Close())
        if self._member is not None:
            self._why_moved = reason
            self.state.detach()
        self._member = self._search = None
        self._awaits_read, self._asked_to_leave_at = False, -math.inf

    def _wait(self, reason: str) -> None:
        if self.phase is not Phase.WAITING:
            self._detach(reason)
            self.phase = Phase.WAITING

    def _move(self, reason: str, now: float) -> None:
        self._wait(reason)
        self._attach(now)

    def _back_off(self, reason: str, report: Action | None, now: float) -> None:
        self._wait(reason)
        self._failures += 1
        self._failed_on = (self._routed, self._cluster.term)
        self._not_before = now + pause_after(self._failures, self._chance())
        self._accepts_token = None
        if report is not None:
            self.actions.append(report)
        self.go_on(now)

    # A refused token

    def _refused(self, member: Member, now: float) -> None:
        if member is self._accepts_token:
            self.state.pass_refusal()
        else:
            self.phase, self._search = Phase.REFUSED, TokenSearch(member, self._cluster.serving)
            self._ask_next(now)

    def _shut_out(self, member: Member, failure: Failure, now: float) -> None:
        if member is self._accepts_token:
            self.end(failure)
            return
        self._detach("token_refused")
        self.phase, self._search = Phase.SHUT_OUT, TokenSearch(member, self._cluster.serving)
        self._if_shut_out = failure
        self._ask_next(now)

    def _ask_next(self, now: float) -> None:
        assert self._search is not None
        if member := self._search.asking:
            self.actions.append(CheckToken(member, _TOKEN_CHECK_SECONDS))
        elif self.phase is Phase.SHUT_OUT:
            self.end(self._if_shut_out)
        else:
            self.phase, self._search = Phase.ATTACHED, None
            self.state.pass_refusal()
            self.go_on(now)

    def token_checked(self, failure: Failure | None, now: float) -> None:
        if self.phase is Phase.LEAVING:
            self._successor_answered(failure, now)
            return
        assert self._search is not None
        self._accepts_token = self._search.accepted_by(failure)
        if self._accepts_token is None:
            self._ask_next(now)
        elif self._accepts_token is self._member:
            self.phase, self._search = Phase.ATTACHED, None
            self.state.ask_again()
        else:
            self._move("token_refused", now)
