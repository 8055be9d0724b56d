"""One call of a client's, between grpc.aio's context and the service's handler."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, Final, cast

import grpc
from grpc import aio

from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._ports import CallHandler, Service, StreamHandler
from etcd_retry_proxy._transport.grpcio.flow import Flow, spawn

_STATUS_CODES: Final = {code.value[0]: code for code in grpc.StatusCode}


class ServedCall(Flow):
    """Both a `Responder` and a `ClientStream`."""

    def __init__(self, context: Any) -> None:
        super().__init__()
        self._context = context
        self._handler: CallHandler | None = None
        self._failure: Failure | None = None

    @property
    def ended(self) -> bool:
        return self._ended

    def reply(self, reply: bytes) -> None:
        self.send(reply)
        self.end(None)

    def fail(self, failure: Failure) -> None:
        self.end(failure)

    def reply_in_parts(self, size: int, head: bytes) -> None:
        return None

    def end(self, failure: Failure | None) -> None:
        if not self._ended:
            self._failure, self._handler = failure, None
            self._stop()

    async def run(self, service: Service, path: str, caller: Caller) -> None:
        """Return when the status is set. grpcio cancels this if the client goes."""
        context = self._context
        try:
            with self._answering_a_crash():
                if service.is_unary(path):
                    spawn(self._read_request(context, service, path, caller))
                else:
                    self._attach(service.stream(path, caller, self))
                    spawn(self._read_messages(context))
            with contextlib.suppress(aio.BaseError):  # The client has gone.
                await self._drain(context.write)
            if (failure := self._failure) is not None:
                context.set_code(_STATUS_CODES[failure.code])
                context.set_details(failure.message)
                context.set_trailing_metadata(failure.trailers)
        finally:
            handler, self._handler, self._context = self._handler, None, None
            self._stop()
            self._queue.clear()
            if handler is not None:
                handler.on_cancel()

    def _attach(self, handler: CallHandler) -> None:
        if not self._ended:
            self._handler = handler

    def _caught_up(self) -> None:
        if self._handler is not None:
            with self._answering_a_crash():
                self._handler.on_writable()

    async def _read_request(self, context: Any, service: Service, path: str, caller: Caller) -> None:
        request = await _next_message(context)
        if request is None:
            self.end(outcomes.NO_REQUEST)
        elif not self._ended:
            with self._answering_a_crash():
                self._attach(service.call(path, caller, request, self))

    async def _read_messages(self, context: Any) -> None:
        while not self._ended and await self._deliver_next(context):
            pass

    async def _deliver_next(self, context: Any) -> bool:
        # grpcio reads a cancelled call as half-closed, so `on_half_close` may come just before `on_cancel`.
        message = await _next_message(context)
        await self._unpaused()
        if (handler := cast(StreamHandler | None, self._handler)) is not None:
            with self._answering_a_crash():
                if message is None:
                    handler.on_half_close()
                else:
                    handler.on_message(message)
        return message is not None

    @contextlib.contextmanager
    def _answering_a_crash(self) -> Iterator[None]:
        """Or the client would hang."""
        try:
            yield
        except Exception as error:
            loop = asyncio.get_running_loop()
            loop.call_exception_handler({"message": "a call's handler failed", "exception": error})
            if self._handler is not None:
                loop.call_soon(self._handler.on_cancel)
            self.end(outcomes.BUG)


async def _next_message(context: Any) -> bytes | None:
    try:
        message = await context.read()
    except aio.BaseError:
        return None
    return None if message is aio.EOF else message
