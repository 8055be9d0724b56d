"""Opens a channel to one of a member's addresses."""

import asyncio
import functools
import socket
from collections.abc import Sequence
from typing import Any, Final

import grpc
from grpc import aio

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import peers, tls
from etcd_retry_proxy._transport.grpcio.flow import spawn
from etcd_retry_proxy._transport.names import DialError, Place, connect, reach

# A method that no server has. Calling it is the only way to learn why a connection fails.
_KNOCK: Final = "/etcd_retry_proxy.Link/Knock"

Options = Sequence[tuple[str, Any]]


async def open_channel(
    address: Address, pem: Pem, settings: Settings | None, options: Options, timeout: float
) -> aio.Channel:
    """A channel that is connected. Raises DialError."""
    # gRPC goes on with a connection for this long, even once its channel is closed.
    options = [*options, ("grpc.min_reconnect_backoff_ms", int(min(max(timeout, 1), 3600) * 1000))]
    attempt = functools.partial(_open, address, pem, peers.server_name(address, settings), options)
    channel, _ = await reach(address, timeout, attempt, _discard)
    return channel


async def _open(address: Address, pem: Pem, name: str, options: Options, place: Place) -> aio.Channel:
    if address.scheme == "https":
        # gRPC has its own rules for names, so Go's choose the entry first.
        entry = peers.entry_for(name, await _certificate_at(place, pem, name))
        options = [*options, ("grpc.ssl_target_name_override", _as_grpc_matches(entry, name))]
        credentials = grpc.ssl_channel_credentials(pem.ca, pem.key, pem.cert)
        channel = aio.secure_channel(_target(place), credentials, options)
    else:
        authority = "localhost" if address.scheme == "unix" else address.authority
        channel = aio.insecure_channel(_target(place), [*options, ("grpc.default_authority", authority)])
    try:
        try:
            knock: Any = channel.unary_unary(_KNOCK)
            await knock(b"")
        except aio.AioRpcError as error:
            if channel.get_state() is not grpc.ChannelConnectivity.READY:
                raise DialError(error.details() or "") from None
    except BaseException:
        _discard(channel)
        raise
    return channel


def _as_grpc_matches(entry: str, name: str) -> str:
    if ":" in entry:  # It compares addresses as text.
        return f"[{socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, entry))}]"
    # It expands no wildcard before a single label, but takes one as a name.
    expands = entry.startswith("*.") and entry.count(".") > 1
    return (name if expands else entry).removesuffix(".")


async def _certificate_at(place: Place, pem: Pem, name: str) -> peers.Certificate:
    """gRPC does not show a server's certificate, so this takes a connection of its own. It verifies none."""
    try:
        context = tls.unverified(pem)
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, sock=await connect(place), ssl=context, server_hostname=name.removesuffix(".")
        )
    except ConnectionRefusedError:
        raise DialError("connection refused") from None
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror or "the connection was closed"
        raise DialError(f"no TLS connection could be made: {cause}") from None
    try:
        return next(iter(peers.presented(transport)), {})
    finally:
        transport.abort()


def _target(place: Place) -> str:
    if place.family == socket.AF_UNIX:
        return f"unix:{place.where}"
    host, port, *rest = place.where
    if place.family == socket.AF_INET:
        return f"ipv4:{host}:{port}"
    zone = f"%25{rest[1]}" if rest[1] else ""
    return f"ipv6:[{host.partition('%')[0]}{zone}]:{port}"


def _discard(channel: aio.Channel) -> None:
    spawn(channel.close(None))
