"""Keeps Watch and LeaseKeepAlive streams open over as many upstream streams as it takes.

`_core/streams` decides. This module carries its decisions out, by callbacks and with no task.
"""

import asyncio
import contextlib
import itertools
import math
import traceback
from collections.abc import Callable

from google.protobuf.message import DecodeError

from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.stream_hosts import Host, OneRead
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.records import Problem, StreamResumed
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import WATCH, Method
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._core.streams.cutting import cut_response
from etcd_retry_proxy._core.streams.keepalive import KeepAliveState
from etcd_retry_proxy._core.streams.lifecycle import (
    Action,
    AwaitRead,
    CheckToken,
    Close,
    End,
    Lifecycle,
    Open,
    Phase,
    ReportFailure,
    ReportStale,
)
from etcd_retry_proxy._core.streams.watch import WatchState
from etcd_retry_proxy._ports import ClientStream, StreamHandler, UpstreamStream
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Streams:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.next_number: Callable[[], int] = itertools.count(1).__next__
        """Orders the arrivals of requests and the beginnings of quorum reads."""
        self._open: dict[_Stream, None] = {}
        self._hosts: dict[Member, Host] = {}
        self._epoch = context.members.cluster.epoch
        context.members.listeners.add(self._cluster_changed)

    def open(
        self, method: Method, caller: Caller, client: ClientStream, on_end: Callable[[Failure | None], None]
    ) -> StreamHandler:
        """Serve one stream. `on_end` is called once, with what the client was told."""
        stream = _Stream(self, method, caller, client, on_end)
        self._open[stream] = None
        stream.cluster_changed()
        return stream

    def compact(self, call: ClientCall, now: float) -> None:
        """Forward a Compact, once quiet watches have asked for the progress that keeps them resumable."""
        with contextlib.suppress(DecodeError):  # etcd words the refusal.
            revision = pb.CompactionRequest.FromString(call.request).revision
            for stream in list(self._open):
                stream.compacting(revision)
        call.forward(call.take_request(), now)

    def closed(self, stream: "_Stream") -> None:
        del self._open[stream]

    def join(self, member: Member) -> Host:
        host = self._hosts.get(member)
        if host is None:
            links = self.context.members.links_of(member)
            host = self._hosts[member] = Host(self.context, links, self.next_number)
        host.streams += 1
        return host

    def leave(self, host: Host) -> None:
        host.streams -= 1
        if not host.streams:
            self._hosts.pop(host.links.member).forget_reads()

    def doubt_reads(self, member: Member) -> None:
        if host := self._hosts.get(member):
            host.forget_reads()

    def _cluster_changed(self) -> None:
        if (epoch := self.context.members.cluster.epoch) is not self._epoch:
            self._epoch = epoch
            for host in self._hosts.values():
                host.forget_reads()
        for host in self._hosts.values():
            host.cluster_changed()
        for stream in list(self._open):
            stream.cluster_changed()


class _Stream:
    """The client's side of one stream."""

    __slots__ = (
        "_caller",
        "_check",
        "_client",
        "_client_paused",
        "_host",
        "_life",
        "_loop",
        "_members",
        "_method",
        "_now",
        "_on_end",
        "_streams",
        "_timer",
        "_timer_at",
        "_upstream",
    )

    def __init__(
        self,
        streams: Streams,
        method: Method,
        caller: Caller,
        client: ClientStream,
        on_end: Callable[[Failure | None], None],
    ) -> None:
        context = streams.context
        self._streams, self._members, self._loop = streams, context.members, context.loop
        self._now = context.now
        self._method, self._caller, self._client = method, caller, client
        self._on_end: Callable[[Failure | None], None] | None = on_end
        cluster = context.members.cluster
        state = WatchState(cluster.epoch) if method is WATCH else KeepAliveState()
        self._life = Lifecycle(state, context.world, method.plan.route, caller, context.now())
        self._host: Host | None = None
        self._upstream: UpstreamStream | None = None
        self._check: OneRead | None = None
        self._client_paused = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    # Events

    def on_message(self, message: bytes) -> None:
        self._take(self._life.from_client, message, self._streams.next_number())

    def on_half_close(self) -> None:
        self._take(self._life.client_half_closed)

    def on_cancel(self) -> None:
        self._life.end(outcomes.CALLER_GAVE_UP)
        self._take(self._life.go_on)

    def on_writable(self) -> None:
        if self._upstream is not None:
            self._upstream.resume()

    def from_member(self, message: bytes) -> None:
        """Every event passes here, so it does by itself what nearly all of them need."""
        life, host, members = self._life, self._host, self._members
        try:
            header = life.from_member(message, self._now())
            state = life.state
            if life.actions or state.to_member or self._client_paused or life.tick_at < self._timer_at:
                self._carry_out()
            else:
                self._send_to_client()
            # The client's next request comes on a later turn, and so after this.
            if header is not None and header.revision > members.cluster.revision and host is not None:
                members.answered(host.links.member, header, None, write=False)
        except Exception as error:
            self._broke(error)

    def upstream_ended(self, failure: Failure | None) -> None:
        self._take(self._life.upstream_ended, failure)

    def upstream_writable(self) -> None:
        self._take(self._life.go_on)

    def cluster_changed(self) -> None:
        self._take(self._life.cluster_changed)

    def compacting(self, revision: int) -> None:
        self._take(self._life.compacting, revision)

    def member_is_fresh(self, revision: int) -> None:
        self._take(self._life.member_is_fresh, revision)

    def _token_checked(self, _: bytes, failure: Failure | None) -> None:
        self._check = None
        self._take(self._life.token_checked, failure)

    def _timer_fired(self) -> None:
        # A loop may round a timer down.
        due, self._timer, self._timer_at = self._timer_at, None, math.inf
        self._take(lambda now: self._life.timer_fired(max(now, due)))

    def _take(self, event: Callable[..., None], *details: object) -> None:
        try:
            event(*details, self._now())
            self._carry_out()
        except Exception as error:
            self._broke(error)

    def _broke(self, error: Exception) -> None:
        """A bug ends one stream, and not the connection that it shares."""
        # The exception's own text could quote a request.
        trace = "".join(traceback.format_tb(error.__traceback__))
        detail = f"{type(error).__name__} in {self._method.name}\n{trace}"
        self._streams.context.emit(Problem("internal error", detail))
        self._life.phase = Phase.ENDED
        self._life.actions.clear()
        self._life.state.to_client.clear()
        self._close()
        self._end(outcomes.BUG)

    # Actions

    def _carry_out(self) -> None:
        life = self._life
        state = life.state
        while True:
            while life.actions:
                self._act(life.actions.popleft())
            upstream = self._upstream
            if upstream is None or not state.to_member or not upstream.writable:
                break
            while state.to_member and upstream.writable:
                upstream.send(state.to_member.popleft())
            life.go_on(self._now())
        if life.phase is Phase.ENDED:
            return
        if state.to_client:
            self._send_to_client()
        if life.reads_client == self._client_paused:
            self._client_paused = not self._client_paused
            (self._client.pause if self._client_paused else self._client.resume)()
        if (wake_at := life.wake_at) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(wake_at, self._timer_fired), wake_at

    def _send_to_client(self) -> None:
        client, to_client = self._client, self._life.state.to_client
        while to_client:
            client.send(to_client.popleft())
        if not client.writable and self._upstream is not None:
            self._upstream.pause()

    def _act(self, action: Action) -> None:
        match action:
            case Open(member, why_moved, needs_leader):
                self._open(member, why_moved, needs_leader)
            case Close():
                self._close()
            case AwaitRead(arrival):
                assert self._host is not None
                if (revision := self._host.await_read(arrival, self.member_is_fresh)) is not None:
                    self._life.member_is_fresh(revision, self._now())
            case CheckToken(member, seconds, request):
                links = self._members.links_of(member)
                metadata = links.metadata_for(self._caller, needs_leader=request is None)
                self._check = OneRead(links, metadata, self._now() + seconds, self._token_checked, request)
            case ReportFailure(member, verdict):
                self._members.attempt_failed(member, verdict)
            case ReportStale(member):
                self._streams.doubt_reads(member)
                self._members.answered_stale(member)
            case End(failure):
                self._send_to_client()
                self._end(failure)

    def _open(self, member: Member, why_moved: str, needs_leader: bool) -> None:
        if why_moved:
            self._streams.context.emit(StreamResumed(self._method.name, why_moved, member.endpoint))
        self._host = self._streams.join(member)
        links = self._host.links
        metadata = links.metadata_for(self._caller, needs_leader=needs_leader)
        # No deadline: the stream's own timer ends it, and a member should not be blamed for that.
        self._upstream = links.streams.stream(self._method.path, metadata, None, _Sink(self))
        if self._method is WATCH:
            self._upstream.cut_with(cut_response)
        if not self._client.writable:
            self._upstream.pause()

    def _close(self) -> None:
        if self._check is not None:
            self._check.cancel()
        if self._upstream is not None:
            self._upstream.cancel()
        if self._host is not None:
            self._host.stop_waiting(self.member_is_fresh)
            self._streams.leave(self._host)
        self._check = self._upstream = self._host = None

    def _end(self, failure: Failure | None) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._streams.closed(self)
            self._client.end(failure)
            on_end(failure)


class _Sink:
    """The member's side of one stream."""

    __slots__ = ("on_end", "on_message", "on_writable")

    def __init__(self, stream: _Stream) -> None:
        self.on_message = stream.from_member
        self.on_writable = stream.upstream_writable
        self.on_end = stream.upstream_ended
