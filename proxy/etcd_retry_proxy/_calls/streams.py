"""Keeps Watch and LeaseKeepAlive streams open over as many upstream streams as it takes.

`_core/streams` decides. This module takes its steps, by callbacks and with no task.
"""

import asyncio
import contextlib
import itertools
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._calls.client_stream import OnEnd
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.quorum_reads import OneRead, SharedReads
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.methods import WATCH, Method
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.streams import steps
from etcd_retry_proxy._core.streams.cutting import cut_response
from etcd_retry_proxy._core.streams.lifecycle import Lifecycle, Shared, concerns_watches
from etcd_retry_proxy._ports import ClientStream, StreamHandler, UpstreamStream
from etcd_retry_proxy._share import Share
from etcd_retry_proxy._wire import etcd_pb2 as pb

_Group = dict["_Stream", None]


class Streams:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.shared = Shared(context.world)
        self.reads: dict[Member, SharedReads] = {}
        self._watches: defaultdict[Member | None, _Group] = defaultdict(dict)
        """By the member that they are attached to."""
        self._renewals: _Group = {}
        self.share = Share()
        self._due_renewals: OrderedDict[_Stream, None] = OrderedDict()
        self._due_watches: OrderedDict[_Stream, None] = OrderedDict()
        self._with_events: deque[_Stream] = deque()
        self._view = context.members.cluster.view
        context.members.listeners.add(self._cluster_changed)

    def open(self, method: Method, caller: Caller, client: ClientStream, on_end: OnEnd) -> StreamHandler:
        """Serve one stream. `on_end` is called once, with what the client was told."""
        stream = _Stream(self, method, caller, client, on_end)
        self.join(stream, None)
        stream.wake()
        return stream

    def compact(self, call: ClientCall, now: float) -> None:
        """Forward a Compact, and have quiet watches ask for the progress that keeps them resumable."""
        with contextlib.suppress(DecodeError):  # etcd words the refusal.
            revision = pb.CompactionRequest.FromString(call.request).revision
            for stream in itertools.chain.from_iterable(self._watches.values()):
                stream.compacting(revision)
        call.forward(call.take_request(), now)

    def join(self, stream: "_Stream", member: Member | None) -> None:
        (self._watches[member] if stream.is_watch else self._renewals)[stream] = None
        if stream.is_watch and member is not None and member not in self.reads:
            self.reads[member] = SharedReads(self.context, self.shared, member)

    def leave(self, stream: "_Stream", member: Member | None) -> None:
        group = self._watches[member] if stream.is_watch else self._renewals
        del group[stream]
        if stream.is_watch and member is not None and not group:
            del self._watches[member]
            self.reads.pop(member).close()

    def wake_soon(self, streams: Iterable["_Stream"], *, watches: bool) -> None:
        due = self._due_watches if watches else self._due_renewals
        due.update(dict.fromkeys(streams))
        if due:
            self.share.in_next_slice(self._go_on)

    def pass_on_soon(self, stream: "_Stream") -> None:
        self._with_events.append(stream)
        self.share.in_next_slice(self._go_on)

    def _go_on(self) -> None:
        """A failover wakes every stream at once, and a write can reach every watch. The two take turns."""
        with_events, renewals, watches = self._with_events, self._due_renewals, self._due_watches
        while (with_events or renewals or watches) and self.share.has_time(object()):
            if with_events:
                with_events.popleft().pass_on()
            if due := renewals or watches:
                due.popitem(last=False)[0].wake()
        if with_events or renewals or watches:
            self.share.in_next_slice(self._go_on)

    def _cluster_changed(self) -> None:
        before, self._view = self._view, self.context.members.cluster.view
        self.shared.leaderless_since(self.context.now())
        self.wake_soon(self._renewals, watches=False)
        for member, group in self._watches.items():
            if concerns_watches(self._view, before, member):
                self.wake_soon(group, watches=True)
        for reads in self.reads.values():
            reads.wake()


class _Stream:
    """The client's side of one stream."""

    __slots__ = (
        *(
            "_caller",
            "_client",
            "_compaction",
            "_context",
            "_due_at",
            "_ending",
            "_events",
            "_life",
            "_member",
            "_method",
        ),
        *("_now", "_on_end", "_read", "_streams", "_timer", "_timer_at", "_upstream", "is_watch"),
    )

    def __init__(
        self, streams: Streams, method: Method, caller: Caller, client: ClientStream, on_end: OnEnd
    ) -> None:
        self._streams, self._context, self._now = streams, streams.context, streams.context.now
        self._method, self._caller, self._client = method, caller, client
        self.is_watch = method is WATCH
        self._on_end: OnEnd | None = on_end
        self._life = Lifecycle(streams.shared, method, caller, self._now())
        self._member: Member | None = None
        self._upstream: UpstreamStream | None = None
        self._read: OneRead | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        # These three come to thousands of streams at once, so they are kept for the stream's next `wake`.
        self._due_at = -math.inf
        self._compaction = 0
        self._events: list[bytes] = []
        """Messages of a watch that came when the turn's share was spent."""
        self._ending: tuple[Failure | None] | None = None

    # Events

    def on_message(self, message: bytes) -> None:
        self._take(self._life.from_client, message)

    def on_half_close(self) -> None:
        self._take(self._life.half_closed)

    def on_cancel(self) -> None:
        self._take(self._life.cancelled)

    def on_writable(self) -> None:
        if self._upstream is not None:
            self._upstream.resume()

    def from_member(self, message: bytes) -> None:
        """Every watch event passes here, so it spares itself the detour through `_take`."""
        if self._events:
            assert self._upstream is not None
            self._events.append(message)
            self._upstream.pause()
        elif self.is_watch and not self._streams.share.has_time(self):
            self._events.append(message)
            self._streams.pass_on_soon(self)
        else:
            try:
                self._take_steps(self._life.from_member(message, self._now()))
            except Exception as error:
                self._end(self._context.report_bug(error, self._method.name))

    def pass_on(self) -> None:
        while self._events:
            self._take(self._life.from_member, self._events.pop(0))
        if self._client.writable:
            self.on_writable()

    def upstream_writable(self) -> None:
        self._take(self._life.member_blocked, False)

    def upstream_ended(self, failure: Failure | None) -> None:
        self._ending = (failure,)
        self._streams.wake_soon((self,), watches=self.is_watch)

    def compacting(self, revision: int) -> None:
        self._compaction = revision
        self._streams.wake_soon((self,), watches=True)

    def _timer_fired(self) -> None:
        self._due_at, self._timer, self._timer_at = self._timer_at, None, math.inf
        self._streams.wake_soon((self,), watches=self.is_watch)

    def wake(self) -> None:
        if revision := self._compaction:
            self._compaction = 0
            self._take(self._life.compacting, revision)
        if self._events:
            self.pass_on()
        if self._ending is not None:
            self._take(self._life.upstream_ended, *self._ending)
        else:
            self._take(lambda now: self._life.woke(max(now, self._due_at)))  # A loop may round a timer down.

    def _caught_up(self, revision: int) -> None:
        self._take(self._life.caught_up, revision)

    def _read_ended(self, result: Reply | Failure) -> None:
        self._read = None
        self._take(self._life.read_ended, result)

    # Steps

    def _take(self, event: Callable[..., list[steps.Step]], *details: object) -> None:
        try:
            if self._on_end is not None:
                self._take_steps(event(*details, self._now()))
        except Exception as error:
            self._end(self._context.report_bug(error, self._method.name))

    def _take_steps(self, next_steps: list[steps.Step]) -> None:
        for step in next_steps:
            if type(step) is steps.ToClient:
                self._client.send(step.message)
                if not self._client.writable and self._upstream is not None:
                    self._upstream.pause()
            else:
                self._act(step)
            if self._on_end is None:
                return  # A client may go away on hearing a step, with others still to come.
        if (wake_at := self._life.wake_at) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._context.loop.call_at(wake_at, self._timer_fired), wake_at

    def _act(self, step: steps.Step) -> None:
        members, reads = self._context.members, self._streams.reads
        match step:
            case steps.ToMember(messages):
                assert self._upstream is not None
                for message in messages:
                    self._upstream.send(message)
                if not self._upstream.writable and self._ending is None:
                    self._take(self._life.member_blocked, True)
            case steps.PauseClient(paused):
                (self._client.pause if paused else self._client.resume)()
            case steps.Open():
                self._open(step)
            case steps.Close():
                self._close()
            case steps.AwaitRead(arrival):
                assert self._member is not None
                reads[self._member].want(self._caught_up, arrival)
            case steps.Read(member, request):
                links = members.links_of(member)
                metadata = links.metadata_for(self._caller, needs_leader=not request)
                self._read = OneRead(links, metadata, step, self._read_ended)
            case steps.Report(member, finding):
                if finding is None:
                    reads[member].disprove()
                self._context.report(step)
            case steps.End(failure):
                self._end(failure)

    def _open(self, step: steps.Open) -> None:
        links = self._context.members.links_of(step.member)
        self._set_member(step.member)
        metadata = links.metadata_for(self._caller, needs_leader=step.needs_leader)
        # No deadline: the stream's own timer ends it, and a member should not be blamed for that.
        self._upstream = links.streams.stream(self._method.path, metadata, None, _Sink(self))
        if self.is_watch:
            self._upstream.cut_with(cut_response)
        if not self._client.writable:
            self._upstream.pause()

    def _close(self) -> None:
        for call in (self._read, self._upstream):
            if call is not None:
                call.cancel()
        self._read = self._upstream = self._ending = None
        self._events.clear()
        if self._member is not None:
            if self.is_watch:
                self._streams.reads[self._member].withdraw(self._caught_up)
            self._set_member(None)

    def _set_member(self, member: Member | None) -> None:
        self._streams.leave(self, self._member)
        self._member = member
        self._streams.join(self, member)

    def _end(self, failure: Failure | None) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            self._close()
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._streams.leave(self, None)
            self._client.end(failure)
            on_end(failure)


class _Sink:
    """The member's side of one stream."""

    __slots__ = ("on_end", "on_message", "on_writable")

    def __init__(self, stream: _Stream) -> None:
        self.on_message = stream.from_member
        self.on_writable = stream.upstream_writable
        self.on_end = stream.upstream_ended
