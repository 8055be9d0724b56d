"""A client's unary call, from its arrival to its one answer and its one record."""

from typing import Protocol

from etcd_retry_proxy._calls.call import Asker, Call
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.meter import ByteCount, Meter
from etcd_retry_proxy._calls.relay import Relay
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.steps import Request
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.versions import with_version_at_most
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import Responder, StreamSink, UpstreamStream


class Work(Protocol):
    def cancel(self) -> object: ...


class ClientCall(Asker):
    __slots__ = (
        *("_bytes", "_is_part", "_relayed_at", "arrived_at", "caller", "context", "emit", "method"),
        *("request", "responder", "size", "stats", "work"),
    )

    def __init__(
        self, context: Context, method: Method, caller: Caller, request: bytes, responder: Responder
    ) -> None:
        self.context = context
        self.method = method
        self.caller = caller
        self.request = request
        """Whoever sends it takes it from here, so that it is in memory only once."""
        self.responder: Responder | None = responder
        """None once the call has ended."""
        self.arrived_at = context.now()
        self.stats = CallEnded(method.name, None, None, 0, 0, "", caller.client, len(request))
        self.emit = context.emit
        """Where its record goes."""
        self._bytes: ByteCount | None = None
        self._relayed_at: float | None = None
        self._is_part = False
        self.work: Work | None = None
        """What is being done for it now."""
        self.size = len(request)
        context.request_bytes += self.size
        context.unanswered += not method.plan.blocks

    def measure(self, meter: Meter) -> None:
        """It came from a client, and is no step of another call."""
        self._bytes = meter.bytes_of(self.method.name)
        self._bytes.received += self.size
        if meter.tallies:
            self.emit = meter.follow(self.method.name, self.caller.client, self.request)

    def become_part_of(self, stats: CallEnded) -> None:
        """It is a step of a Lock or the like. What it goes through is told in that call's record."""
        self.stats, self._is_part = stats, True

    def take_request(self) -> bytes:
        request, self.request = self.request, b""
        return request

    def forward(self, body: bytes, now: float) -> None:
        """Send it under the default rules."""
        method = self.method
        request = Request(method, method.plan_for(body), body, self.caller, self.arrived_at, self.stats)
        call = self.work = Call(self.context, request, self)
        call.start(now)

    def answer(self, result: Reply | Failure) -> None:
        responder = self.responder
        if responder is None:
            return
        if isinstance(result, Reply):
            self._count_reply(len(result.body))
            responder.reply(result.body)
            self._end(None)
        else:
            responder.fail(result)
            self._end(result)

    def take_long_reply(
        self, links: MemberLinks, size: int, start: bytes, rest: UpstreamStream
    ) -> StreamSink | None:
        client = None if self.responder is None else self.responder.reply_in_parts(size, start)
        if client is None:
            return None
        self._count_reply(size)
        self._relayed_at = self.context.now()
        relay = self.work = Relay(
            self.context, links, rest, client, outcomes.of_broken_reply, self._end, asks_again=True
        )
        return relay

    def refuse(self, failure: Failure) -> bool:
        """End it with no record of its own: refusals for overload come in bulk. False if it had ended."""
        if self.responder is None:
            return False
        self.responder.fail(failure)
        self.responder = None
        self.context.request_bytes -= self.size
        self.context.unanswered -= not self.method.plan.blocks
        return True

    def on_cancel(self) -> None:
        if self.work is not None:
            self.work.cancel()
        self.request = b""
        self._end(self.context.patience.why_cancelled(self.caller, self.context.now()))

    def on_writable(self) -> None:
        if isinstance(self.work, Relay):
            self.work.client_writable()

    def _count_reply(self, size: int) -> None:
        if self._bytes is not None:
            self._bytes.sent += size
            self.stats.reply_bytes = size

    def _end(self, failure: Failure | None) -> None:
        if self.responder is None:
            return
        context, stats = self.context, self.stats
        self.responder = self.work = None
        context.request_bytes -= self.size
        context.unanswered -= not self.method.plan.blocks
        if not self._is_part:
            now = context.now()
            stats.failure, stats.seconds = failure, now - self.arrived_at
            if self._relayed_at is not None:
                stats.relay_seconds = now - self._relayed_at
            self.emit(stats)


class StatusCall(ClientCall):
    """kube-apiserver turns features on from this one answer, so it names no version that a member lacks."""

    __slots__ = ()

    def answer(self, result: Reply | Failure) -> None:
        if isinstance(result, Reply):
            result = Reply(
                with_version_at_most(result.body, self.context.members.cluster.view.lowest_version)
            )
        super().answer(result)
