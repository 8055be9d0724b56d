"""A client's RangeStream. Its `Listing` decides each step, and `StreamedList` takes it."""

import asyncio
import math
from collections import deque

from etcd_retry_proxy._calls.call import Call
from etcd_retry_proxy._calls.client_stream import OnEnd, PlainStream
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.open_calls import Waits
from etcd_retry_proxy._core.cluster.latency import LONG_REPLY_BYTES
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.steps import Report
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.streams.listing import Close, Listing, Open, Read, Send, Step
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import ClientStream, UpstreamStream


class StreamedList(PlainStream):
    def __init__(
        self, context: Context, caller: Caller, client: ClientStream, stats: CallEnded, on_end: OnEnd
    ) -> None:
        super().__init__(context, methods.RANGE_STREAM, caller, client, stats, on_end)
        self.started_at = self.arrived_at
        self._answered_by: MemberLinks | None = None
        self._listing: Listing | None = None
        """None before the request and after the end."""
        self._steps: deque[Step] = deque()
        self._stepping = False
        self._source: _Source | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._bytes = 0

    # Events from the client

    def on_request(self, request: bytes) -> None:
        context = self.context
        now = self.started_at = context.now()
        self._listing = Listing(context.world, request, self.caller, self.stats, now)
        context.calls.add(self)
        self.wake()

    def on_writable(self) -> None:
        if self._listing is not None:
            now = self.context.now()
            self._listing.reader_is_behind(False, now)
            if self._source is not None:
                self._source.awaited_since = now
                self._source.upstream.resume()

    def end(self, failure: Failure | None) -> None:
        if self._listing is not None:
            self._listing = None
            self._steps.clear()
            self.context.calls.remove(self)
            self._close(None)
            self._set_alarm(math.inf)
        super().end(failure)

    # Events from `OpenCalls`

    def wake(self) -> None:
        if self._listing is not None:
            self._take(self._listing.wake(self.context.now()))

    def sweep(self, sent_before: float, waits: Waits) -> bool:
        return False  # A transfer may take as long as it likes.

    # Events from a member

    def answer(self, result: Reply | Failure) -> None:
        call, self.work = self.work, None
        if self._listing is not None and isinstance(call, Call):
            self._answered_by = call.heard_from
            member = None if self._answered_by is None else self._answered_by.member
            self._take(self._listing.read_ended(member, result, self.context.now()))

    def chunk_came(self, chunk: bytes) -> None:
        if self._listing is not None:
            try:
                self._take(self._listing.chunk_came(chunk, self.context.now()))
            except Exception as error:
                self.end(self.context.report_bug(error, self.method.name))

    def stream_ended(self, failure: Failure | None) -> None:
        if self._listing is not None:
            self._take(self._listing.stream_ended(failure, self.context.now()))

    # Steps

    def _take(self, steps: list[Step]) -> None:
        """A step can cause an event at once, whose own steps then wait their turn."""
        self._steps.extend(steps)
        if self._stepping:
            return
        self._stepping = True
        try:
            while self._steps:
                step = self._steps.popleft()
                if isinstance(step, Send):
                    self._send(step)
                elif isinstance(step, Read):
                    call = self.work = Call(self.context, step.request, self, passed_over=step.passed_over)
                    call.start(self.context.now())
                elif isinstance(step, Open):
                    self._open(step)
                elif isinstance(step, Close):
                    self._close(step.failure)
                else:
                    self.end(step.failure)
        except Exception as error:
            self.end(self.context.report_bug(error, self.method.name))
        self._stepping = False
        if self._listing is not None:
            self._set_alarm(self._listing.wake_at)

    def _open(self, step: Open) -> None:
        links, now = self._answered_by, self.context.now()
        assert links is not None
        metadata = links.metadata_for(self.caller, needs_leader=step.needs_leader)
        source = self._source = _Source(self, links, now)
        deadline = self.context.patience.last_moment(self.caller)
        # A list is bulk, and must not delay watches.
        source.upstream = links.calls.stream(self.method.path, metadata, deadline, source)
        source.upstream.send(step.request)
        source.upstream.half_close()
        if not self.client.writable:
            source.upstream.pause()
        self.context.members.list_sent(self, now)

    def _send(self, step: Send) -> None:
        context, source, now = self.context, self._source, self.context.now()
        assert source is not None
        context.members.list_ended(self)
        self._bytes += len(step.chunk)
        if self._bytes > LONG_REPLY_BYTES:
            context.members.long_reply(source.awaited_since, len(step.chunk))
        source.awaited_since = now
        if step.header is not None:
            # First, so that the caller's next read is checked against this revision.
            context.members.answered(source.links.member, step.header, None, write=False)
        self.client.send(step.chunk)
        if self._listing is not None and not self.client.writable:
            self._listing.reader_is_behind(True, now)
            source.upstream.pause()

    def _close(self, failure: Failure | None) -> None:
        source, self._source = self._source, None
        if source is None:
            return
        source.upstream.cancel()
        self.context.members.list_ended(self)
        if failure is not None:
            verdict = None if failure is outcomes.STALE_REPLY else outcomes.verdict_of(failure)
            self.context.report(Report(source.links.member, verdict))

    def _set_alarm(self, when: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = None if when == math.inf else self.context.loop.call_at(when, self.wake)


class _Source:
    """An upstream stream, as the sink of its chunks."""

    upstream: UpstreamStream

    def __init__(self, owner: StreamedList, links: MemberLinks, now: float) -> None:
        self._owner = owner
        self.links = links
        self.awaited_since = now
        """Since when the member has been free to work on the next chunk."""

    def on_message(self, message: bytes) -> None:
        self._owner.chunk_came(message)

    def on_writable(self) -> None:
        pass

    def on_end(self, failure: Failure | None) -> None:
        self._owner.stream_ended(failure)
