"""One HTTP/1.1 connection: answers its requests one after another, in a task that ends with it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final, cast

from etcd_retry_proxy._client_names import name_of_client
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._gateway.answers import BadHttp
from etcd_retry_proxy._gateway.exchange import Body, Exchange, Response
from etcd_retry_proxy._gateway.limits import Limits
from etcd_retry_proxy._gateway.parsing import Head
from etcd_retry_proxy._gateway.peer import Peer
from etcd_retry_proxy._share import Share

_UNREADABLE: Final = Head("", "", "", {})


class Connection(asyncio.Protocol):
    def __init__(
        self,
        answer: Callable[[Exchange], Awaitable[None]],
        trusted: bool,
        limits: Limits,
        share: Share,
        open_connections: set["Connection"],
    ) -> None:
        self._answer, self._trusted = answer, trusted
        self._limits, self._share = limits, share
        self._open_connections = open_connections
        self._response: Response | None = None
        self._stopping = False
        self._idle_since = time.monotonic()
        self._abort_timer: asyncio.TimerHandle | None = None
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client = name_of_client(transport)
        self._peer = Peer(self._transport, self._limits, self._share)
        self._open_connections.add(self)
        self._task = asyncio.create_task(self._serve())
        self._task.add_done_callback(self._close)

    def data_received(self, data: bytes) -> None:
        self._peer.received(data)

    def pause_writing(self) -> None:
        self._peer.writable.clear()

    def resume_writing(self) -> None:
        self._peer.writable.set()

    def eof_received(self) -> None:
        # Like etcd, take a client that closes its sending side as gone. Nothing else tells that it gave up.
        self._transport.close()
        self._task.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self.closed.set()
        self._task.cancel()
        if self._abort_timer is not None:
            self._abort_timer.cancel()

    @property
    def owes_a_reply(self) -> bool:
        if self._response is not None:
            return not self._response.is_open_ended
        is_in_use = time.monotonic() - self._idle_since < self._limits.next_request_seconds
        return is_in_use or self._transport.get_write_buffer_size() > 0

    def stop_after_next_reply(self) -> None:
        """A close that no reply has announced could cross a request, which would fail."""
        self._stopping = True
        if self._response is not None:
            self._response.announce_close()

    def stop_now(self) -> None:
        self._task.cancel()

    def _close(self, task: asyncio.Task[None]) -> None:
        loop = task.get_loop()
        if not task.cancelled() and (error := task.exception()):
            loop.call_exception_handler({"message": "an HTTP request failed", "exception": error})
        if not self.closed.is_set():
            self._transport.close()
            # `close` waits for the client to read what is left, which it may never do.
            self._abort_timer = loop.call_later(self._limits.stall_seconds, self._transport.abort)

    async def _serve(self) -> None:
        try:
            while await self._serve_one(await self._next_head()):
                pass
        except BadHttp as error:
            (self._response or Response(_UNREADABLE, self._peer)).give_up(error.answer)
            await self._peer.linger()
        except TimeoutError:
            self._transport.abort()  # The client is idle, or has stopped reading.

    async def _next_head(self) -> Head:
        async with asyncio.timeout(self._limits.idle_seconds):
            await self._peer.has_input()
        try:
            async with asyncio.timeout(self._limits.request_seconds):
                return cast(Head, await self._peer.next_event())
        except TimeoutError:
            raise BadHttp(408, "the request's headers took too long to arrive") from None

    async def _serve_one(self, head: Head) -> bool:
        """Whether the connection can carry another request."""
        body = Body(head, self._peer, self._limits)
        response = self._response = Response(head, self._peer)
        if self._stopping:
            response.announce_close()
        try:
            await self._answer(
                Exchange(head, body, response, self._trusted, self._limits, self._share, self._client)
            )
        except RpcError as error:
            response.keep_alive &= body.complete
            response.fail(error.failure)
        except (BadHttp, TimeoutError):
            raise
        except BaseException as error:
            # A write may be on its way. Some clients send it again if the connection closes with no answer.
            response.keep_alive = False
            response.fail(outcomes.BUG if isinstance(error, Exception) else outcomes.OUTCOME_UNKNOWN)
            raise
        finally:
            body.close()
        self._response, self._idle_since = None, time.monotonic()
        if not body.complete:
            await self._peer.linger()
            return False
        await asyncio.sleep(0)  # Pipelined requests that are refused at once would keep the loop.
        await response.drained(self._limits.stall_seconds)
        return response.keep_alive
