"""Connections to members, over grpc.aio. grpcio's errors become `RpcError` here."""

import asyncio
import contextlib
import copy
import functools
import json
from collections.abc import Awaitable
from typing import Any, Final

import grpc
from grpc import aio

from etcd_retry_proxy._awaitable_ports import Link, UpstreamStream
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, Origin, RpcError
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport.batches import Outgoing

METADATA_LIMIT_BYTES: Final = 1 << 20

_OPTIONS: Final = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", METADATA_LIMIT_BYTES),
    ("grpc.absolute_max_metadata_size", METADATA_LIMIT_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    # Otherwise channels to one address share a connection, and its reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    # A DNS TXT record could bring a retry policy, which would send writes twice.
    ("grpc.service_config_disable_resolution", 1),
    # Dialling a name again must be able to reach another of its addresses.
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}),
    ),
    # etcd allows one ping per 5 s, and none without an open call (server/embed/etcd.go).
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 25_000),
    ("grpc.http2.ping_timeout_ms", 25_000),
    ("grpc.http2.max_pings_without_data", 0),
)

# How grpcio words a call that found no connection. The text is no contract, so a test pins it.
_NO_CONNECTION: Final = "failed to connect to all addresses"
# The status that it makes up when a write meets the end of its call.
_WRITE_FAILED: Final = "Internal error from Core"
_STATUS_LAG_SECONDS: Final = 0.02
# How it words a broken stream, under codes that would pass for the server's own.
_BROKEN_STREAM: Final = ("Stream removed", "RST_STREAM", "Received RST_STREAM", _WRITE_FAILED)
# A method that no server has. Calling it is the only way to learn why a connection fails.
_KNOCK: Final = "/etcd_retry_proxy.Link/Knock"

_READY: Final = grpc.ChannelConnectivity.READY
_NOT_CONNECTED: Final = Failure(Code.UNAVAILABLE, "the connection is closed", Origin.PROXY, never_sent=True)
_CUT_SHORT: Final = Failure(Code.UNAVAILABLE, "the connection was closed during the call", Origin.PROXY)


def dial(address: Address, pem: Pem | None = None) -> Link:
    """A link that is yet to connect. Each has a channel of its own, so a name is looked up anew."""
    if address.scheme == "unix":
        return _Link(aio.insecure_channel(f"unix:{address.host}", _OPTIONS))
    target = f"dns:///{address.authority.replace('%', '%25')}"
    if address.scheme == "http":
        return _Link(aio.insecure_channel(target, _OPTIONS))
    pem = pem or Pem()
    credentials = grpc.ssl_channel_credentials(pem.ca, pem.key, pem.cert)
    return _Link(aio.secure_channel(target, credentials, _OPTIONS))


class _Link:
    def __init__(self, channel: aio.Channel) -> None:
        self._channel = channel
        self._open_calls: set[_Reply | _Stream] = set()
        self._drained = asyncio.Event()
        self._closing = False

    async def connect(self, timeout: float) -> None:
        knock: Any = self._channel.unary_unary(_KNOCK)
        try:
            await knock(b"", timeout=timeout)
        except aio.AioRpcError as error:
            if not self._connected():
                raise RpcError(
                    Failure(Code.UNAVAILABLE, error.details() or "", Origin.PROXY, never_sent=True)
                ) from None

    async def lost(self) -> None:
        if self._connected():
            await self._channel.wait_for_state_change(_READY)

    def unary(self, path: str, request: bytes, metadata: Metadata, timeout: float | None) -> Awaitable[bytes]:
        reply = _Reply()
        if not self._connected():
            reply.set_exception(RpcError(_NOT_CONNECTED))
            return reply
        reply.call = Outgoing(self._channel, path, request, metadata, timeout, reply.end)
        reply.link = self
        self._open_calls.add(reply)
        return reply

    def stream(self, path: str, metadata: Metadata, timeout: float | None) -> UpstreamStream:
        if not self._connected():
            raise RpcError(_NOT_CONNECTED)
        call: Any = self._channel.stream_stream(path)(metadata=metadata, timeout=timeout)
        stream = _Stream(call, self)
        self._open_calls.add(stream)
        return stream

    async def close(self) -> None:
        self._closing = True
        try:
            if self._open_calls:
                await self._drained.wait()
        finally:
            # Closing the channel ends only the calls that grpc.aio knows of.
            for call in list(self._open_calls):
                if isinstance(call, _Reply):
                    call.cut_short()
            await self._channel.close(None)

    def _connected(self) -> bool:
        # A channel that lost its connection stays idle until it is used. Not using it keeps it from
        # reconnecting, perhaps to another server, behind our back. gRPC may still do so for a call that
        # the server refused unread; `lost` fires all the same, and the reply's header is checked.
        return not self._closing and self._channel.get_state() is _READY

    def _call_ended(self, call: "_Reply | _Stream") -> None:
        self._open_calls.discard(call)
        if self._closing and not self._open_calls:
            self._drained.set()


class _Reply(asyncio.Future[bytes]):
    """Cancelling it cancels its call at once."""

    call: Outgoing
    link: _Link

    def end(self, result: bytes | Failure) -> None:
        self._let_go()
        if isinstance(result, bytes):
            self.set_result(result)
        else:
            self.set_exception(_error_of(result))

    def cut_short(self) -> None:
        self.call.cancel()
        self.end(_CUT_SHORT)

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.call.cancel()
            self._let_go()
        return super().cancel(msg)

    def _let_go(self) -> None:
        self.link._call_ended(self)
        # Even an ended call keeps its socket open, and etcd waits for that before it hands over.
        del self.call


class _Stream:
    """When a write meets the end of its call, grpcio replaces the server's status with one of its own.

    The server's may come before that, and is then kept from the moment at which it came; or just after.
    """

    def __init__(self, call: Any, link: _Link) -> None:
        self._call = call
        self._link: _Link | None = link
        self._first_status: list[aio.AioRpcError] = []
        # The callback must not hold `self`, or every stream would wait for the cycle collector.
        call.add_done_callback(functools.partial(_keep_status, self._first_status))

    async def send(self, message: bytes) -> None:
        await self._write(self._call.write(message))

    async def half_close(self) -> None:
        await self._write(self._call.done_writing())

    async def _write(self, writing: Awaitable[None]) -> None:
        with contextlib.suppress(aio.AioRpcError, aio.BaseError, asyncio.InvalidStateError, RpcError):
            try:
                await writing
            except asyncio.CancelledError as error:
                raise _translate(error) from None

    async def receive(self) -> bytes | None:
        try:
            message = await self._read()
        except (aio.AioRpcError, asyncio.CancelledError) as error:
            raise _translate(error) from None
        return None if message is aio.EOF else message

    async def _read(self) -> Any:
        try:
            return await self._call.read()
        except aio.AioRpcError as error:
            if error.details() != _WRITE_FAILED:
                raise
        status = self._first_status[0]
        if status.code() is grpc.StatusCode.OK:
            return aio.EOF
        if status.details() != _WRITE_FAILED:
            raise copy.copy(status)  # Its own traceback would lead back to it, and keep the socket open.
        await asyncio.sleep(_STATUS_LAG_SECONDS)
        return await self._call.read()

    def cancel(self) -> None:
        if self._link is not None:
            self._call.cancel()
            self._link._call_ended(self)
            self._link = None


def _keep_status(kept: list[aio.AioRpcError], call: Any) -> None:
    async def status() -> None:
        trailers = await call.trailing_metadata()
        kept.append(aio.AioRpcError(await call.code(), aio.Metadata(), trailers, await call.details()))

    # The call is done, so nothing suspends. A task would run too late.
    with contextlib.suppress(StopIteration):
        status().send(None)


def _translate(error: aio.AioRpcError | asyncio.CancelledError) -> BaseException:
    if isinstance(error, asyncio.CancelledError):
        # grpcio also raises this when the call, not the task, was cancelled.
        task = asyncio.current_task()
        return error if task is not None and task.cancelling() else RpcError(_CUT_SHORT)
    trailers: Any = error.trailing_metadata() or ()
    return _error_of(Failure(Code(error.code().value[0]), error.details() or "", trailers=tuple(trailers)))


def _error_of(status: Failure) -> RpcError:
    """Tell gRPC's own statuses from the member's."""
    code, message = status.code, status.message
    if code is Code.UNAVAILABLE and message.startswith(_NO_CONNECTION):
        return RpcError(Failure(code, message, Origin.PROXY, never_sent=True))
    broken = code in (Code.UNKNOWN, Code.INTERNAL) and message.startswith(_BROKEN_STREAM)
    if broken or (code is Code.UNAVAILABLE and not message.startswith("etcdserver: ")):
        return RpcError(Failure(Code.UNAVAILABLE, message, Origin.PROXY))
    return RpcError(status)
