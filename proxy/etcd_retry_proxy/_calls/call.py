"""One request on its way to etcd. Its `Delivery` decides each step, and `Call` takes it.

A healthy call is two callbacks, `start` and `on_reply`, with no task, future or timer.
"""

import asyncio
import math

from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.open_calls import Waits
from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.retry.delivery import Delivery
from etcd_retry_proxy._core.retry.steps import Attempt, Fail, Measure, Report, Request, Step, Wait
from etcd_retry_proxy._core.rpc import Failure, Metadata, Reply
from etcd_retry_proxy._members.links import QUORUM_READ, MemberLinks
from etcd_retry_proxy._ports import StreamSink, Upstream, UpstreamStream


class Asker:
    """Whoever waits for a `Call`."""

    __slots__ = ()

    def answer(self, result: Reply | Failure) -> None:
        raise NotImplementedError

    def fail(self, step: Fail) -> None:
        self.answer(step.failure)

    def stuck(self) -> None:
        """Attempts are open, and none is likely to be answered. This may be said more than once."""

    def take_long_reply(
        self, links: MemberLinks, size: int, start: bytes, rest: UpstreamStream
    ) -> StreamSink | None:
        """Return a sink to get the reply in parts and no `answer`, or None to get it whole."""
        return None


class Call:
    __slots__ = (
        *("_asker", "_context", "_delivery", "_may_hedge", "_open", "_timer"),
        *("heard_from", "request", "started_at"),
    )

    def __init__(
        self,
        context: Context,
        request: Request,
        asker: Asker,
        attempt_seconds: float | None = None,
        passed_over: tuple[int, ...] = (),
    ) -> None:
        self._context = context
        self.request = request
        self._delivery = Delivery(context.world, request, attempt_seconds, passed_over)
        self._asker: Asker | None = asker
        """None once the call has ended."""
        self._open: list[Sent] = []
        self._timer: asyncio.TimerHandle | None = None
        self._may_hedge = False
        self.heard_from: MemberLinks | None = None
        """Where the latest reply or failure came from."""

    def start(self, now: float) -> None:
        """The asker may be answered before this returns."""
        self.started_at = now
        self._context.calls.add(self)
        self._wake(now)

    def cancel(self) -> None:
        if self._asker is not None:
            self._end(self._context.now())

    # Events from `OpenCalls`

    def wake(self) -> None:
        self._wake(self._context.now())

    def sweep(self, sent_before: float, waits: Waits) -> bool:
        plan = self.request.plan
        for sent in self._open:
            attempt = sent.attempt
            if attempt.sent_at < sent_before and (attempt.is_check or plan.quick):
                key = sent.links, plan.is_quick_write
                waits[key] = min(attempt.sent_at, waits.get(key, math.inf))
        return self._may_hedge and bool(self._open)

    # Events from a member

    def answered(self, sent: "Sent", reply: bytes) -> None:
        now, asker, self.heard_from = self._context.now(), self._asker, sent.links
        try:
            self._open.remove(sent)
            self._take(self._delivery.answered(sent.attempt, reply, now), now)
        except Exception as error:
            self._broke(error, asker)

    def failed(self, sent: "Sent", failure: Failure) -> None:
        now, asker, self.heard_from = self._context.now(), self._asker, sent.links
        try:
            self._open.remove(sent)
            self._take(self._delivery.failed(sent.attempt, failure, now), now)
        except Exception as error:
            self._broke(error, asker)

    def long_reply(self, sent: "Sent", size: int, start: bytes, rest: UpstreamStream) -> StreamSink | None:
        now, asker, sink = self._context.now(), self._asker, None
        if asker is None or (step := self._delivery.reply_began(sent.attempt, start, size, now)) is None:
            return None
        if not isinstance(step, Measure):
            rest.cancel()
            self._open.remove(sent)
            try:
                self._take(step, now)
            except Exception as error:
                self._broke(error, asker)
        elif (sink := asker.take_long_reply(sent.links, size, start, rest)) is not None:
            self.hand_over(sent)
            self._measure(step)
        return sink

    def hand_over(self, sent: "Sent") -> None:
        """End the call, and leave this attempt open for someone else to read."""
        now = self._context.now()
        self._open.remove(sent)
        self._delivery.handed_over(sent.attempt, now)
        self._end(now)

    # Steps

    def _wake(self, now: float) -> None:
        if (asker := self._asker) is not None:
            try:
                self._take(self._delivery.woke(now), now)
            except Exception as error:
                self._broke(error, asker)

    def _take(self, step: Step, now: float) -> None:
        asker = self._asker
        assert asker is not None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if isinstance(step, Attempt):
            self._send(step)
            if step.member.ejected:
                self._wake(now)  # No event will come to say that it is stuck.
        elif isinstance(step, Measure):
            self._measure(step)  # First, so that the caller's next read is checked against this revision.
            self._wake(now)
        elif isinstance(step, Reply):
            self._end(now)
            asker.answer(step)
        elif isinstance(step, Report):
            self._context.report(step)
            self._wake(now)
        elif isinstance(step, Wait):
            self._may_hedge = step.may_hedge
            if step.until < math.inf:
                self._timer = self._context.loop.call_at(step.until, self.wake)
            if step.stuck:
                asker.stuck()
        else:
            self._end(now)
            asker.fail(step)

    def _measure(self, step: Measure) -> None:
        members, member = self._context.members, step.attempt.member
        if step.long_bytes:
            members.long_reply(step.attempt.sent_at, step.long_bytes)
        if step.header is not None:
            if step.is_large_write:
                members.large_write(member)
            members.answered(member, step.header, step.seconds, self.request.plan.is_quick_write)

    def _send(self, attempt: Attempt) -> None:
        members, self._may_hedge = self._context.members, attempt.may_hedge
        if self.request.plan.may_be_long:
            members.list_sent(self, attempt.sent_at)
        links = members.links_of(attempt.member)
        metadata = links.metadata_for(self.request.caller, needs_leader=attempt.needs_leader)
        if attempt.body is not None:
            self._send_request(attempt, attempt.body, links, metadata)
            return
        sent = Sent(self, attempt, links)
        sent.upstream = links.calls.call(methods.RANGE.path, metadata, attempt.deadline, QUORUM_READ, sent)
        self._open.append(sent)

    def _send_request(self, attempt: Attempt, body: bytes, links: MemberLinks, metadata: Metadata) -> None:
        sent = Sent(self, attempt, links)
        sent.upstream = links.calls.call(self.request.method.path, metadata, attempt.deadline, body, sent)
        self._open.append(sent)
        if attempt.keep_open:
            sent.upstream.keep_open()

    def _end(self, now: float) -> None:
        self._asker = None
        self._context.calls.remove(self)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._open:
            self._open.pop().upstream.cancel()
        if self.request.plan.may_be_long:
            self._context.members.list_ended(self)
        self._delivery.ended(now)

    def _broke(self, error: Exception, asker: Asker | None) -> None:
        failure = self._context.report_bug(error, self.request.method.name)
        if asker is not None:
            self.cancel()
            asker.answer(failure)


class Sent:
    """An open attempt, as the sink of its reply."""

    __slots__ = ("attempt", "call", "links", "upstream")
    upstream: Upstream

    def __init__(self, call: Call, attempt: Attempt, links: MemberLinks) -> None:
        self.call = call
        self.attempt = attempt
        self.links = links

    def on_reply(self, reply: bytes) -> None:
        self.call.answered(self, reply)

    def on_failure(self, failure: Failure) -> None:
        self.call.failed(self, failure)

    def on_long_reply(self, size: int, start: bytes, rest: UpstreamStream) -> StreamSink | None:
        return self.call.long_reply(self, size, start, rest)
