"""The proxy as a service: gives each call and stream to its driver."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Final

from etcd_retry_proxy._calls import awaiting, health
from etcd_retry_proxy._calls.call import Call
from etcd_retry_proxy._calls.client_call import ClientCall, StatusCall
from etcd_retry_proxy._calls.client_stream import PlainStream
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.exactly_once import write_once
from etcd_retry_proxy._calls.intake import Intake
from etcd_retry_proxy._calls.joins import change_members
from etcd_retry_proxy._calls.lists import StreamedList
from etcd_retry_proxy._calls.locks import Locks
from etcd_retry_proxy._calls.meter import MeteredStream
from etcd_retry_proxy._calls.passthrough import ServerStream, UnknownMethod
from etcd_retry_proxy._calls.streams import Streams
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.summary import why_no_leader
from etcd_retry_proxy._core.incidents import WAIT_BY_DESIGN
from etcd_retry_proxy._core.metadata import refusal_of_metadata, refusal_of_path
from etcd_retry_proxy._core.records import CallEnded, Emit, Levels
from etcd_retry_proxy._core.retry import membership, methods, outcomes, receipts
from etcd_retry_proxy._core.retry.methods import METHODS, Method, Shape
from etcd_retry_proxy._core.rpc import Caller, Failure, Metadata
from etcd_retry_proxy._members.discovery import Discovery
from etcd_retry_proxy._members.handover import LeaderMover
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.saved_members import SavedMembers
from etcd_retry_proxy._members.slots import SlotKeeper
from etcd_retry_proxy._ports import CallHandler, ClientStream, Dial, LookUp, Responder, StreamHandler

_UNARY_PATHS: Final = frozenset(path for path, method in METHODS.items() if method.shape is Shape.UNARY)
_ANSWERED_PROMPTLY: Final = frozenset(METHODS[path].name for path in _UNARY_PATHS) - WAIT_BY_DESIGN

_Driver = Callable[[ClientCall, float], None]


class Proxy:
    def __init__(
        self, settings: Settings, dial: Dial, emit: Emit, rng: random.Random, look_up: LookUp | None = None
    ) -> None:
        saved = SavedMembers(settings.state_dir, settings.endpoints, emit) if settings.state_dir else None
        names = [str(endpoint) for endpoint in settings.endpoints]
        now, memory = asyncio.get_running_loop().time(), saved.memory if saved else None
        cluster = Cluster(
            names,
            settings.timing,
            now,
            pinned=settings.cluster_id,
            memory=memory,
            moves_leader=settings.move_leader,
        )
        members = self.members = Members(settings, cluster, emit)
        context = self._context = Context(settings, members, emit, rng)
        self.meter = context.meter
        self.mover = LeaderMover(members)
        self._discovery = Discovery(members, dial, look_up, saved)
        self._slots = SlotKeeper(members, self._own_call, rng) if settings.exactly_once else None
        self._streams = Streams(context)
        self._locks = Locks(context, self._streams, self._start)
        self._intake = Intake(context, self._start)
        self._drivers = self._special_drivers()
        self._open_streams: Counter[str] = Counter()
        self._draining = False

    async def run(self) -> None:
        """Keep the connections and the slots until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._discovery.run())
                group.create_task(self.mover.run())
                if self._slots is not None:
                    group.create_task(self._slots.run())
        finally:
            await self._context.members.close()

    async def drain(self) -> None:
        """Return when nothing is in flight but watches, waiting locks and the like, which have no end."""
        self._draining = True
        context, streams = self._context, self._open_streams
        while context.unanswered or any(streams[method.name] for method in methods.TRANSFERS):  # noqa: ASYNC110 - an event would cost every call something.
            await asyncio.sleep(context.settings.timing.shutdown_poll)

    async def tidy_up(self) -> None:
        """Take out of etcd what the proxy has put there: the keys of waiting locks, and its slots."""
        await self._locks.close()
        if self._slots is not None:
            await self._slots.close()

    @property
    def not_ready(self) -> str:
        """Why calls cannot be served. Empty if they can."""
        if self._draining:
            return "shutting down"
        if not self._context.has_leader or self.members.has_lost_quorum:
            return why_no_leader(self._context.members.summary)
        return (
            "overloaded: calls come faster than the proxy can serve them" if self._intake.is_shedding else ""
        )

    def version(self) -> str:
        """The lowest of the members' versions. Empty while none is known."""
        return ".".join(map(str, self._context.members.cluster.view.lowest_version))

    def levels(self) -> Levels:
        context = self._context
        holds = context.world.holds
        return Levels(
            not_ready=self.not_ready,
            held_calls=holds.calls,
            held_bytes=holds.bytes,
            held_calls_limit=holds.max_calls,
            held_bytes_limit=holds.max_bytes,
            retry_budget_tokens=context.world.budget.tokens(context.now()),
            receipt_slots=0 if self._slots is None else len(self._slots),
            open_streams=dict(self._open_streams),
            members=context.members.levels(),
            shedding=self._intake.is_shedding,
            receipts_off=(
                "" if self._slots is None else context.fallbacks.why_off(self._slots.obstacle, context.now())
            ),
            longest_wait_seconds=self._longest_wait_seconds(),
            bytes_by_method=self.meter.bytes_by_method(),
        )

    def _longest_wait_seconds(self) -> float:
        for call in self._context.calls.oldest_first():
            if isinstance(call, Call) and call.request.stats.method in _ANSWERED_PROMPTLY:
                return self._context.now() - call.request.arrived_at
        return 0

    # Unary calls

    def is_unary(self, path: str) -> bool:
        return path in _UNARY_PATHS

    def call(self, path: str, caller: Caller, request: bytes, responder: Responder) -> CallHandler:
        method = METHODS[path]
        kind = StatusCall if method is methods.STATUS else ClientCall
        call = kind(self._context, method, caller, request, responder)
        call.measure(self.meter)
        if (refusal := refusal_of_metadata(caller.metadata)) is None:
            self._intake.arrived(call)
        else:
            call.answer(refusal)
        return call

    def _start(self, call: ClientCall, now: float) -> None:
        if call.stats.queued_seconds == math.inf:  # Otherwise this is a step of a call that has begun.
            call.stats.queued_seconds = now - call.arrived_at
        self._context.world.budget.deposit(now)
        try:
            if (driver := self._drivers.get(call.method)) is None:
                call.forward(call.take_request(), now)
            else:
                driver(call, now)
        except Exception as error:
            call.answer(self._context.report_bug(error, call.method.name))

    def _special_drivers(self) -> dict[Method, _Driver]:
        """For the methods that are not simply forwarded."""
        turn = asyncio.Lock()
        drivers: dict[Method, _Driver] = {
            methods.HEALTH_CHECK: lambda call, _: call.answer(
                health.check(call.request, ready=not self.not_ready)
            ),
            methods.COMPACT: self._streams.compact,
            methods.DEFRAGMENT: lambda call, _: call.answer(outcomes.ADDRESS_A_MEMBER),
            **dict.fromkeys(membership.CHANGES, lambda call, _: change_members(call, turn)),
            **dict.fromkeys(self._locks.unary_recipes, self._locks.call),
        }
        if self._slots is not None:
            drivers |= dict.fromkeys(receipts.COVERED, partial(write_once, self._slots))
        return drivers

    async def _own_call(self, method: Method, request: bytes, metadata: Metadata) -> bytes:
        return await awaiting.ask(self._context, method, request, Caller(metadata))

    # Streams

    def stream(self, path: str, caller: Caller, client: ClientStream) -> StreamHandler:
        method = methods.method_at(path)
        metered = MeteredStream(self.meter, method.name, caller.client, client)
        metered.attach(self._open_stream(method, caller, metered))
        return metered

    def _open_stream(self, method: Method, caller: Caller, client: MeteredStream) -> StreamHandler:
        context, stats = self._context, CallEnded(method.name, None, None, client=caller.client)
        on_end = partial(self._stream_ended, stats, client)
        self._open_streams[method.name] += 1
        if refusal := refusal_of_path(method.path) or refusal_of_metadata(caller.metadata):
            refused = PlainStream(context, method, caller, client, stats, on_end)
            refused.end(refusal)
            return refused
        if method in (methods.WATCH, methods.KEEP_ALIVE):
            return self._streams.open(method, caller, client, on_end)
        if method is methods.HEALTH_WATCH:
            watch = health.HealthWatch(context, method, caller, client, stats, on_end)
            watch.is_ready = lambda: not self.not_ready
            return watch
        if method is methods.RANGE_STREAM:
            return StreamedList(context, caller, client, stats, on_end)
        if method is methods.OBSERVE:
            return self._locks.observe(caller, client, stats, on_end)
        if method.shape is Shape.SERVER_STREAM:
            return ServerStream(context, method, caller, client, stats, on_end)
        unknown = UnknownMethod(context, method, caller, client, stats, on_end)
        unknown.start()
        return unknown

    def _stream_ended(self, stats: CallEnded, client: MeteredStream, failure: Failure | None) -> None:
        self._open_streams[stats.method] -= 1
        stats.failure, stats.request_bytes, stats.reply_bytes = failure, client.received, client.sent
        self._context.emit(stats)
