"""One call that is awaited, for code that is not on a client's path."""

import asyncio

from etcd_retry_proxy._core.rpc import Failure, Metadata, RpcError
from etcd_retry_proxy._ports import Link, UpstreamStream


class _Sink:
    def __init__(self) -> None:
        self.end: asyncio.Future[bytes | Failure] = asyncio.get_running_loop().create_future()

    def on_reply(self, reply: bytes | Failure) -> None:
        if not self.end.done():
            self.end.set_result(reply)

    def on_failure(self, failure: Failure) -> None:
        self.on_reply(failure)

    def on_long_reply(self, size: int, start: bytes, rest: UpstreamStream) -> None:
        return None


async def ask(link: Link, path: str, request: bytes, metadata: Metadata, timeout: float) -> bytes:
    """Raises RpcError."""
    sink = _Sink()
    call = link.call(path, metadata, asyncio.get_running_loop().time() + timeout, request, sink)
    try:
        end = await sink.end
    finally:
        call.cancel()
    if isinstance(end, Failure):
        raise RpcError(end)
    return end
