"""Opens a connection to a member or says, in an operator's words, why it cannot."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import socket
import ssl
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import peers, tls
from etcd_retry_proxy._transport.names import DialError, Place, connect, reach
from etcd_retry_proxy._transport.native.calls import MemberConnection, Owner
from etcd_retry_proxy._transport.native.wire import Wire

_ALERT_SECONDS: Final = 0.5
_PEER_PORT: Final = "is this the peer port? etcd serves clients on 2379 by default, and peers on 2380"
_CERTIFICATE_ALERTS: Final = ("CERTIFICATE", "UNKNOWN_CA", "DECRYPT_ERROR", "ACCESS_DENIED")


class MemberWire(Wire[MemberConnection]):
    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self.connection = MemberConnection(owner, self.flush_soon)
        self.settled: asyncio.Future[Exception | None] = self.loop.create_future()
        """Done when the member's settings have come, or never will."""
        self.first_bytes = b""
        self.certificate: peers.Certificate = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.certificate = transport.get_extra_info("peercert") or {}

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self.settled.done():
            self.first_bytes = self.first_bytes or data[:16]
            if self.connection.greeted or self.connection.closed_because is not None:
                self.settled.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if not self.settled.done():
            self.settled.set_result(error)


class Dialler:
    def __init__(self, address: Address, pem: Pem, settings: Settings | None) -> None:
        self._address = address
        self._pem = pem
        self._settings = settings
        self.server_name = peers.server_name(address, settings)

    async def find(self, owner: Owner, timeout: float) -> tuple[MemberWire, Place]:
        """Look the name up, and connect to any of its addresses. Raises DialError."""
        return await reach(self._address, timeout, functools.partial(self._open, owner), MemberWire.abort)

    async def open(self, owner: Owner, place: Place, timeout: float) -> MemberWire:
        """Raises DialError."""
        try:
            async with asyncio.timeout(timeout):
                return await self._open(owner, place)
        except TimeoutError:
            raise DialError(f"no answer within {timeout:.2g} s") from None

    async def _open(self, owner: Owner, place: Place) -> MemberWire:
        context = None
        if self._address.scheme == "https":
            try:
                context = tls.toward_members(self._pem, self._settings)
            except OSError as error:
                raise DialError(f"cannot use --cacert, --cert or --key: {error}") from None
        try:
            sock = await connect(place)
        except OSError as error:
            raise DialError(os.strerror(error.errno).lower() if error.errno else str(error)) from None
        wire = MemberWire(owner)
        try:
            transport = await self._attach(wire, sock, context)
        except OSError as error:
            raise DialError(await self._why_no_handshake(error, place)) from None
        try:
            if context is not None:
                peers.entry_for(self.server_name, wire.certificate)
            failure = await wire.settled
        except (DialError, asyncio.CancelledError):
            transport.abort()
            raise
        if wire.connection.greeted and not wire.connection.going_away:
            return wire
        transport.abort()
        raise DialError(await self._why_no_settings(wire, failure, place))

    async def _attach(
        self, protocol: asyncio.Protocol, sock: socket.socket, context: ssl.SSLContext | None
    ) -> asyncio.Transport:
        loop = asyncio.get_running_loop()
        attach = loop.create_unix_connection if sock.family == socket.AF_UNIX else loop.create_connection
        name = self.server_name.removesuffix(".") if context else None
        transport, _ = await attach(lambda: protocol, sock=sock, ssl=context, server_hostname=name)
        return transport

    # Causes

    async def _why_no_handshake(self, error: OSError, place: Place) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            roots = "--cacert" if self._pem.ca else "the system's roots, and --cacert is not set"
            return f"the member's certificate {peers.fault_of(error, 'server', roots)}"
        reason = getattr(error, "reason", None) or ""
        if "ALERT" in reason or reason == "UNSUPPORTED_PROTOCOL":
            return self._explain_alert(reason)
        if reason == "WRONG_VERSION_NUMBER" or await _answers_plaintext(place):
            return f"the member does not speak TLS; use {dataclasses.replace(self._address, scheme='http')}"
        return f"the TLS handshake failed: {reason or error.strerror or 'the connection was closed'}"

    async def _why_no_settings(self, wire: MemberWire, error: Exception | None, place: Place) -> str:
        reason = getattr(error, "reason", None) or ""
        if "ALERT" not in reason and self._address.scheme == "https" and not wire.first_bytes:
            reason = await self._reason_given_to_silence(place)
        if "ALERT" in reason:
            return self._explain_alert(reason)  # TLS 1.3 judges our certificate after the handshake.
        if wire.connection.greeted:
            return "the member is closing its connections"
        if self._address.scheme == "http" and await self._speaks_tls(place):
            return f"the member speaks TLS; use {dataclasses.replace(self._address, scheme='https')}"
        if wire.first_bytes.startswith(b"HTTP/1."):
            return f"the server speaks HTTP/1.1 and not gRPC; {_PEER_PORT}"
        if wire.first_bytes:
            return "the server does not speak gRPC"
        if self._address.scheme == "https":
            return (
                "the member closed the connection after the TLS handshake; "
                f"does it accept our --cert, and {_PEER_PORT}"
            )
        return f"the server closed the connection without a word; if it is not stopping, {_PEER_PORT}"

    def _explain_alert(self, reason: str) -> str:
        alert = reason.partition("ALERT_")[2].replace("_", " ").lower() or "unsupported protocol"
        if any(word in reason for word in _CERTIFICATE_ALERTS):
            if self._pem.cert is None:
                return f"the member requires a client certificate; set --cert and --key ({alert})"
            return f"the member does not accept our client certificate, --cert ({alert})"
        if "APPLICATION_PROTOCOL" in reason:
            return f"the server does not speak HTTP/2; {_PEER_PORT}"
        return (
            f"the TLS handshake failed ({alert}); "
            "compare --tls-min-version, --cipher-suites and --cert with what the member requires"
        )

    async def _reason_given_to_silence(self, place: Place) -> str:
        """A member that closes with our first bytes unread resets the connection, and its alert is lost."""
        reader = asyncio.StreamReader()
        try:
            async with asyncio.timeout(_ALERT_SECONDS):
                context = tls.toward_members(self._pem, self._settings)
                protocol = asyncio.StreamReaderProtocol(reader)
                transport = await self._attach(protocol, await connect(place), context)
                try:
                    await reader.read(1)
                finally:
                    transport.abort()
        except OSError as error:
            return getattr(error, "reason", None) or ""
        return ""

    async def _speaks_tls(self, place: Place) -> bool:
        try:
            context = tls.toward_members(Pem(), None)
            (await self._attach(asyncio.Protocol(), await connect(place), context)).abort()
        except OSError as error:
            reason = getattr(error, "reason", None) or ""
            return isinstance(error, ssl.SSLCertVerificationError) or "ALERT" in reason
        return True


async def _answers_plaintext(place: Place) -> bool:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError), await connect(place) as sock:
        await loop.sock_sendall(sock, b"GET /version HTTP/1.0\r\n\r\n")
        status = (await loop.sock_recv(sock, 16)).split()
        # Go's server for HTTPS answers plaintext too, with 400.
        return len(status) > 1 and status[0].startswith(b"HTTP/1.") and status[1] != b"400"
    return False
