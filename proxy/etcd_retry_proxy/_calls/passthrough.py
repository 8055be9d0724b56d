"""Streams that cannot be resumed: server streams, and methods that we do not know."""

from typing import cast

from etcd_retry_proxy._calls.call import Call, Sent
from etcd_retry_proxy._calls.client_stream import PlainStream
from etcd_retry_proxy._calls.relay import Relay
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.steps import Attempt, Request
from etcd_retry_proxy._core.rpc import Failure, Metadata
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import UpstreamStream


def _request(stream: PlainStream, body: bytes) -> Request:
    method = stream.method
    return Request(method, method.plan_for(body), body, stream.caller, stream.arrived_at, stream.stats)


class ServerStream(PlainStream):
    """It is retried until its first message. Messages of two attempts cannot be joined."""

    def on_request(self, request: bytes) -> None:
        call = self.work = _UntilFirstMessage(self.context, _request(self, request), self)
        call.start(self.context.now())

    def relay(self, links: MemberLinks, upstream: UpstreamStream) -> Relay:
        relay = Relay(self.context, links, upstream, self.client, lambda failure: failure, self.end)
        self.work = relay
        return relay


class _UntilFirstMessage(Call):
    def _send_request(self, attempt: Attempt, body: bytes, links: MemberLinks, metadata: Metadata) -> None:
        sent = _SentStream(self, attempt, links)
        # A snapshot is bulk, and must not delay the watches on the link for streams.
        upstream = sent.upstream = links.calls.stream(
            self.request.method.path, metadata, attempt.deadline, sent
        )
        self._open.append(sent)
        upstream.send(body)
        upstream.half_close()

    def first_message_came(self, sent: Sent) -> Relay:
        stream = cast(ServerStream, self._asker)
        self.hand_over(sent)
        return stream.relay(sent.links, cast(UpstreamStream, sent.upstream))


class _SentStream(Sent):
    _relay: Relay | None = None

    def on_message(self, message: bytes) -> None:
        if self._relay is None:
            self._relay = cast(_UntilFirstMessage, self.call).first_message_came(self)
        self._relay.on_message(message)

    def on_writable(self) -> None:
        pass

    def on_end(self, failure: Failure | None) -> None:
        if self._relay is not None:
            self._relay.on_end(failure)
        elif failure is None:
            self.on_reply(b"")
        else:
            self.on_failure(failure)


class UnknownMethod(PlainStream):
    """It is sent once, to the leader, as it came: it may be a write."""

    _upstream: UpstreamStream | None = None

    def start(self) -> None:
        self.client.pause()
        call = self.work = _UntilSent(self.context, _request(self, b""), self)
        call.start(self.arrived_at)

    def open(self, links: MemberLinks, deadline: float | None) -> None:
        metadata = links.metadata_for(self.caller, needs_leader=False)
        sink = _Deferred()
        upstream = self._upstream = links.calls.stream(self.method.path, metadata, deadline, sink)
        upstream.keep_open()  # It may be a write, whose outcome only this attempt can tell.
        reword = outcomes.of_unlisted_method
        self.work = sink.relay = Relay(
            self.context, links, upstream, self.client, reword, self.end, waits_for_ever=True
        )
        self.client.resume()

    def on_message(self, message: bytes) -> None:
        assert self._upstream is not None
        self._upstream.send(message)
        if not self._upstream.writable:
            self.client.pause()

    def on_half_close(self) -> None:
        assert self._upstream is not None
        self._upstream.half_close()


class _UntilSent(Call):
    def _send_request(self, attempt: Attempt, body: bytes, links: MemberLinks, metadata: Metadata) -> None:
        stream = cast(UnknownMethod, self._asker)
        self._open.append(sent := Sent(self, attempt, links))
        self.hand_over(sent)
        stream.open(links, attempt.deadline)


class _Deferred:
    """A stream needs its sink, and a relay its stream."""

    relay: Relay

    def on_message(self, message: bytes) -> None:
        self.relay.on_message(message)

    def on_writable(self) -> None:
        self.relay.on_writable()

    def on_end(self, failure: Failure | None) -> None:
        self.relay.on_end(failure)
