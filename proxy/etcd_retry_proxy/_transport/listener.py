"""Serves a `Service` over gRPC: the addresses, who is calling, and streams."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import grpc
from grpc import aio

from etcd_retry_proxy._awaitable_ports import Service
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.admission import CALLS_PER_TURN, Admission
from etcd_retry_proxy._core.rpc import Caller, RpcError
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import unix_socket
from etcd_retry_proxy._transport.batches import Incoming, Server
from etcd_retry_proxy._transport.unary import UnaryCalls
from etcd_retry_proxy._transport.upstream import METADATA_LIMIT_BYTES

_OPTIONS: Final = (
    # Otherwise a second server binds the same port silently.
    ("grpc.so_reuseport", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_metadata_size", METADATA_LIMIT_BYTES),
    ("grpc.absolute_max_metadata_size", METADATA_LIMIT_BYTES),
    # By default a burst past 1,000 calls is cancelled at random.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # A request past this size stays with its sender until it is read, which bounds a queue's memory.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 32 << 10),
    # Any client's pings that etcd takes, we take.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds clients that vanished without closing their connection.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_STATUS_CODES: Final = {code.value[0]: code for code in grpc.StatusCode}
# Calls must be accepted faster than they are started, or the excess would never be seen.
_ACCEPTED_PER_TURN: Final = 8 * CALLS_PER_TURN
_UNTIL_STOPPED_SECONDS: Final = 86_400.0
# grpcio wraps a deadline past the year 2262, such as Go's longest, into the past.
_LONGEST_TIMEOUT_SECONDS: Final = 365 * 86_400.0
_UNSENDABLE: Final = re.compile("[^ -~]")


class Listener:
    def __init__(self, service: Service, settings: Settings, pem: Callable[[], Pem]) -> None:
        self._settings = settings
        self._pem = pem
        self._claims = contextlib.ExitStack()
        self._stopping: asyncio.Task[None] | None = None
        options = (*_OPTIONS, ("grpc.max_receive_message_length", settings.max_request_bytes))
        self._admission: Admission[Incoming] = Admission(settings.max_held_calls)
        callers = _Callers(settings)
        unary = UnaryCalls(service, self._admission, callers.of)
        streams = _Streams(service, callers, self._admission.streamed)
        self._server = Server(options, streams, unary.handlers, unary.arrived, at_once=_ACCEPTED_PER_TURN)

    async def start(self) -> None:
        """Raises OSError, with a message for the user, if an address cannot be had."""
        for address in self._settings.listen:
            try:
                self._bind(address)
            except OSError as error:
                raise OSError(f"cannot listen on '{address}': {error.strerror or error}") from None
        await self._server.start()

    def has_waiting_calls(self) -> bool:
        return self._admission.waiting > 0

    def stop_accepting(self) -> None:
        self._stopping = asyncio.create_task(self._server.shutdown(_UNTIL_STOPPED_SECONDS))

    async def close(self) -> None:
        """End what is still open with UNAVAILABLE: clients resume their streams, and repeat no write."""
        await self._server.shutdown(None)
        if self._stopping is not None:
            await self._stopping
        self._claims.close()

    def _bind(self, address: Address) -> None:
        if address.scheme == "unix":
            self._claims.enter_context(unix_socket.claim(Path(address.host)))
            with unix_socket.owner_only():
                self._server.listen(f"unix:{address.host}")
            return
        # gRPC does not say why a bind fails, and is content if any one of a name's addresses is free.
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((address.host, address.port))
        self._server.listen(address.authority, self._credentials() if address.scheme == "https" else None)

    def _credentials(self) -> grpc.ServerCredentials:
        in_use = self._pem()

        def configuration(pem: Pem) -> grpc.ServerCertificateConfiguration:
            assert pem.key is not None
            assert pem.cert is not None
            return grpc.ssl_server_certificate_configuration([(pem.key, pem.cert)], pem.ca)

        def fetch() -> Any:
            """Runs on one of gRPC's threads for each new connection. None means no change."""
            nonlocal in_use
            before, in_use = in_use, self._pem()
            return None if in_use is before else configuration(in_use)

        return grpc.dynamic_ssl_server_credentials(configuration(in_use), fetch, in_use.ca is not None)


class _Callers:
    def __init__(self, settings: Settings) -> None:
        self._now = asyncio.get_running_loop().time
        self._allowed_names = {name.encode() for name in settings.allowed_cn}
        # With no certificate there is no identity to lend.
        self._trusts_all = settings.cert is None or all(
            address.scheme == "unix" for address in settings.listen
        )

    def of(self, context: Any) -> Caller:
        remaining = context.time_remaining()
        deadline = None if remaining is None else self._now() + min(remaining, _LONGEST_TIMEOUT_SECONDS)
        metadata = tuple(
            [
                # gRPC takes bytes in a text header that it then refuses to send. A token stays invalid.
                (key, value if isinstance(value, bytes) else _UNSENDABLE.sub("?", value))
                for key, value in context.invocation_metadata()
                if key != "user-agent"
            ]
        )
        trusted = (
            self._trusts_all
            or context.peer().startswith("unix:")
            or not self._allowed_names.isdisjoint(context.auth_context().get("x509_common_name", ()))
        )
        return Caller(metadata, deadline, trusted)


class _Streams(grpc.GenericRpcHandler):
    def __init__(self, service: Service, callers: _Callers, on_send: Callable[[], None]) -> None:
        self._service = service
        self._callers = callers
        self._on_send = on_send

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        handler = self._service.stream_handler(handler_call_details.method)

        async def handle(_requests: object, context: Any) -> None:
            try:
                await handler(self._callers.of(context), _ClientStream(context, self._on_send))
            except RpcError as error:
                failure = error.failure
                await context.abort(_STATUS_CODES[failure.code], failure.message, failure.trailers)

        return grpc.stream_stream_rpc_method_handler(handle)


class _ClientStream:
    def __init__(self, context: Any, on_send: Callable[[], None]) -> None:
        self._context = context
        self._on_send = on_send

    async def send(self, message: bytes) -> None:
        self._on_send()
        try:
            await self._context.write(message)
        except aio.BaseError as error:
            raise ConnectionError from error

    async def receive(self) -> bytes | None:
        try:
            message = await self._context.read()
        except aio.BaseError as error:
            raise ConnectionError from error
        return None if message is aio.EOF else message
