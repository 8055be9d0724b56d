"""Calls on a link for a coroutine. Each raises `RpcError`, and cancelling it cancels the call."""

import asyncio
from collections.abc import Callable
from typing import Final

from etcd_retry_proxy._core.retry.outcomes import REOPEN
from etcd_retry_proxy._core.rpc import Failure, Metadata, Reply, RpcError
from etcd_retry_proxy._ports import Link, Upstream, UpstreamStream

_CROSSINGS: Final = 3


async def ask(link: Link, path: str, request: bytes, metadata: Metadata, timeout: float | None) -> bytes:
    deadline = _deadline(timeout)
    return await _result_of(lambda sink: link.call(path, metadata, deadline, request, sink))


async def first_message(
    link: Link, path: str, request: bytes, metadata: Metadata, timeout: float | None
) -> bytes:
    """Open a stream, send one message, and close the stream once one has come back."""
    deadline = _deadline(timeout)

    def start(sink: _Sink) -> Upstream:
        stream = link.stream(path, metadata, deadline, sink)
        stream.send(request)
        return stream

    return await _result_of(start)


async def _result_of(start: "Callable[[_Sink], Upstream]") -> bytes:
    """A call that crossed a balancer's routine GOAWAY was never sent, and the link has a new connection."""
    for _ in range(_CROSSINGS):
        try:
            return await (sink := _Sink()).result_of(start(sink))
        except RpcError as error:
            if not error.failure.never_sent:
                raise
    return await (sink := _Sink()).result_of(start(sink))


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else asyncio.get_running_loop().time() + timeout


class _Sink:
    def __init__(self) -> None:
        self._result: asyncio.Future[Reply | Failure] = asyncio.get_running_loop().create_future()

    async def result_of(self, upstream: Upstream) -> bytes:
        try:
            result = await self._result
        finally:
            upstream.cancel()
        if isinstance(result, Failure):
            raise RpcError(result)
        return result.body

    def on_reply(self, reply: bytes) -> None:
        if not self._result.done():
            self._result.set_result(Reply(reply))

    def on_failure(self, failure: Failure) -> None:
        if not self._result.done():
            self._result.set_result(failure)

    def on_long_reply(self, size: int, start: bytes, rest: UpstreamStream) -> None:
        return None

    def on_message(self, message: bytes) -> None:
        self.on_reply(message)

    def on_writable(self) -> None:
        pass

    def on_end(self, failure: Failure | None) -> None:
        self.on_failure(failure or REOPEN)
