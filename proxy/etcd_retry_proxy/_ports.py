"""The contract between the proxy and a transport: bytes, metadata, deadlines and statuses.

Everything here runs on one event loop and is driven by callbacks, so a call needs no task of its own. These
rules hold for every port, and `tests/transport/test_contract.py` checks them on each transport:

- A transport never calls back from inside a method of these ports. It does so on a later turn of the loop.
- A call ends once. After its end, from either side, no callback comes, every method does nothing, and the
  transport holds no reference to its sink, handler or request.
- A message is always `bytes`, and a failure always a `Failure`.
- A deadline is a time on the loop's clock.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.rpc import Caller, Failure, Metadata
from etcd_retry_proxy._core.streams.cutting import Cut


class Flow(Protocol):
    """Our side of a stream, toward a member or toward a client."""

    @property
    def writable(self) -> bool:
        """False while the peer is behind. `send` still queues, and `on_writable` says when to go on."""

    def send(self, message: bytes) -> None: ...

    def pause(self) -> None:
        """Deliver no message, and no end that follows one, until `resume`. Only this stream is slowed."""

    def resume(self) -> None: ...


# Toward members


class Upstream(Protocol):
    """A call to a member."""

    def cancel(self) -> None:
        """End the call. Its sink hears nothing more."""

    def keep_open(self) -> None:
        """Exempt the call from `Link.abandon`: it is a write whose outcome only its answer can tell."""


Cutter = Callable[[bytes, int], Cut]
"""Given the start of a message that is still arriving, and how many of its bytes are missing."""


class UpstreamStream(Upstream, Flow, Protocol):
    def half_close(self) -> None: ...

    def cut_with(self, cutter: Cutter) -> None:
        """Allow the transport to cut the messages for which it lacks the memory."""


class StreamSink(Protocol):
    def on_message(self, message: bytes) -> None: ...

    def on_writable(self) -> None: ...

    def on_end(self, failure: Failure | None) -> None:
        """The member's status, after its last message. None means OK."""


class ReplySink(Protocol):
    def on_reply(self, reply: bytes) -> None:
        """The call ended with status OK and exactly one whole message."""

    def on_failure(self, failure: Failure) -> None: ...

    def on_long_reply(self, size: int, start: bytes, rest: UpstreamStream) -> StreamSink | None:
        """A reply of `size` bytes has passed the transport's threshold, and `start` is what has come so far.

        Return None to have it gathered for `on_reply`. Otherwise this sink hears nothing more. The returned
        one gets the remaining bytes in parts, and an end that is None only if the whole reply came with OK.
        """


class Link(Protocol):
    """A connection to one server. Once lost it stays lost, and it never closes by itself, on any timer.

    A failure that the transport worded has the origin `PROXY`. It is `never_sent` only on proof that the
    server did not process the request. A broken connection gives UNAVAILABLE, and a deadline that passes
    gives DEADLINE_EXCEEDED, up to 50 ms late.
    """

    @property
    def heard_at(self) -> float:
        """When bytes last arrived or, if the transport cannot know that, a message or a status.

        If it has several connections, this is the time of the one that has been silent for longest.
        """

    def poke(self) -> None:
        """If it has several connections, ask each for a sign of life. A call would test only one."""

    def renew_if(self, vet: "Vet") -> None:
        """Allow the transport to replace a connection that the server ends politely, as balancers do.

        Calls wait while `vet` judges the new connection. Unless it passes, the link is lost.
        """

    @property
    def is_one_connection(self) -> bool:
        """Whether every call so far has gone over the same connection, and so in order."""

    @property
    def is_idle(self) -> bool:
        """Whether no call or stream is open on it."""

    async def connect(self, timeout: float) -> None:
        """Raises `RpcError`, whose message names the cause in an operator's words."""

    async def lost(self) -> None:
        """Return when the link takes no new calls. Open ones may still finish."""

    def call(
        self, path: str, metadata: Metadata, deadline: float | None, request: bytes, sink: ReplySink
    ) -> Upstream:
        """Start a unary call. It never raises: a link that is lost tells the sink so."""

    def stream(
        self, path: str, metadata: Metadata, deadline: float | None, sink: StreamSink
    ) -> UpstreamStream: ...

    def abandon(self) -> None:
        """Give the link up as dead: it is lost, and every call fails but those that are kept open."""

    async def close(self) -> None:
        """Wait for the open calls, then close. Cancelling this closes at once."""


Dial = Callable[[Address], Link]
LookUp = Callable[[Address, float], Awaitable[list[str]]]
"""A name's IP addresses, sorted, within that time. If DNS fails they are the last good ones, or none."""
Vet = Callable[[Link], Awaitable[bool]]
"""It may raise `RpcError`, which means no."""


# Toward clients


class ClientStream(Flow, Protocol):
    """If the transport cuts messages, it may be sent an `Unfinished` one, to which each `send` then adds.

    An end before that message is whole breaks the stream.
    """

    def end(self, failure: Failure | None) -> None:
        """Send the status, after all that is queued. None means OK."""


class Responder(Protocol):
    """Answers one unary call."""

    def reply(self, reply: bytes) -> None: ...

    def fail(self, failure: Failure) -> None: ...

    def reply_in_parts(self, size: int, head: bytes) -> ClientStream | None:
        """Begin a reply of `size` bytes with `head`; each `send` adds a part. None if it cannot be done.

        If the stream is ended with a failure, the client reports that failure and never a shorter reply.
        """


class CallHandler(Protocol):
    def on_cancel(self) -> None:
        """The client has cancelled the call or gone away."""

    def on_writable(self) -> None: ...


class StreamHandler(CallHandler, Protocol):
    def on_message(self, message: bytes) -> None: ...

    def on_half_close(self) -> None: ...


class Service(Protocol):
    """What a listener serves. It may answer before it returns, and it ends each call by its deadline."""

    def is_unary(self, path: str) -> bool:
        """Any other method is served as a two-way stream, which on the wire every shape is."""

    def call(self, path: str, caller: Caller, request: bytes, responder: Responder) -> CallHandler: ...

    def stream(self, path: str, caller: Caller, client: ClientStream) -> StreamHandler: ...


class Listener(Protocol):
    @property
    def connections(self) -> int | None:
        """How many gRPC connections are open. None if the transport cannot know."""

    async def start(self) -> None:
        """Raises OSError, with a message for the user, if an address cannot be had."""

    def stop_accepting(self) -> None:
        """Take no new connection, and tell clients to start no new call. Open calls go on."""

    async def drain(self) -> None:
        """After `stop_accepting`, return when no call is on its way in, and no ended one on its way out."""

    async def close(self) -> None:
        """End what is still open with UNAVAILABLE: clients resume their streams, and repeat no write."""


Http1 = Callable[[bool], asyncio.Protocol]
"""Makes the protocol for a connection that speaks HTTP/1.1, given whether its caller is trusted."""


@dataclass(frozen=True, slots=True)
class Pem:
    """TLS material. Toward etcd, no `ca` means the system's roots; toward clients, no client certificates."""

    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None
    revoked: frozenset[int] = frozenset()
    """The serial numbers of the client certificates to refuse."""
