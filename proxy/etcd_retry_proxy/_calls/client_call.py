"""A client's unary call, from its arrival to its one answer and its one record."""

from typing import Protocol

from etcd_retry_proxy._calls.call import Asker, Call
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.relay import Relay
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.delivery import Delivery
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.patience import why_cancelled
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.versions import with_version_at_most
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import Responder, StreamSink, UpstreamStream


class Work(Protocol):
    def cancel(self) -> object: ...


class ClientCall(Asker):
    __slots__ = (
        *("_is_part", "arrived_at", "caller", "context", "method"),
        *("request", "responder", "size", "story", "work"),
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
        self.story = CallEnded(method.name, None, None)
        self._is_part = False
        self.work: Work | None = None
        """What is being done for it now."""
        self.size = len(request)
        context.request_bytes += self.size
        context.unanswered += not method.plan.blocks

    def become_part_of(self, story: CallEnded) -> None:
        """It is a step of a Lock or the like. What it goes through is told in that call's record."""
        self.story, self._is_part = story, True

    def take_request(self) -> bytes:
        request, self.request = self.request, b""
        return request

    def forward(self, request: bytes, now: float) -> None:
        """Send it under the default rules."""
        context, method = self.context, self.method
        plan = method.plan_for(request)
        delivery = Delivery(context.world, method, plan, request, self.caller, self.arrived_at, self.story)
        call = self.work = Call(context, delivery, self)
        call.start(now)

    def answer(self, result: Reply | Failure) -> None:
        responder = self.responder
        if responder is None:
            return
        if isinstance(result, Reply):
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
        self._end(why_cancelled(self.caller, self.context.now()))

    def on_writable(self) -> None:
        if isinstance(self.work, Relay):
            self.work.client_writable()

    def _end(self, failure: Failure | None) -> None:
        if self.responder is None:
            return
        context, story = self.context, self.story
        self.responder = self.work = None
        context.request_bytes -= self.size
        context.unanswered -= not self.method.plan.blocks
        if not self._is_part:
            story.failure, story.seconds = failure, context.now() - self.arrived_at
            context.emit(story)


class StatusCall(ClientCall):
    """kube-apiserver turns features on from this one answer, so it names no version that a member lacks."""

    __slots__ = ()

    def answer(self, result: Reply | Failure) -> None:
        if isinstance(result, Reply):
            result = Reply(with_version_at_most(result.body, self.context.members.cluster.lowest_version))
        super().answer(result)
