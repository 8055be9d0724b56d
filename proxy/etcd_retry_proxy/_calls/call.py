"""One request on its way to etcd. Its `Delivery` decides each step, and `Call` takes it.

A healthy call is two callbacks, `start` and `on_reply`, with no task, future or timer.
"""

import asyncio
import math

from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.open_calls import Waits
from etcd_retry_proxy._core.cluster.latency import LONG_REPLY_BYTES
from etcd_retry_proxy._core.cluster.past_writes import LARGE_WRITE_BYTES
from etcd_retry_proxy._core.header import header_of
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.delivery import Attempt, Delivery, Wait
from etcd_retry_proxy._core.rpc import Failure, Metadata, Reply
from etcd_retry_proxy._members.links import QUORUM_READ, MemberLinks
from etcd_retry_proxy._ports import StreamSink, Upstream, UpstreamStream


class Asker:
    """Whoever waits for a `Call`."""

    __slots__ = ()

    def answer(self, result: Reply | Failure) -> None:
        raise NotImplementedError

    def stuck(self) -> None:
        """Attempts are open, and none is likely to be answered. This may be said more than once."""

    def take_long_reply(
        self, links: MemberLinks, size: int, start: bytes, rest: UpstreamStream
    ) -> StreamSink | None:
        """Return a sink to get the reply in parts and no `answer`, or None to get it whole."""
        return None


class Call:
    __slots__ = ("_asker", "_context", "_open", "_timer", "delivery", "started_at")

    def __init__(self, context: Context, delivery: Delivery, asker: Asker) -> None:
        self._context = context
        self.delivery = delivery
        self._asker: Asker | None = asker
        """None once the call has ended."""
        self._open: list[Sent] = []
        self._timer: asyncio.TimerHandle | None = None

    def start(self, now: float) -> None:
        """The asker may be answered before this returns."""
        self.started_at = now
        self._context.calls.add(self)
        self._advance(now)

    def cancel(self) -> None:
        if self._asker is not None:
            self._end(self._context.now())

    # Events from `OpenCalls`

    def wake(self) -> None:
        self._advance(self._context.now())

    def sweep(self, sent_before: float, waits: Waits) -> bool:
        delivery = self.delivery
        for sent in self._open:
            attempt = sent.attempt
            if attempt.sent_at < sent_before and (attempt.is_check or delivery.plan.quick):
                key = sent.links, delivery.plan.is_quick_write
                waits[key] = min(attempt.sent_at, waits.get(key, math.inf))
        return delivery.may_hedge

    # Events from a member

    def answered(self, sent: "Sent", reply: bytes) -> None:
        now, delivery, attempt = self._context.now(), self.delivery, sent.attempt
        try:
            if (header := header_of(reply)) is not None and (fault := delivery.fault_in(attempt, header)):
                self.failed(sent, fault)
                return
            self._open.remove(sent)
            delivery.answered(attempt, reply, now)
            if len(reply) > LONG_REPLY_BYTES:
                self._context.members.long_reply(attempt.sent_at, len(reply))
            if header is not None:
                # First, so that the caller's next read is checked against this revision.
                plan = delivery.plan
                if plan.is_quick_write and len(delivery.request) > LARGE_WRITE_BYTES:
                    self._context.members.large_write(attempt.member)
                seconds = now - attempt.sent_at if plan.quick else None
                self._context.members.answered(attempt.member, header, seconds, write=plan.is_quick_write)
        except Exception as error:
            self._broke(error)
        self._advance(now)

    def failed(self, sent: "Sent", failure: Failure) -> None:
        now, members, member = self._context.now(), self._context.members, sent.attempt.member
        try:
            self._open.remove(sent)
            verdict = self.delivery.failed(sent.attempt, failure, now)
            if failure is outcomes.STALE_REPLY:
                members.answered_stale(member)
            elif verdict.retryable and not verdict.at_once:
                members.attempt_failed(member, verdict)
        except Exception as error:
            self._broke(error)
        self._advance(now)

    def long_reply(self, sent: "Sent", size: int, start: bytes, rest: UpstreamStream) -> StreamSink | None:
        delivery, attempt, header = self.delivery, sent.attempt, header_of(start)
        if not delivery.may_reply_in_parts or header is None or self._asker is None:
            return None
        if fault := delivery.fault_in(attempt, header):
            rest.cancel()
            self.failed(sent, fault)
            return None
        sink = self._asker.take_long_reply(sent.links, size, start, rest)
        if sink is not None:
            self.hand_over(sent)
            self._context.members.long_reply(attempt.sent_at, size)
            self._context.members.answered(attempt.member, header, None, write=False)
        return sink

    def hand_over(self, sent: "Sent") -> None:
        """End the call, and leave this attempt open for someone else to read."""
        now = self._context.now()
        self._open.remove(sent)
        self.delivery.answered(sent.attempt, b"", now)
        self._end(now)

    # Steps

    def _advance(self, now: float) -> None:
        asker = self._asker
        if asker is None:
            return
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        try:
            step = self.delivery.next_step(now)
            if isinstance(step, Attempt):
                self._send(step)
                if step.member.ejected:
                    self._advance(now)  # No event will come to say that it is stuck.
            elif isinstance(step, Wait):
                if step.until < math.inf:
                    self._timer = self._context.loop.call_at(step.until, self.wake)
                if step.stuck:
                    asker.stuck()
            else:
                self._end(now)
                asker.answer(step)
        except Exception as error:
            self._broke(error, asker)

    def _send(self, attempt: Attempt) -> None:
        if self.delivery.plan.may_be_long:
            self._context.members.list_sent(self, attempt.sent_at)
        links = self._context.members.links_of(attempt.member)
        stats, endpoint = self.delivery.stats, attempt.member.endpoint
        if endpoint not in stats.endpoints:
            stats.endpoints += (endpoint,)
        metadata = links.metadata_for(self.delivery.caller, needs_leader=attempt.needs_leader)
        if not attempt.is_check:
            self._send_request(attempt, links, metadata)
            return
        sent = Sent(self, attempt, links)
        sent.upstream = links.calls.call(methods.RANGE.path, metadata, attempt.deadline, QUORUM_READ, sent)
        self._open.append(sent)

    def _send_request(self, attempt: Attempt, links: MemberLinks, metadata: Metadata) -> None:
        delivery, sent = self.delivery, Sent(self, attempt, links)
        sent.upstream = links.calls.call(
            delivery.method.path, metadata, attempt.deadline, delivery.request, sent
        )
        self._open.append(sent)
        if delivery.needs_this_answer:
            sent.upstream.keep_open()

    def _end(self, now: float) -> None:
        self._asker = None
        self._context.calls.remove(self)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._open:
            self._open.pop().upstream.cancel()
        if self.delivery.plan.may_be_long:
            self._context.members.list_ended(self)
        self.delivery.ended(now)

    def _broke(self, error: Exception, asker: Asker | None = None) -> None:
        failure = self._context.report_bug(error, self.delivery.method.name)
        if asker := asker or self._asker:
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
