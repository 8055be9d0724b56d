"""When a Watch or LeaseKeepAlive stream attaches to a member, moves, backs off and gives up.

A stream with no member attaches as soon as one is usable. It leaves at once when its upstream stream fails,
its member is gone or holds another history, or renewals have a new leader. In three cases it searches first:

- Its member is slow or ejected. It moves to one that could resume it, or else stays.
- A create was refused for its token. It moves to a member that knows the token, or passes the refusal on.
- The whole stream was refused for its token. It goes to a member that knows the token, or ends.
"""

import itertools
import math
from collections import deque
from dataclasses import replace
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.precedence import USABLE
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.cluster.view import Route, View
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.order import StartLimit
from etcd_retry_proxy._core.records import StreamResumed
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.delivery import World
from etcd_retry_proxy._core.retry.methods import WATCH, Method
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.streams import base, steps
from etcd_retry_proxy._core.streams.keepalive import KeepAliveState
from etcd_retry_proxy._core.streams.search import Search
from etcd_retry_proxy._core.streams.steps import Step
from etcd_retry_proxy._core.streams.watch import WatchState

_QUICK_FAILURES: Final = 5
# Requests are read ahead so that those which arrive together can share a quorum read.
_MAX_UNREAD: Final = 512
_MAX_UNREAD_BYTES: Final = 64 << 10

WRONG_CLUSTER: Final = replace(outcomes.CONNECTION_LOST, reason="wrong_cluster", stale_view=True)
# The view may not show yet that the member is dead, so no stream goes there until it has passed a probe.
_MEMBER_LOST: Final = replace(outcomes.CONNECTION_LOST, stale_view=True)


class Shared:
    """What all streams share."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.number = itertools.count(1).__next__
        """Orders the arrivals of requests and the beginnings of quorum reads."""
        self._leaderless_since = self._looked_at = math.inf

    def pause_after(self, failures: int) -> float:
        return self.world.backoff(failures, failover=failures < _QUICK_FAILURES)

    def leaderless_since(self, now: float) -> float:
        """Since when members have said that they have no leader. While none answers, direct clients wait."""
        view, timing = self.world.cluster.view, self.world.cluster.timing
        is_said = not view.serving and any(
            (m.state is State.NO_LEADER or (m.state is State.STALLED and m.report.leader_id == 0))
            and m.liveness.waited(Probe.STATUS, now) < timing.stall
            for m in view.members
        )
        # Each stream looks at every tick. After a longer gap the proxy was not running, and could not probe.
        unbroken = now - self._looked_at <= timing.progress + timing.stall
        self._looked_at = now
        self._leaderless_since = (
            min(self._leaderless_since if unbroken else now, now) if is_said else math.inf
        )
        return self._leaderless_since


def concerns_watches(view: View, before: View, member: Member | None) -> bool:
    """Whether a change of view needs `woke` to be called on the watch streams of a member, or of none."""
    if view.epoch is not before.epoch or view.quorum_is_lost:
        return True
    return (
        view.routes[Route.FIRST] is not None
        if member is None
        else member.ejected or member.state in (State.SLOW, State.DRAINED)
    )


class Lifecycle:
    """One client stream. It starts with `woke`."""

    def __init__(self, shared: Shared, method: Method, caller: Caller, now: float) -> None:
        world = shared.world
        self._shared, self._cluster, self._timing = shared, world.cluster, world.cluster.timing
        self._name, self._follows_leader = method.name, method is not WATCH
        self._epoch = world.cluster.view.epoch
        self._state = WatchState(self._epoch) if method is WATCH else KeepAliveState()
        self._steps: list[Step] = []
        self._ended = False

        self._opened_at, self._deadline = now, world.patience.last_moment(caller) or math.inf
        self._requires_leader = self._follows_leader or HAS_LEADER in caller.metadata
        self._window = world.patience.retry_window if HAS_LEADER in caller.metadata else math.inf
        """How long members may say that they have no leader."""
        self._give_up_at = math.inf

        self._member: Member | None = None
        self._routed_to: Member | None = None
        """Where the route led when the stream attached. It attaches elsewhere only after a search."""
        self._served_by: Member | None = None
        self._why_moved = ""
        self._failures = 0
        self._failed_on: tuple[Member, int] | None = None
        """The member and the term, during the pause after a failure."""
        self._retry_at = math.inf

        self._unread: deque[tuple[bytes, int, StartLimit | None]] = deque()
        self._unread_bytes = 0
        self._arrival = 0
        """That of the latest request that the state has taken."""
        self._half_closed = self._client_paused = self._member_blocked = self._awaits_read = False

        self._search: Search | None = None
        self._found: Member | None = None
        """The member that a search found. If it refuses too, that is the answer."""
        self._refusal = outcomes.REOPEN
        """What ends the stream if the search finds nobody."""
        self._tried_to_leave_at, self._stay_until = -math.inf, math.inf

        self._tick_seconds = self._timing.progress
        self.wake_at = self._tick_at = now + self._tick_seconds

    # The client

    def from_client(self, request: bytes, now: float) -> list[Step]:
        try:
            limit = self._shared.world.order.watch_asked() if self._state.starts_now(request) else None
        except DecodeError:
            limit = None  # It ends the stream when its turn comes.
        self._unread.append((request, self._shared.number(), limit))
        self._unread_bytes += len(request)
        return self._next_steps(now)

    def half_closed(self, now: float) -> list[Step]:
        self._half_closed = True
        return self._next_steps(now)

    def cancelled(self, now: float) -> list[Step]:
        self._end(outcomes.CALLER_GAVE_UP)
        return self._next_steps(now)

    # The member

    def from_member(self, response: bytes, now: float) -> list[Step]:
        member, state, cluster = self._member, self._state, self._cluster
        assert member is not None
        if member.state in base.NOT_OUR_HISTORY or cluster.view.epoch is not self._epoch:
            return self.woke(now)
        was_inside_revision = state.is_inside_revision
        try:
            header = state.take_response(response)
        except base.WrongCluster:
            self._back_off(WRONG_CLUSTER.reason, steps.Report(member, WRONG_CLUSTER), now)
        except base.StaleMember:
            self._back_off("stale", steps.Report(member, None), now)
        except base.QuorumIsBack:
            self._move("quorum_back", now)
        except base.ResumeRefused:
            self._stream_refused(member, outcomes.REOPEN, now)  # The client can log in again; we cannot.
        else:
            self._failures, self._served_by = 0, member
            if was_inside_revision and member.ejected:
                self._stay_until = now + self._stay_seconds
            if self._found is not None and state.token_accepted:
                self._found = None
            if header.revision > cluster.revision:
                self._steps.append(steps.Report(member, header))
            elif len(state.to_client) == 1 and not (state.to_member or self._unread or self._half_closed):
                return [steps.ToClient(state.to_client.popleft())]  # As nearly every event does.
        return self._next_steps(now)

    def member_blocked(self, blocked: bool, now: float) -> list[Step]:
        """Whether the member is behind with reading."""
        self._member_blocked = blocked
        return self._next_steps(now)

    def upstream_ended(self, failure: Failure | None, now: float) -> list[Step]:
        member = self._member
        assert member is not None
        if failure is None:
            self._back_off("stream_ended", None, now)
        elif failure.message in outcomes.TOKEN_ERRORS:
            # Only a simple token can be good where the stream was and bad where the proxy has taken it.
            our_doing = failure.message == outcomes.INVALID_TOKEN and self._served_by not in (None, member)
            self._stream_refused(member, outcomes.REOPEN if our_doing else failure, now)
        elif (verdict := outcomes.verdict_of(failure)).retryable:
            verdict = _MEMBER_LOST if verdict is outcomes.CONNECTION_LOST else verdict
            self._back_off(verdict.reason, None if member.ejected else steps.Report(member, verdict), now)
        else:
            self._end(failure)
        return self.woke(now)

    def caught_up(self, revision: int, now: float) -> list[Step]:
        if self._awaits_read:
            self._awaits_read = False
            self._state.caught_up(revision)
        return self._next_steps(now)

    def read_ended(self, result: Reply | Failure, now: float) -> list[Step]:
        search, member = self._search, self._member
        assert search is not None
        self._found = search.answered(result if isinstance(result, Failure) else None)
        if self._found is None:
            self._go_on_searching(search, now)
        elif self._found is member:
            self._search = None
            self._state.ask_again()
        elif member and search.trial and self._state.is_inside_revision:
            self._search = self._found = None
        else:
            self._move(member.state if member and search.trial else "token_refused", now)
        return self._next_steps(now)

    # The cluster, and time

    def compacting(self, revision: int, now: float) -> list[Step]:
        """A Compact up to this revision is about to be sent."""
        self._state.compacting(revision)
        self._hurry(now)
        return self._next_steps(now)

    def woke(self, now: float) -> list[Step]:
        """`wake_at` has come, or the cluster has changed."""
        member, epoch = self._member, self._cluster.view.epoch
        self._give_up_at = max(self._shared.leaderless_since(now), self._opened_at) + self._window
        if now >= self._deadline or now >= self._give_up_at or self._ended:
            self._end(outcomes.DEADLINE_PASSED if now >= self._deadline else outcomes.NO_MEMBER)
            return self._next_steps(now)
        if epoch is not self._epoch:
            self._epoch = epoch
            self._detach("restore")
            self._state.history_changed(epoch)
        elif member is not None and (reason := self._reason_to_leave(member, now)):
            self._detach(reason)
        elif member is not None and not self._follows_leader:
            self._try_to_leave(member, now)
        if self._member is None and self._search is None:
            self._attach(now)
        if now >= self._tick_at:
            self._tick(now)
        return self._next_steps(now)

    def _tick(self, now: float) -> None:
        if self._member is not None and self._member is self._served_by:
            self._failures = 0
        self._state.tick(self._cluster.revision)
        usual = self._timing.progress
        self._tick_seconds = min(2 * self._tick_seconds, usual) if self._state.awaits_progress else usual
        self._tick_at = now + self._tick_seconds

    def _hurry(self, now: float) -> None:
        if self._state.awaits_progress:
            self._tick_seconds = self._timing.progress_retry
            self._tick_at = now + self._tick_seconds

    # Steps

    def _next_steps(self, now: float) -> list[Step]:
        state, unread = self._state, self._unread
        if state.refused and self._member is not None and self._search is None:
            self._create_refused(self._member, now)
        while not self._ended:
            while state.awaits_quorum_read and self._does_without_quorum:
                self._awaits_read = False
                state.caught_up(self._cluster.revision, quorum=False)
            if state.to_member and not self._member_blocked:
                self._steps.append(steps.ToMember(list(state.to_member)))
                state.to_member.clear()
            if not (unread and state.accepting):
                break
            self._take_request(now)
        if self._half_closed and not unread and state.is_finished:
            self._end(None)
        is_full = len(unread) >= _MAX_UNREAD or self._unread_bytes >= _MAX_UNREAD_BYTES
        if is_full != self._client_paused and not self._ended:
            self._client_paused = is_full
            self._steps.append(steps.PauseClient(is_full))
        if state.awaits_quorum_read and not self._awaits_read:
            self._awaits_read = True
            self._steps.append(steps.AwaitRead(self._arrival))
        self.wake_at = min(self._tick_at, self._deadline, self._give_up_at, self._retry_at)
        taken, self._steps = [*map(steps.ToClient, state.to_client), *self._steps], []
        state.to_client.clear()
        return taken

    def _take_request(self, now: float) -> None:
        """Leaving requests unread while the state has no room is what bounds its memory."""
        request, self._arrival, limit = self._unread.popleft()
        self._unread_bytes -= len(request)
        try:
            self._state.from_client(request, self._cluster.revision, limit)
        except DecodeError:
            self._end(outcomes.UNREADABLE)
        self._hurry(now)

    def _end(self, failure: Failure | None) -> None:
        if not self._ended:
            self._ended = True
            self._detach("")
            self._steps.append(steps.End(failure))

    # Attaching and leaving

    @property
    def _does_without_quorum(self) -> bool:
        return self._cluster.view.quorum_is_lost and not self._requires_leader

    @property
    def _routed(self) -> Member | None:
        route = Route.BACKUP if self._does_without_quorum else Route.FIRST
        return self._cluster.view.routes[Route.LEADER if self._follows_leader else route]

    def _reason_to_leave(self, member: Member, now: float) -> str:
        # A long pause closes a member's links, but a stream that is already waiting it out may still go on.
        has_no_use = self._stay_until == math.inf or self._state.awaits_quorum_read
        if member.state in base.NOT_OUR_HISTORY or (member.state is State.DOWN and has_no_use):
            return member.state
        routed = self._routed
        self._stay_until = min(self._stay_until, now + self._stay_seconds) if member.ejected else math.inf
        if member.ejected:
            # After a long stay the member is not expected back, and an error is better than a silent watch.
            stay_is_over = now >= self._stay_until and routed not in (None, member)
            return member.state if self._follows_leader or stay_is_over else ""
        if routed is member:
            self._routed_to = member
        # A follower's forward to a dead leader would hold a renewal for 7 s.
        return "leader_changed" if self._follows_leader and routed not in (None, self._routed_to) else ""

    def _try_to_leave(self, member: Member, now: float) -> None:
        """Make before break. A watch never moves back, so it does not flap with its member."""

        def is_better(other: Member) -> bool:
            if member.ejected:
                return other is not member and (other.state in USABLE or other is self._routed)
            return member.state in USABLE and other.state in USABLE[: USABLE.index(member.state)]

        routed, timing = self._routed, self._timing
        pause = timing.leave_ejected if member.ejected else timing.leave_slow
        if routed is None or not is_better(routed) or self._search or now < self._tried_to_leave_at + pause:
            return
        if self._state.is_inside_revision:
            return
        self._tried_to_leave_at = now
        if trial := self._state.trial_read():
            self._go_on_searching(Search(routed, self._cluster.view.serving, is_better, trial), now)
        else:
            self._detach(member.state)

    @property
    def _stay_seconds(self) -> float:
        """On an ejected member. Inside a revision, that counts from the latest part."""
        return self._timing.transfer if self._state.is_inside_revision else self._timing.stay

    def _attach(self, now: float) -> None:
        if self._ended:
            return
        if self._failed_on is not None:
            failed_on, term = self._failed_on
            is_replaced = failed_on.ejected and self._routed is not failed_on
            if now < self._retry_at and term == self._cluster.view.term and not is_replaced:
                return
            self._failed_on, self._retry_at = None, math.inf
        if self._found is not None and self._found.state not in USABLE:
            self._found = None
        self._routed_to = self._routed
        member = self._member = self._found or self._routed_to
        if member is None:
            return
        if self._why_moved:
            self._shared.world.emit(StreamResumed(self._name, self._why_moved, member.endpoint))
        # With `hasleader`, its member would end a watch in a long election, when it might not be resumable.
        self._steps.append(steps.Open(member, needs_leader=self._follows_leader))
        report = member.report
        version = versions.FIRST_TO_HIDE_STATUS if report.leader_id is None else report.version
        self._state.attach(version, report.cluster_id)
        self._hurry(now)

    def _detach(self, reason: str) -> None:
        """Leave the upstream stream at once, even while the client is not reading."""
        if self._state.is_inside_revision:
            self._end(outcomes.REOPEN)  # The client drops the part and resumes, as on a direct connection.
        if self._member is not None or self._search is not None:
            self._steps.append(steps.Close())
        if self._member is not None:
            self._why_moved = reason
            self._state.detach()
        self._member = self._search = None
        self._awaits_read = self._member_blocked = False
        self._tried_to_leave_at, self._stay_until = -math.inf, math.inf

    def _move(self, reason: str, now: float) -> None:
        self._detach(reason)
        self._attach(now)

    def _back_off(self, reason: str, report: steps.Report | None, now: float) -> None:
        assert self._member is not None
        self._failures += 1
        self._failed_on, self._found = (self._member, self._cluster.view.term), None
        self._retry_at = now + self._shared.pause_after(self._failures)
        if report is not None:
            self._steps.append(report)
        self._detach(reason)

    # Searching

    def _create_refused(self, member: Member, now: float) -> None:
        if member is self._found:
            self._found = None
            self._state.pass_refusal()
        else:
            self._search_for_token(member, now)

    def _stream_refused(self, member: Member, failure: Failure, now: float) -> None:
        if member is self._found:
            self._end(failure)
        else:
            self._detach("token_refused")
            self._refusal = failure
            self._search_for_token(member, now)

    def _search_for_token(self, refuser: Member, now: float) -> None:
        """A slow member that knows the token is better than a quick one that does not."""
        self._go_on_searching(Search(refuser, self._cluster.view.serving, lambda m: m.state in USABLE), now)

    def _go_on_searching(self, search: Search, now: float) -> None:
        member = search.next_member()
        self._search = search if member else None
        if member is not None:
            self._steps.append(steps.Read(member, search.trial, now + self._timing.trial))
        elif self._member is None:
            self._end(self._refusal)
        elif not search.trial:
            self._state.pass_refusal()
