"""gRPC's health service, answered from the proxy's own readiness."""

import asyncio
from collections.abc import Callable
from typing import Final

from etcd_retry_proxy._awaitable_ports import Stream
from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb

_POLL_SECONDS: Final = 0.5
_UNKNOWN_SERVICE: Final = Failure(Code.NOT_FOUND, "unknown service", Origin.PROXY, reason="answer")


def check(request: bytes, *, ready: bool) -> bytes:
    if pb.HealthRequest.FromString(request).service:
        raise RpcError(_UNKNOWN_SERVICE)
    return _reply(pb.HealthResponse.SERVING if ready else pb.HealthResponse.NOT_SERVING)


async def watch(request: bytes, client: Stream, is_ready: Callable[[], bool]) -> None:
    unknown = pb.HealthRequest.FromString(request).service and _reply(pb.HealthResponse.SERVICE_UNKNOWN)
    sent = None
    while True:
        if (reply := unknown or check(b"", ready=is_ready())) != sent:
            await client.send(reply)
            sent = reply
        await asyncio.sleep(_POLL_SECONDS)


def _reply(status: pb.HealthResponse.Status) -> bytes:
    return pb.HealthResponse(status=status).SerializeToString()
