"""Streams that cannot be resumed: server streams, and methods that we do not know."""

import asyncio

from etcd_retry_proxy._awaitable_ports import Stream, UpstreamStream
from etcd_retry_proxy._calls.attempts import Attempts
from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.methods import Plan, Route, Safety
from etcd_retry_proxy._core.rpc import Metadata, RpcError
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._waiting import discard_task


async def relay_server_stream(flight: Flight, client: Stream, plan: Plan, request: bytes) -> None:
    """Retry until the first message. Messages of two attempts cannot be joined."""
    opened: list[UpstreamStream] = []
    observing = flight.method is methods.OBSERVE

    async def begin(
        connection: MemberLinks, path: str, request: bytes, metadata: Metadata, timeout: float | None
    ) -> tuple[MemberLinks, UpstreamStream, bytes | None]:
        # A snapshot or a list is bulk, and must not delay watches.
        stream = (connection.streams if observing else connection.calls).stream(path, metadata, timeout)
        opened.append(stream)
        await stream.send(request)
        await stream.half_close()
        return connection, stream, await stream.receive()

    def end_if_left() -> None:
        # A transfer on a member that was left may still finish. An observer there would wait for ever.
        if observing and connection.member.left:
            stream.cancel()

    listeners = flight.context.members.listeners
    try:
        connection, stream, message = await Attempts(flight, plan, request, begin).run()
        for other in opened:
            if other is not stream:
                other.cancel()
        listeners.add(end_if_left)
        end_if_left()
        while message is not None:
            await client.send(message)
            message = await stream.receive()
    finally:
        listeners.discard(end_if_left)
        for other in opened:
            other.cancel()


async def relay_unknown(flight: Flight, client: Stream) -> None:
    """Send it once, to the leader, as it came: it may be a write."""
    members = flight.context.members
    members.listeners.add(flight.wake)
    try:
        while (connection := members.route(Route.LEADER)) is None:
            await flight.hold_within_limit("no_leader")
    finally:
        members.listeners.discard(flight.wake)
    metadata = connection.metadata_for(flight.caller, needs_leader=False)
    upstream = connection.calls.stream(
        flight.method.path, metadata, flight.timeout(flight.context.loop.time())
    )

    async def forward_requests() -> None:
        while (request := await client.receive()) is not None:
            await upstream.send(request)
        await upstream.half_close()

    requests = asyncio.create_task(forward_requests())
    try:
        while (response := await upstream.receive()) is not None:
            await client.send(response)
    except RpcError as error:
        unknown = outcomes.verdict_of(error.failure, Safety.COMPOUND).outcome is outcomes.Outcome.UNKNOWN
        raise RpcError(outcomes.as_unknown(error.failure) if unknown else error.failure) from None
    finally:
        upstream.cancel()
        discard_task(requests)
