"""gRPC's health service, answered from the proxy's own readiness."""

from collections.abc import Callable
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._calls.client_stream import PlainStream
from etcd_retry_proxy._core.retry.outcomes import UNREADABLE
from etcd_retry_proxy._core.rpc import Code, Failure, Origin, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb

_UNKNOWN_SERVICE: Final = Failure(Code.NOT_FOUND, "unknown service", Origin.PROXY, reason="answer")


def check(request: bytes, *, ready: bool) -> Reply | Failure:
    try:
        if pb.HealthRequest.FromString(request).service:
            return _UNKNOWN_SERVICE
    except DecodeError:
        return UNREADABLE
    return _reply(pb.HealthResponse.SERVING if ready else pb.HealthResponse.NOT_SERVING)


class HealthWatch(PlainStream):
    is_ready: Callable[[], bool]

    def on_request(self, request: bytes) -> None:
        self._tell_if_changed(request, None)

    def _tell_if_changed(self, request: bytes, told: Reply | None) -> None:
        result = check(request, ready=self.is_ready())
        if result is _UNKNOWN_SERVICE:
            result = _reply(pb.HealthResponse.SERVICE_UNKNOWN)
        if isinstance(result, Failure):
            self.end(result)
            return
        if result != told and self.client.writable:
            self.client.send(result.body)
            told = result
        seconds = self.context.settings.timing.health_poll
        self.work = self.context.loop.call_later(seconds, self._tell_if_changed, request, told)


def _reply(status: pb.HealthResponse.Status) -> Reply:
    return Reply(pb.HealthResponse(status=status).SerializeToString())
