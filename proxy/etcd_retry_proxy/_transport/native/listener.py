"""Serves a `Service`: the addresses, who is calling, and which protocol a connection speaks."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, cast
from weakref import WeakKeyDictionary

from etcd_retry_proxy._client_names import name_of_client
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.records import Emit, Problem
from etcd_retry_proxy._core.rpc import Code, Failure, Origin
from etcd_retry_proxy._ports import Http1, Pem, Service
from etcd_retry_proxy._transport import activation, descriptors, peers, tls, unix_socket
from etcd_retry_proxy._transport.native import frames, limits
from etcd_retry_proxy._transport.native.hpack import Field
from etcd_retry_proxy._transport.native.http2 import Stream
from etcd_retry_proxy._transport.native.served import ClientConnection, Server, Web
from etcd_retry_proxy._transport.native.wire import Wire

_BACKLOG: Final = 4_096
_ACCEPTED_PER_TURN: Final = 16
_OUT_OF_FILES_SECONDS: Final = 0.1
_LAST_ANSWERS_SECONDS: Final = 1.0
_TCP_OPTIONS: Final = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # These find clients that vanished without closing their connection.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)
_TLS_HANDSHAKE: Final = b"\x16"
# On this, Go's client says "first record does not look like a TLS handshake". On a bare close it says "EOF".
_NO_TLS_HERE: Final = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
# What OpenSSL's releases call a first record that is no TLS.
_NOT_TLS: Final = ("HTTP_REQUEST", "HTTPS_PROXY_REQUEST", "WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_WRONG_SCHEME_REPEAT_SECONDS: Final = 60.0
_STOPPING: Final = Failure(Code.UNAVAILABLE, "etcd-retry-proxy: stopping", Origin.PROXY)


class Listener:
    def __init__(
        self,
        service: Service,
        settings: Settings,
        pem: Callable[[], Pem],
        http1: Http1 | None = None,
        emit: Emit | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._server = Server(service, self._loop, settings.max_request_bytes)
        self._settings = settings
        self._pem = pem
        self._http1 = http1
        self._emit = emit or (lambda _: None)
        self._claims = contextlib.ExitStack()
        self._sockets: dict[socket.socket, Address] = {}
        self._greetings: set[asyncio.Task[None]] = set()
        self._wires: set[Wire[ClientConnection]] = set()
        self._http1_transports: WeakKeyDictionary[asyncio.Protocol, asyncio.Transport] = WeakKeyDictionary()
        """It may still hold some that have closed."""

    @property
    def connections(self) -> int | None:
        return len(self._wires)

    async def start(self) -> None:
        self._sockets = activation.passed_sockets(self._settings)
        passed = set(self._sockets.values())
        for address in self._settings.listen:
            try:
                if address.scheme == "https":
                    self._tls_context()
                if address not in passed:
                    self._bind(address)
            except OSError as error:
                self.stop_accepting()
                self._claims.close()
                raise OSError(f"cannot listen on '{address}': {error.strerror or error}") from None
        for listening in self._sockets:
            if listening.family != socket.AF_UNIX:
                for option in _TCP_OPTIONS:  # Accepted sockets inherit them.
                    listening.setsockopt(*option)
            self._watch(listening)

    def stop_accepting(self) -> None:
        while self._sockets:
            listening, _ = self._sockets.popitem()
            self._loop.remove_reader(listening.fileno())
            listening.close()
        for greeting in self._greetings:
            greeting.cancel()
        for wire in self._wires:
            wire.connection.stop_accepting()

    async def drain(self) -> None:
        while any(wire.connection.has_calls_under_way for wire in self._wires):  # noqa: ASYNC110 - only at shutdown.
            await asyncio.sleep(0.005)

    async def close(self) -> None:
        self.stop_accepting()
        wires = list(self._wires)
        try:
            for wire in wires:
                wire.connection.name_last_call()
                for call in wire.connection.calls():
                    call.abort(_STOPPING)
            give_up_at = self._loop.time() + _LAST_ANSWERS_SECONDS
            while any(wire.connection.streams for wire in wires) and self._loop.time() < give_up_at:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            for wire in wires:
                wire.close()
            if pending := [*self._greetings, *(wire.closed for wire in wires)]:
                await asyncio.wait(pending)
        finally:
            for wire in list(self._wires):
                wire.abort()
            self._claims.close()

    # Listening

    def _bind(self, address: Address) -> None:
        if address.scheme == "unix":
            path = Path(address.host)
            self._claims.enter_context(unix_socket.claim(path))
            path.unlink(missing_ok=True)
            listening = socket.socket(socket.AF_UNIX)
            self._sockets[listening] = address
            with unix_socket.owner_only():
                listening.bind(address.host)
            self._claims.callback(path.unlink, missing_ok=True)
            listening.listen(_BACKLOG)
            return
        for family, where in _local_addresses(address):
            both = family == socket.AF_INET6 and address.is_wildcard
            try:
                listening = socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
            except OSError as error:
                # Its message would repeat the address.
                raise OSError(str(error.strerror).partition(" (while")[0]) from None
            self._sockets[listening] = address

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            listening.setblocking(False)
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        """The loop's own server cannot change its certificate, nor count the connections in a handshake."""
        for _ in range(_ACCEPTED_PER_TURN):
            try:
                accepted, peer = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of files or memory. The socket stays readable, so trying on would spin.
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(_OUT_OF_FILES_SECONDS, self._watch, listening)
                return
            if why := self._why_no_room(accepted):
                accepted.close()
                self._emit(Problem("too many connections; closing new ones", why))
                continue
            host = peer[0] if isinstance(peer, tuple) else "this host"
            greeting = self._loop.create_task(self._greet(accepted, self._sockets[listening], host))
            self._greetings.add(greeting)
            greeting.add_done_callback(self._greetings.discard)

    def _why_no_room(self, accepted: socket.socket) -> str:
        # A new descriptor has the lowest free number, so this counts every connection, whoever has it now.
        if accepted.fileno() >= (allowed := descriptors.for_clients()):
            return f"clients may use {allowed} file descriptors; raise the limit on open files (LimitNOFILE)"
        room, http1 = limits.CONNECTIONS - len(self._wires) - len(self._greetings), self._http1_transports
        if len(http1) >= room and sum(not transport.is_closing() for transport in http1.values()) >= room:
            return f"the limit is {limits.CONNECTIONS}"
        return ""

    # A new connection

    async def _greet(self, accepted: socket.socket, address: Address, host: str) -> None:
        """Return when the connection has said what it speaks, or has been closed."""
        secure = address.scheme == "https"
        opening = _Opening(lambda transport, start: self._hand_over(transport, start, address, host))
        try:
            await self._loop.connect_accepted_socket(
                lambda: opening,
                accepted,
                ssl=self._tls_context() if secure else None,
                ssl_handshake_timeout=limits.HANDSHAKE_SECONDS if secure else None,
            )
            await asyncio.wait([opening.over], timeout=limits.HANDSHAKE_SECONDS)
        except ssl.SSLCertVerificationError as error:
            self._tell_of_refusal(peers.fault_of(error, "client", "--trusted-ca-file"))
        except ssl.SSLError as error:
            if error.reason in _NOT_TLS:
                self._tell_of_scheme("a client speaks plaintext to a TLS listener", address, host)
        except OSError:  # The client has left.
            pass
        finally:
            opening.give_up()

    def _hand_over(self, transport: asyncio.Transport, start: bytes, address: Address, host: str) -> None:
        if start.startswith(_TLS_HANDSHAKE):
            transport.write(_NO_TLS_HERE)
            transport.close()
            self._tell_of_scheme("a client speaks TLS to a plaintext listener", address, host)
            return
        if (pem := self._pem()).revoked:
            serials = (int(certificate["serialNumber"], 16) for certificate in peers.presented(transport))
            if why := peers.why_revoked(serials, pem):
                transport.abort()
                self._tell_of_refusal(why)
                return
        trusted = self._trusts(transport, address)
        protocol: asyncio.Protocol
        if self._http1 is not None and not start.startswith(frames.PREFACE):
            protocol = self._http1(trusted)
            self._http1_transports[protocol] = transport
        else:
            protocol = wire = Wire[ClientConnection]()
            wire.connection = ClientConnection(self._server, wire.flush_soon, trusted=trusted)
            wire.connection.client = name_of_client(transport)
            if self._http1 is not None:
                wire.connection.open_web = functools.partial(_bridge, self._http1, trusted, transport)
            self._wires.add(wire)
            wire.closed.add_done_callback(lambda _: self._wires.discard(wire))
            if not self._sockets:
                wire.connection.stop_accepting()
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        protocol.data_received(start)

    def _tell_of_scheme(self, what: str, address: Address, host: str) -> None:
        flags = "with" if address.scheme == "https" else "without"
        detail = f"the client on {host} must dial {address}, {flags} TLS settings"
        self._emit(Problem(what, detail, _WRONG_SCHEME_REPEAT_SECONDS))

    def _tell_of_refusal(self, fault: str) -> None:
        self._emit(Problem(peers.CALLER_REFUSED, f"its certificate {fault}"))

    def _trusts(self, transport: asyncio.Transport, address: Address) -> bool:
        # With no certificate there is no identity to lend.
        if self._settings.cert is None or address.scheme == "unix":
            return True
        subject = (transport.get_extra_info("peercert") or {}).get("subject", ())
        names = [value for part in subject for name, value in part if name == "commonName"]
        # Of several, Go and so etcd take the last.
        return bool(names) and names[-1] in self._settings.allowed_cn

    def _tls_context(self) -> ssl.SSLContext:
        return tls.toward_clients(self._pem(), self._settings, http1=self._http1 is not None)


class _Opening(asyncio.Protocol):
    """Reads until it is plain whether the client speaks HTTP/2: through its preface and its first frame."""

    def __init__(self, hand_over: Callable[[asyncio.Transport, bytes], None]) -> None:
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._hand_over = hand_over
        self._transport: asyncio.Transport | None = None
        self._start = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        self._start += data
        if self._transport is not None and not _may_be_unfinished_preface(self._start):
            transport, self._transport = self._transport, None
            self.over.set_result(None)
            self._hand_over(transport, self._start)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if not self.over.done():
            self.over.set_result(None)

    def give_up(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()


def _bridge(
    http1: Http1, trusted: bool, over: asyncio.Transport, stream: Stream[Any], fields: list[Field]
) -> Web:
    # Imported here because most proxies see only gRPC.
    from etcd_retry_proxy._transport.native.bridge import Bridge

    return Bridge(over, http1(trusted), stream, fields)


def _may_be_unfinished_preface(start: bytes) -> bool:
    magic, frame = start[: len(frames.PREFACE)], start[len(frames.PREFACE) :]
    if not frames.PREFACE.startswith(magic):
        return False
    size = int.from_bytes(frame[:3])
    return len(frame) < frames.HEADER_BYTES + (size if size <= limits.FRAME_BYTES else 0)


def _local_addresses(address: Address) -> list[tuple[socket.AddressFamily, tuple[str, int]]]:
    """Those of a name's addresses that this machine has. `localhost` often lists ::1 where IPv6 is off."""
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    every: list[tuple[socket.AddressFamily, tuple[str, int]]] = list(
        dict.fromkeys((family, cast("tuple[str, int]", where)) for family, _, _, _, where in found)
    )
    return [(family, where) for family, where in every if _is_ours(family, where)] or every


def _is_ours(family: socket.AddressFamily, where: tuple[str, int]) -> bool:
    try:
        with socket.socket(family) as trial:
            trial.bind((where[0], 0, *where[2:]))
    except OSError:
        return False
    return True
