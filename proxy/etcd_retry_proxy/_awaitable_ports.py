"""What the drivers need from a transport: bytes, metadata, deadlines and statuses.

Every failure crosses this boundary as an `RpcError`.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.rpc import Caller, Metadata


class Stream(Protocol):
    """One side of a streaming call. At most one send and one receive may be under way.

    Toward a client that has gone, both raise `ConnectionError`.
    """

    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> bytes | None:
        """The next message, or None once the peer has cleanly finished sending."""


class UpstreamStream(Stream, Protocol):
    """A streaming call to a member. A send on a broken call is dropped; `receive` reports the failure."""

    async def half_close(self) -> None: ...

    def cancel(self) -> None:
        """End the call; a pending or later `receive` fails. Every stream needs this, even a finished one."""


class Link(Protocol):
    """One connection to one address. Once lost it stays lost, so it reaches a single server."""

    async def connect(self, timeout: float) -> None: ...

    async def lost(self) -> None:
        """Return when the connection takes no new calls. Open ones may still finish."""

    def unary(self, path: str, request: bytes, metadata: Metadata, timeout: float | None) -> Awaitable[bytes]:
        """The request may leave before this is awaited. Cancelling the wait cancels the call."""

    def stream(self, path: str, metadata: Metadata, timeout: float | None) -> UpstreamStream: ...

    async def close(self) -> None:
        """Wait for the open calls, then close. Cancelling this closes at once."""


Dial = Callable[[Address], Link]


UnaryHandler = Callable[[Caller, bytes], Awaitable[bytes]]
StreamHandler = Callable[[Caller, Stream], Awaitable[None]]


class Service(Protocol):
    """What a listener serves. A handler is cancelled when its caller gives up."""

    def unary_handler(self, path: str) -> UnaryHandler | None:
        """The handler of a method known to be unary."""

    def stream_handler(self, path: str) -> StreamHandler:
        """The handler of any other method: on the wire, every shape is a two-way stream."""

    def refused_unread(self, path: str, calls: int) -> None:
        """Count calls that the listener had no time for."""
