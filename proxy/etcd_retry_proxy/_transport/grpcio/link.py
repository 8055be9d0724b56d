"""A connection to a member, as a grpc.aio channel."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any, Final

import grpc
from grpc import aio

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, Origin, RpcError
from etcd_retry_proxy._ports import Cutter, Link, Pem, ReplySink, StreamSink, Upstream, UpstreamStream, Vet
from etcd_retry_proxy._transport.grpcio.dialling import open_channel
from etcd_retry_proxy._transport.grpcio.flow import COMMON_OPTIONS, LONGEST_TIMEOUT_SECONDS, Flow, spawn
from etcd_retry_proxy._transport.grpcio.statuses import WRITE_FAILED, attributed, status_of
from etcd_retry_proxy._transport.names import DialError

_NEVER_MS: Final = 2**31 - 1
_OPTIONS: Final = (
    *COMMON_OPTIONS,
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.lookahead_bytes", 256 << 10),
    ("grpc.enable_http_proxy", 0),
    # Otherwise channels to one address share a connection, and its reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC would send a call again after REFUSED_STREAM, which HAProxy says of requests that it has forwarded.
    ("grpc.enable_retries", 0),
    # No timer may close a connection: the link checks judge it, and a write may still be answered on it.
    ("grpc.client_idle_timeout_ms", _NEVER_MS),
    ("grpc.keepalive_time_ms", _NEVER_MS),
    ("grpc.keepalive_timeout_ms", _NEVER_MS),
    ("grpc.http2.ping_timeout_ms", _NEVER_MS),
    ("grpc.http2.settings_timeout", _NEVER_MS),
)

_STATUS_LAG_SECONDS: Final = 0.02

_READY: Final = grpc.ChannelConnectivity.READY
# grpcio raises CancelledError also when the call, not the task, was cancelled.
_CALL_ENDED: Final = (aio.AioRpcError, aio.BaseError, asyncio.InvalidStateError, asyncio.CancelledError)

_NOT_CONNECTED: Final = Failure(Code.UNAVAILABLE, "the connection is closed", Origin.PROXY, never_sent=True)
_CUT_SHORT: Final = Failure(Code.UNAVAILABLE, "the connection was closed during the call", Origin.PROXY)
_NOT_ONE_REPLY: Final = Failure(Code.UNAVAILABLE, "the call ended without exactly one reply", Origin.PROXY)


def dial(address: Address, pem: Pem | None = None, settings: Settings | None = None) -> Link:
    """A link that is yet to connect. Each has a channel of its own."""
    return _Link(functools.partial(open_channel, address, pem or Pem(), settings, _OPTIONS))


class _Link:
    def __init__(self, open_within: Callable[[float], Awaitable[aio.Channel]]) -> None:
        self.heard_at = -math.inf
        self._now = asyncio.get_running_loop().time
        self._open_within = open_within
        self._channel: Any = None
        self._calls: set[_Call] = set()
        self._lost = asyncio.Event()
        self._drained = asyncio.Event()

    @property
    def is_one_connection(self) -> bool:
        return True

    @property
    def is_idle(self) -> bool:
        return not self._calls

    async def connect(self, timeout: float) -> None:
        try:
            if not self._lost.is_set():
                self._channel = await self._open_within(timeout)
            if not self._connected():
                await self._close_channel()
                raise DialError(_NOT_CONNECTED.message)
        except DialError as error:
            self._lost.set()
            raise RpcError(Failure(Code.UNAVAILABLE, str(error), Origin.PROXY, never_sent=True)) from None
        self.heard()
        spawn(self._notice_loss())

    def poke(self) -> None:
        """A channel has one connection."""

    def renew_if(self, vet: Vet) -> None:
        """grpcio does not tell a polite end from a break."""

    async def lost(self) -> None:
        if self._connected():
            await self._lost.wait()

    def call(
        self, path: str, metadata: Metadata, deadline: float | None, request: bytes, sink: ReplySink
    ) -> Upstream:
        # As a stream of replies, because grpcio's unary call does not count them.
        return _Call(self, self._start(path, metadata, deadline, request), _OneReply(sink))

    def stream(
        self, path: str, metadata: Metadata, deadline: float | None, sink: StreamSink
    ) -> UpstreamStream:
        call = _Call(self, self._start(path, metadata, deadline, None), sink)
        spawn(call.write())
        return call

    def abandon(self) -> None:
        self._lost.set()
        for call in list(self._calls):
            if not call.kept_open:
                call.cut_short()

    async def close(self) -> None:
        self._lost.set()
        try:
            if self._calls:
                self._drained.clear()
                await self._drained.wait()
        finally:
            for call in list(self._calls):
                call.cut_short()
            await self._close_channel()

    async def _close_channel(self) -> None:
        if self._channel is not None:
            await self._channel.close(None)

    def heard(self) -> None:
        self.heard_at = self._now()

    def opened(self, call: "_Call") -> None:
        self._calls.add(call)

    def ended(self, call: "_Call") -> None:
        self._calls.discard(call)
        if not self._calls:
            self._drained.set()

    def _start(self, path: str, metadata: Metadata, deadline: float | None, request: bytes | None) -> Any:
        """grpcio's call, or None if there is no connection."""
        if not self._connected():
            return None
        timeout = None if deadline is None else min(deadline - self._now(), LONGEST_TIMEOUT_SECONDS)
        method = self._channel.stream_stream if request is None else self._channel.unary_stream
        return method(path)(request, metadata=metadata, timeout=timeout)

    def _connected(self) -> bool:
        # A channel that lost its connection stays idle until it is used. Not using it keeps it from
        # reconnecting, perhaps to another server, behind our back. gRPC may still do so for a call that
        # starts just then; `lost` fires all the same, and the reply's header is checked.
        return not self._lost.is_set() and self._channel is not None and self._channel.get_state() is _READY

    async def _notice_loss(self) -> None:
        with contextlib.suppress(aio.UsageError):  # The channel is closed already.
            await self._channel.wait_for_state_change(_READY)
        self._lost.set()


class _Call(Flow):
    def __init__(self, link: _Link, call: Any, sink: StreamSink) -> None:
        super().__init__()
        self.kept_open = False
        self._link = link
        self._call = call
        self._sink: StreamSink | None = sink
        if call is None:
            self._end_soon(_NOT_CONNECTED)
        else:
            link.opened(self)
            spawn(self._read(call))

    def keep_open(self) -> None:
        self.kept_open = True

    def half_close(self) -> None:
        self._finish_sending()

    def cut_with(self, cutter: Cutter) -> None:
        """grpcio gives out no message until it is whole."""

    def cancel(self) -> None:
        self._sink = None
        self._let_go()

    def cut_short(self) -> None:
        self._end_soon(_CUT_SHORT)

    async def write(self) -> None:
        if (call := self._call) is not None:
            with contextlib.suppress(*_CALL_ENDED):  # The reader reports it.
                await self._drain(call.write)
                await call.done_writing()

    def _caught_up(self) -> None:
        if self._sink is not None:
            self._sink.on_writable()

    async def _read(self, call: Any) -> None:
        first_status: list[Failure | None] = []
        call.add_done_callback(functools.partial(_keep_status, first_status))
        failure: Failure | None = _CUT_SHORT
        try:
            while await self._deliver_next(call):
                pass
            if call.done() and not self._ended:
                failure = await _true_status(call, first_status)
                if failure is None or failure.origin is Origin.ETCD:
                    self._link.heard()
        finally:
            if not self._ended:
                self._let_go()
                self._tell(failure)

    async def _deliver_next(self, call: Any) -> bool:
        try:
            message = await call.read()
        except _CALL_ENDED:
            return False
        if message is aio.EOF:
            return False
        self._link.heard()
        await self._unpaused()
        if self._ended or self._sink is None:
            return False
        self._sink.on_message(message)
        return True

    def _end_soon(self, failure: Failure) -> None:
        self._let_go()
        asyncio.get_running_loop().call_soon(self._tell, failure)

    def _tell(self, failure: Failure | None) -> None:
        sink, self._sink = self._sink, None
        if sink is not None:
            sink.on_end(failure)

    def _let_go(self) -> None:
        self._stop()
        self._queue.clear()
        self._link.ended(self)
        # Even an ended call keeps its socket open, and etcd waits for that before it hands over.
        call, self._call = self._call, None
        if call is not None:
            call.cancel()


class _OneReply:
    """Reads a stream as the reply to a unary call."""

    def __init__(self, sink: ReplySink) -> None:
        self._sink = sink
        self._reply = b""
        self._count = 0

    def on_message(self, message: bytes) -> None:
        self._reply = message
        self._count += 1

    def on_writable(self) -> None:
        pass

    def on_end(self, failure: Failure | None) -> None:
        if failure is None and self._count == 1:
            self._sink.on_reply(self._reply)
        else:
            self._sink.on_failure(failure or _NOT_ONE_REPLY)


def _keep_status(kept: list[Failure | None], call: Any) -> None:
    # The call is done, so nothing suspends. A task would run too late.
    try:
        status_of(call).send(None)
    except StopIteration as end:
        kept.append(end.value)


async def _true_status(call: Any, first_status: list[Failure | None]) -> Failure | None:
    """When a write meets the end of its call, grpcio replaces the member's status with one of its own.

    The member's may come before that, and was then kept at the moment at which it came; or just after.
    """
    status = first_status[0] if first_status else await status_of(call)
    if status is not None and status.message == WRITE_FAILED:
        await asyncio.sleep(_STATUS_LAG_SECONDS)
        status = await status_of(call)
    return status and attributed(status)
