"""Serves a `Service` with grpc.aio: the addresses, and who is calling."""

import asyncio
import contextlib
import functools
import re
import socket
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import grpc
from grpc import aio

from etcd_retry_proxy._client_names import name_at
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.records import Emit, Problem
from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._ports import Http1, Pem, Service
from etcd_retry_proxy._transport import activation, descriptors, peers, unix_socket
from etcd_retry_proxy._transport.grpcio.flow import COMMON_OPTIONS, LONGEST_TIMEOUT_SECONDS
from etcd_retry_proxy._transport.grpcio.served import ServedCall

_OPTIONS: Final = (
    *COMMON_OPTIONS,
    # Otherwise a second server binds the same port silently.
    ("grpc.so_reuseport", 0),
    # By default a burst past 1,000 calls is cancelled at random.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # grpc.aio takes one call for each turn of the loop, and by default cancels those that have waited 30 s.
    ("grpc.server_max_unrequested_time_in_server", 86_400),
    # A request past this size stays with its sender until it is read, which bounds a queue's memory.
    ("grpc.http2.lookahead_bytes", 32 << 10),
    # Any client's pings that etcd takes, we take.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds clients that vanished without closing their connection.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_UNTIL_STOPPED_SECONDS: Final = 86_400.0
_LAST_ANSWERS_SECONDS: Final = 1.0
_UNSENDABLE: Final = re.compile("[^ -~]")


class Listener:
    def __init__(
        self,
        service: Service,
        settings: Settings,
        pem: Callable[[], Pem],
        http1: Http1 | None = None,
        emit: Emit | None = None,
    ) -> None:
        """`http1` is ignored, since grpcio cannot hand a connection over."""
        self._settings = settings
        self._pem = pem
        self._claims = contextlib.ExitStack()
        self._stopping: asyncio.Task[None] | None = None
        options = (
            *_OPTIONS,
            ("grpc.max_receive_message_length", settings.max_request_bytes),
            ("grpc.max_allowed_incoming_connections", min(descriptors.for_clients(), 2**31 - 1)),
        )
        self._calls = _AnyMethod(service, settings, pem, emit or (lambda _: None))
        self._server = aio.server(handlers=[self._calls], options=options)

    @property
    def connections(self) -> int | None:
        return None

    async def start(self) -> None:
        if activation.passed_descriptors():
            raise OSError("--transport grpcio cannot serve on systemd's sockets; disable the socket unit")
        for address in self._settings.listen:
            try:
                self._bind(address)
            except (OSError, RuntimeError) as error:
                self._claims.close()
                cause = getattr(error, "strerror", None) or error
                raise OSError(f"cannot listen on '{address}': {cause}") from None
        await self._server.start()

    def stop_accepting(self) -> None:
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._server.stop(_UNTIL_STOPPED_SECONDS))

    async def drain(self) -> None:
        await self._calls.answers_sent()

    async def close(self) -> None:
        await self._calls.answers_sent()
        await self._server.stop(None)
        if self._stopping is not None:
            await self._stopping
        self._claims.close()

    def _bind(self, address: Address) -> None:
        if address.scheme == "unix":
            self._claims.enter_context(unix_socket.claim(Path(address.host)))
            with unix_socket.owner_only():
                self._server.add_insecure_port(f"unix:{address.host}")
            return
        # gRPC does not say why a bind fails, and is content if any one of a name's addresses is free.
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((address.host, address.port))
        if address.scheme == "https":
            self._server.add_secure_port(address.authority, self._credentials())
        else:
            self._server.add_insecure_port(address.authority)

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


class _AnyMethod(grpc.GenericRpcHandler):
    """Takes every call as a two-way stream. A unary handler would take a missing request for an empty one."""

    def __init__(self, service: Service, settings: Settings, pem: Callable[[], Pem], emit: Emit) -> None:
        self._service = service
        self._pem = pem
        self._emit = emit
        self._open: dict[asyncio.Task[Any], ServedCall] = {}
        self._allowed_names = {name.encode() for name in settings.allowed_cn}
        # With no certificate there is no identity to lend.
        self._trusts_all = settings.cert is None or all(
            address.scheme == "unix" for address in settings.listen
        )

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        serve = functools.partial(self._serve, handler_call_details.method)
        return grpc.stream_stream_rpc_method_handler(serve)

    async def answers_sent(self) -> None:
        """Stopping the server would drop an answer that is still on its way."""
        if answered := [task for task, call in self._open.items() if call.ended]:
            await asyncio.wait(answered, timeout=_LAST_ANSWERS_SECONDS)

    async def _serve(self, path: str, _requests: object, context: Any) -> None:
        # gRPC lets nobody look at a certificate during the handshake, so each call is checked.
        if (pem := self._pem()).revoked and (why := peers.why_revoked(_serials_of(context), pem)):
            self._emit(Problem(peers.CALLER_REFUSED, f"its certificate {why}"))
            await context.abort(grpc.StatusCode.UNAVAILABLE, "etcd-retry-proxy: the certificate is revoked")
        # The task goes on to send the status.
        task = asyncio.current_task()
        assert task is not None
        call = self._open[task] = ServedCall(context)
        task.add_done_callback(self._open.pop)
        await call.run(self._service, path, self._caller_of(context))

    def _caller_of(self, context: Any) -> Caller:
        deadline = None
        if (remaining := context.time_remaining()) is not None:
            deadline = asyncio.get_running_loop().time() + min(remaining, LONGEST_TIMEOUT_SECONDS)
        metadata = tuple(
            # gRPC takes bytes in a text header that it then refuses to send. A token stays invalid.
            (key, value if isinstance(value, bytes) else _UNSENDABLE.sub("?", value))
            for key, value in context.invocation_metadata()
            if key != "user-agent"
        )
        trusted = (
            self._trusts_all
            or context.peer().startswith("unix:")
            or not self._allowed_names.isdisjoint(context.auth_context().get("x509_common_name", ()))
        )
        return Caller(metadata, deadline, trusted, _name_of_client(context))


def _name_of_client(context: Any) -> str:
    """gRPC gives a peer as `ipv4:HOST:PORT`, and says nothing of one on a unix socket."""
    family, _, address = urllib.parse.unquote(context.peer()).partition(":")
    if family not in ("ipv4", "ipv6"):
        return ""
    host, _, port = address.rpartition(":")
    names = context.auth_context().get("x509_common_name") or [b""]
    return name_at(host.strip("[]"), int(port), names[-1].decode(errors="replace"))


def _serials_of(context: Any) -> list[int]:
    shown = context.auth_context()
    chains = (*shown.get("x509_pem_cert", ()), *shown.get("x509_pem_cert_chain", ()))
    return [serial for chain in chains for serial in _serials_in(chain)]


@functools.lru_cache(maxsize=256)
def _serials_in(chain: bytes) -> list[int]:
    from cryptography import x509

    return [one.serial_number for one in x509.load_pem_x509_certificates(chain)] if chain else []
