"""Keeps a client's Watch or LeaseKeepAlive stream open over as many upstream streams as it takes."""

import asyncio
import itertools
import math
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._awaitable_ports import Stream, UpstreamStream
from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.records import StreamResumed
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.limits import backoff_seconds
from etcd_retry_proxy._core.retry.methods import Route, Safety
from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError
from etcd_retry_proxy._core.streams.base import StreamState
from etcd_retry_proxy._members.links import MemberLinks, catch_up
from etcd_retry_proxy._waiting import discard_task, wait_for_event

_TICK_SECONDS: Final = 3.0
_FIRST_IMPATIENT_SECONDS: Final = 0.01
_PAUSE_SECONDS: Final = 1.0
"""A tick this late means that the process was not running."""
_UNREADABLE: Final = Failure(
    Code.INTERNAL, "grpc: error unmarshalling request", Origin.PROXY, reason="answer"
)


class ResumingStream:
    """The handler's task carries responses, so a slow client slows its own upstream stream and nothing else.

    A write to the client is never cancelled: the state already counts that message as delivered.
    """

    def __init__(self, flight: Flight, client: Stream, state: StreamState) -> None:
        self._flight = flight
        self._context, self._members = flight.context, flight.context.members
        self._route = flight.method.plan.route
        self._client = client
        self._state = state
        self._epoch = self._members.cluster.epoch
        self._connection: MemberLinks | None = None
        self._upstream: UpstreamStream | None = None
        self._sender: asyncio.Task[None] | None = None
        self._why_lost = ""
        self._failures = 0
        self._ending: BaseException | None = None
        self._writing = asyncio.Lock()
        self._outgoing = asyncio.Event()
        self._accepting = asyncio.Event()
        self._awake_since = self._context.loop.time()
        self._tick_due = self._awake_since + _TICK_SECONDS
        self._timer = self._context.loop.call_later(_TICK_SECONDS, self._tick, _TICK_SECONDS)

    async def run(self) -> None:
        reader = asyncio.create_task(self._read_client())
        reader.add_done_callback(self._helper_ended)
        self._members.listeners.add(self._view_changed)
        try:
            while connection := await self._await_member():
                await self._pump(connection)
        finally:
            self._members.listeners.discard(self._view_changed)
            self._timer.cancel()
            self._drop("")
            discard_task(reader)

    async def _await_member(self) -> MemberLinks | None:
        """The member to continue on, or None when the stream is finished."""
        loop = self._context.loop
        not_before = loop.time() + (self._backoff(self._failures) if self._failures else 0)
        give_up_at = loop.time() + self._window
        while True:
            await self._flush()
            if self._ending is not None:
                raise self._ending
            if self._state.finished:
                return None
            now = loop.time()
            if now >= not_before and (connection := self._members.route(self._route)):
                return connection
            if now >= give_up_at:
                raise RpcError(outcomes.NO_MEMBER)
            await self._flight.wait(not_before if now < not_before else give_up_at)

    def _backoff(self, failures: int) -> float:
        return backoff_seconds(failures, failover=failures < 5, chance=self._context.random.random())

    @property
    def _window(self) -> float:
        """How long the stream may go without a leader."""
        return (
            HAS_LEADER in self._flight.caller.metadata and self._context.settings.retry_window
        ) or math.inf

    async def _pump(self, connection: MemberLinks) -> None:
        flight, state, cluster, member = self._flight, self._state, self._members.cluster, connection.member
        metadata = connection.metadata_for(flight.caller, needs_leader=True)
        upstream = None
        try:
            upstream = connection.streams.stream(
                flight.method.path, metadata, flight.timeout(self._context.loop.time())
            )
            self._attach(connection, upstream)
            while not state.finished:
                response = await upstream.receive()
                if self._upstream is not upstream:
                    return
                if response is None:
                    self._failures += 1
                    self._drop("stream_ended")
                    return
                self._failures = 0
                cluster.saw_revision(member, state.from_member(response))
                await self._flush()
        except RpcError as error:
            if self._upstream is upstream:
                self._failed(connection, error.failure)

    def _attach(self, connection: MemberLinks, upstream: UpstreamStream) -> None:
        if self._why_lost:
            self._context.emit(
                StreamResumed(self._flight.method.name, self._why_lost, connection.member.endpoint)
            )
        self._connection, self._upstream = connection, upstream
        self._state.attach(connection.member.report.version)
        self._sender = asyncio.create_task(self._write_upstream(connection, upstream))
        self._sender.add_done_callback(self._helper_ended)
        if self._state.impatient:
            self._tick_in(_FIRST_IMPATIENT_SECONDS)

    def _failed(self, connection: MemberLinks, failure: Failure) -> None:
        verdict = outcomes.verdict_of(failure, Safety.REPEATABLE)
        if self._why_lost and failure.message in outcomes.TOKEN_ERRORS:
            self._end(RpcError(outcomes.REOPEN))
        elif failure is outcomes.REOPEN or not verdict.passes:
            self._end(RpcError(failure))
        elif self._flight.abandoned(self._context.loop.time()):
            self._end(RpcError(outcomes.DEADLINE_PASSED))
        else:
            self._failures += 1
            self._drop(verdict.reason)
            self._members.attempt_failed(connection.member, verdict)

    def _drop(self, reason: str) -> None:
        """Leave the upstream stream at once, even while the client is not reading."""
        if self._upstream is not None and self._sender is not None:
            self._upstream.cancel()
            discard_task(self._sender)
            self._connection = self._upstream = self._sender = None
            self._why_lost = reason
            self._state.detach()
        self._flight.wake()

    def _end(self, error: BaseException) -> None:
        self._ending = self._ending or error
        self._drop("")

    def _helper_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._end(error)

    def _view_changed(self) -> None:
        connection, epoch = self._connection, self._members.cluster.epoch
        if epoch is not self._epoch:
            self._epoch = epoch
            self._drop("restore")
            self._state.history_changed(epoch)
        elif connection is None:
            self._flight.wake()
        elif connection.member.left:
            self._drop(connection.member.state)
        elif self._route is Route.LEADER and self._members.route(self._route) not in (None, connection):
            # A follower's forward to a dead leader would hold a renewal for 7 s.
            self._drop("leader_changed")

    async def _read_client(self) -> None:
        state = self._state
        while (request := await self._client.receive()) is not None:
            try:
                state.from_client(request, self._members.cluster.revision)
            except DecodeError:
                raise RpcError(_UNREADABLE) from None
            if state.impatient:
                self._tick_in(_FIRST_IMPATIENT_SECONDS)
            await self._flush()
            while not state.accepting:
                await wait_for_event(self._accepting, None)
        state.half_closed = True
        if state.finished:
            self._drop("")

    async def _write_upstream(self, connection: MemberLinks, upstream: UpstreamStream) -> None:
        state = self._state
        while True:
            if state.to_member:
                await upstream.send(state.to_member.popleft())
                if state.accepting:
                    self._accepting.set()
            elif state.wants_fresh_member:
                await self._catch_up(connection)
                state.member_is_fresh()
            else:
                await wait_for_event(self._outgoing, None)

    async def _catch_up(self, connection: MemberLinks) -> None:
        """A read that an election fails is no reason to move the stream and all its other watches."""
        metadata = connection.metadata_for(self._flight.caller, needs_leader=True)
        for failures in itertools.count(1):
            try:
                await catch_up(connection.streams, metadata, None)
                return
            except RpcError as error:
                verdict = outcomes.verdict_of(error.failure, Safety.REPEATABLE)
                if not verdict.passes:
                    raise
                self._members.attempt_failed(connection.member, verdict)
            await asyncio.sleep(self._backoff(failures))

    async def _flush(self) -> None:
        state = self._state
        if state.to_member or state.wants_fresh_member:
            self._outgoing.set()
        if state.to_client or self._writing.locked():
            await self._writing.acquire()  # `async with` is two more coroutines for each event.
            try:
                while state.to_client:
                    await self._client.send(state.to_client.popleft())
            finally:
                self._writing.release()
        if state.accepting:
            self._accepting.set()

    def _tick_in(self, seconds: float) -> None:
        self._timer.cancel()
        self._tick_due = self._context.loop.time() + seconds
        self._timer = self._context.loop.call_later(seconds, self._tick, seconds)

    def _tick(self, waited: float) -> None:
        now = self._context.loop.time()
        if now - self._tick_due > _PAUSE_SECONDS:
            self._awake_since = now  # No probe could have found a leader meanwhile.
        if now - self._awake_since >= self._window and not self._context.has_leader:
            self._end(RpcError(outcomes.NO_MEMBER))
            return
        self._state.tick(self._members.cluster.revision)
        if self._state.to_member:
            self._outgoing.set()
        self._tick_in(min(2 * waited, _TICK_SECONDS) if self._state.impatient else _TICK_SECONDS)
