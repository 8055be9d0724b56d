"""A call on the service, as something to await. To the service, this is one more transport."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Final, Self, cast

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Caller, Failure, RpcError
from etcd_retry_proxy._ports import CallHandler, Service, StreamHandler

_BACKLOG_BYTES: Final = 64 << 10


async def unary(service: Service, path: str, caller: Caller, request: bytes) -> bytes:
    """Raises `RpcError`. Cancelling this cancels the call."""
    with AwaitedCall() as call:
        call.attach(service.call(path, caller, request, call))
        (reply,) = [reply async for reply in call.replies()]
        return reply


class AwaitedCall:
    """Both a `Responder` and a `ClientStream`. Leaving its `with` block cancels it, unless it has ended."""

    def __init__(self, *, takes_parts: bool = False, at_once: Callable[[bytes], bool] | None = None) -> None:
        """`at_once` is offered each reply that no other is ahead of, and says whether it has taken it."""
        self._takes_parts, self._at_once = takes_parts, at_once
        self.long_size: int | None = None
        """Set if the replies are the parts of one."""
        self._handler: CallHandler | None = None
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._ended = False
        self._failure: Failure | None = None
        self._news = asyncio.Event()
        self._takes_requests = asyncio.Event()
        self._takes_requests.set()

    # For the gateway

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort(outcomes.CALLER_GAVE_UP)
        self._count(-self._backlog_bytes)
        self._backlog.clear()

    def abort(self, failure: Failure) -> None:
        handler = self._handler
        self.end(failure)
        if handler is not None:
            handler.on_cancel()

    def attach(self, handler: CallHandler) -> None:
        if not self._ended:
            self._handler = handler

    async def deliver(self, request: bytes | None) -> None:
        """Give the service a stream's next request, or None after the last."""
        while not self._takes_requests.is_set():
            await self._takes_requests.wait()
        if (handler := cast(StreamHandler | None, self._handler)) is None:
            return
        if request is None:
            handler.on_half_close()
        else:
            handler.on_message(request)

    async def replies(self) -> AsyncIterator[bytes]:
        """Raises `RpcError` after the last one, if the call failed."""
        while self._backlog or not self._ended:
            if not self._backlog:
                self._news.clear()
                await self._news.wait()
                continue
            yield self._backlog[0]
            was_behind = not self.writable
            self._count(-len(self._backlog.popleft()))
            if was_behind and self.writable and self._handler is not None:
                self._handler.on_writable()
        if self._failure is not None:
            raise RpcError(self._failure)

    def _count(self, size: int) -> None:
        self._backlog_bytes += size
        account.replies.bytes += size

    # For the service

    @property
    def writable(self) -> bool:
        return self._backlog_bytes < _BACKLOG_BYTES

    def send(self, message: bytes) -> None:
        if not self._ended and (self._backlog or self._at_once is None or not self._at_once(message)):
            self._backlog.append(message)
            self._count(len(message))
            self._news.set()

    def end(self, failure: Failure | None) -> None:
        if not self._ended:
            self._ended, self._failure, self._handler = True, failure, None
            self._news.set()

    def pause(self) -> None:
        self._takes_requests.clear()

    def resume(self) -> None:
        self._takes_requests.set()

    def reply(self, reply: bytes) -> None:
        self.send(reply)
        self.end(None)

    def fail(self, failure: Failure) -> None:
        self.end(failure)

    def reply_in_parts(self, size: int, head: bytes) -> Self | None:
        if self._ended or not self._takes_parts:
            return None
        self.long_size = size
        self.send(head)
        return self
