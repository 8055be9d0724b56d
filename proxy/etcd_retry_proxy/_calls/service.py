"""The proxy as a service: gives each call to its driver, and records how it ended."""

import asyncio
import random
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, TypeVar

from etcd_retry_proxy._awaitable_ports import Dial, Stream, StreamHandler, UnaryHandler
from etcd_retry_proxy._calls import exactly_once, health, joins, one_way
from etcd_retry_proxy._calls.attempts import forward
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._calls.resuming import ResumingStream
from etcd_retry_proxy._calls.slots import Slots
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.cluster import summary
from etcd_retry_proxy._core.cluster.identity import Identity
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.records import CallEnded, Emit, Levels, Overloaded, Problem, Retried
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.limits import HoldQueue, RetryBudget
from etcd_retry_proxy._core.retry.methods import Method, Plan, Safety, Shape
from etcd_retry_proxy._core.rpc import Caller, Failure, RpcError
from etcd_retry_proxy._core.streams.keepalive import KeepAliveState
from etcd_retry_proxy._core.streams.watch import WatchState
from etcd_retry_proxy._members.discovery import Discovery
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.saved_members import SavedMembers

T = TypeVar("T")

_DRAIN_POLL_SECONDS: Final = 0.02
# A caller whose deadline passes cancels its call, a moment before our copy of the deadline does.
_TIMER_ERROR_SECONDS: Final = 0.05


class Proxy:
    def __init__(self, settings: Settings, dial: Dial, emit: Emit, rng: random.Random) -> None:
        loop = asyncio.get_running_loop()
        saved = SavedMembers(settings.state_dir, settings.endpoints, emit) if settings.state_dir else None
        names = [str(endpoint) for endpoint in settings.endpoints]
        identity = Identity(names, pinned=settings.cluster_id, remembered=saved.cluster_id if saved else None)
        members = Members(settings, Cluster(names, identity, loop.time()), emit)
        holds = HoldQueue(settings.max_held_calls, settings.max_held_bytes)
        self._context = Context(settings, members, emit, RetryBudget(loop.time()), holds, loop, rng)
        self._endpoints = Discovery(members, dial, saved)
        self._slots = Slots(self._context) if settings.exactly_once else None
        self._membership_turn = asyncio.Lock()
        self._open_calls = 0
        self._open_streams: Counter[str] = Counter()
        self._draining = False

    async def run(self) -> None:
        """Keep the connections and the slots until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._endpoints.run())
                if self._slots is not None:
                    group.create_task(self._slots.run())
        finally:
            await self._context.members.close()

    async def drain(self, more_to_come: Callable[[], bool] = lambda: False) -> None:
        """Return when no call is in flight but streams and waiting locks, which have no end to wait for."""
        self._draining = True
        while self._open_calls or more_to_come():  # noqa: ASYNC110 - an event would cost every call something.
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def remove_slots(self) -> None:
        if self._slots is not None:
            await self._slots.close()

    @property
    def not_ready(self) -> str:
        if self._draining:
            return "shutting down"
        return "" if self._context.has_leader else summary.why_no_leader(self._context.members.view)

    def levels(self) -> Levels:
        context = self._context
        return Levels(
            not_ready=self.not_ready,
            held_calls=context.holds.calls,
            held_bytes=context.holds.bytes,
            held_calls_limit=context.holds.max_calls,
            held_bytes_limit=context.holds.max_bytes,
            retry_budget_tokens=context.budget.tokens(context.loop.time()),
            receipt_slots=0 if self._slots is None else len(self._slots),
            open_streams=dict(self._open_streams),
            members=context.members.levels(),
        )

    def unary_handler(self, path: str) -> UnaryHandler | None:
        method = methods.method_at(path)
        return partial(self._unary, method) if method.shape is Shape.UNARY else None

    def stream_handler(self, path: str) -> StreamHandler:
        return partial(self._stream, methods.method_at(path))

    def refused_unread(self, path: str, calls: int) -> None:
        self._context.emit(Overloaded(methods.method_at(path).name, calls))

    async def _unary(self, method: Method, caller: Caller, request: bytes) -> bytes:
        context = self._context
        started_at = context.loop.time()
        context.budget.deposit(started_at)
        flight = Flight(context, method, caller, len(request))
        plan = method.plan_for(request)
        failure = None
        self._open_calls += not plan.blocks
        try:
            if plan is methods.READ:
                return await forward(flight, plan, request)
            return await self._dispatch(flight, plan, request)
        except BaseException as error:
            failure = self._failure_of(error, flight)
            if isinstance(error, Exception):
                raise RpcError(failure) from None
            raise
        finally:
            self._open_calls -= not plan.blocks
            seconds = context.loop.time() - started_at
            context.emit(
                CallEnded(
                    method.name,
                    failure,
                    seconds,
                    flight.upstream_seconds,
                    flight.held_seconds,
                    flight.trouble,
                )
            )

    async def _dispatch(self, flight: Flight, plan: Plan, request: bytes) -> bytes:
        method = flight.method
        if (
            self._slots is not None
            and plan.safety is not Safety.REPEATABLE
            and method in exactly_once.COVERED
        ):
            return await exactly_once.write_once(flight, plan, request, self._slots)
        if method in joins.CHANGES:
            return await joins.change_members(flight, request, self._membership_turn)
        if method is methods.HEALTH_CHECK:
            return health.check(request, ready=not self.not_ready)
        if method is methods.DEFRAGMENT:
            raise RpcError(outcomes.ADDRESS_A_MEMBER)
        if plan is methods.LOCAL_READ:
            return await _read_locally(flight, request, partial(forward, flight))
        return await forward(flight, plan, request)

    async def _stream(self, method: Method, caller: Caller, client: Stream) -> None:
        flight = Flight(self._context, method, caller)
        failure = None
        self._open_streams[method.name] += 1
        try:
            if method is methods.WATCH:
                await ResumingStream(flight, client, WatchState(self._context.members.cluster.epoch)).run()
            elif method is methods.KEEP_ALIVE:
                await ResumingStream(flight, client, KeepAliveState()).run()
            elif method.shape is Shape.SERVER_STREAM:
                await self._server_stream(flight, client)
            else:
                await one_way.relay_unknown(flight, client)
        except BaseException as error:
            failure = self._failure_of(error, flight)
            if isinstance(error, Exception):
                raise RpcError(failure) from None
            raise
        finally:
            self._open_streams[method.name] -= 1
            self._context.emit(CallEnded(method.name, failure, None, 0, flight.held_seconds, flight.trouble))

    async def _server_stream(self, flight: Flight, client: Stream) -> None:
        method, request = flight.method, await client.receive()
        if request is None:
            raise RpcError(outcomes.NO_REQUEST)
        if method is methods.HEALTH_WATCH:
            await health.watch(request, client, lambda: not self.not_ready)
        flight.size, plan = len(request), method.plan_for(request)
        relay = partial(one_way.relay_server_stream, flight, client)
        await (_read_locally(flight, request, relay) if plan is methods.LOCAL_READ else relay(plan, request))

    def _failure_of(self, error: BaseException, flight: Flight) -> Failure:
        if isinstance(error, RpcError):
            error.__traceback__ = None  # A frame in it may hold the error, and that cycle the request.
            return error.failure
        if isinstance(error, Exception) and not isinstance(error, ConnectionError):
            # The exception's own text could quote a request.
            trace = "".join(traceback.format_tb(error.__traceback__))
            self._context.emit(
                Problem("internal error", f"{type(error).__name__} in {flight.method.name}\n{trace}")
            )
            return outcomes.BUG
        late = flight.abandoned(self._context.loop.time() + _TIMER_ERROR_SECONDS)
        return outcomes.DEADLINE_PASSED if late else outcomes.CALLER_GAVE_UP


async def _read_locally(flight: Flight, request: bytes, send: Callable[[Plan, bytes], Awaitable[T]]) -> T:
    """A serializable read's "future revision" may be one that the client learnt from another member."""
    try:
        return await send(methods.LOCAL_READ, request)
    except RpcError as error:
        if error.failure.message != outcomes.FUTURE_REVISION:
            raise
    flight.troubled("future_revision", flight.context.loop.time())
    flight.context.emit(Retried(flight.method.name, "future_revision", ""))
    return await send(methods.READ, methods.as_linearizable(flight.method, request))
