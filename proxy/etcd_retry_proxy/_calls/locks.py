"""Carries out the recipes of `_core/locks` with ordinary calls and watches. It decides nothing."""

import asyncio
from collections.abc import Callable
from functools import partial

from google.protobuf.message import DecodeError

from etcd_retry_proxy._calls.client_call import ClientCall, Work
from etcd_retry_proxy._calls.client_stream import OnEnd
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.open_calls import Waits
from etcd_retry_proxy._calls.streams import Streams
from etcd_retry_proxy._core.locks.contest import Campaign, Lock
from etcd_retry_proxy._core.locks.election import Leader, Observe, Proclaim
from etcd_retry_proxy._core.locks.recipe import Ask, Done, Pause, Recipe, Step, Tell, Watch
from etcd_retry_proxy._core.locks.release import Resign, Unlock
from etcd_retry_proxy._core.records import CallEnded, Problem
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import METHODS, WATCH, Method
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._ports import ClientStream, StreamHandler
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Locks:
    def __init__(
        self, context: Context, streams: Streams, start: Callable[[ClientCall, float], None]
    ) -> None:
        """`start` begins an ordinary call."""
        self.context, self.streams, self.start = context, streams, start
        self.running: set[_Run] = set()
        self.unary_recipes: dict[Method, Callable[[bytes, Caller], Recipe]] = {
            METHODS["/v3lockpb.Lock/Lock"]: partial(Lock, timing=context.settings.timing),
            METHODS["/v3lockpb.Lock/Unlock"]: Unlock,
            METHODS["/v3electionpb.Election/Campaign"]: partial(Campaign, timing=context.settings.timing),
            METHODS["/v3electionpb.Election/Proclaim"]: Proclaim,
            METHODS["/v3electionpb.Election/Resign"]: Resign,
            METHODS["/v3electionpb.Election/Leader"]: Leader,
        }

    def call(self, client: ClientCall, now: float) -> None:
        def end(result: Reply | Failure | None) -> None:
            assert result is not None
            # Waiting for other contenders is not the proxy's overhead.
            client.stats.upstream_seconds = self.context.now() - now
            client.answer(result)

        run = client.work = _Run(self, client.stats, end)
        # The others end with their last inner call, which knows whether a write is in doubt.
        if client.method.plan.blocks:
            run.end_at(self.context.patience.last_moment(client.caller))
        run.begin(self.unary_recipes[client.method], client.take_request(), client.caller)

    def observe(self, caller: Caller, client: ClientStream, stats: CallEnded, on_end: OnEnd) -> StreamHandler:
        return _Observer(self, caller, client, stats, on_end)

    async def close(self) -> None:
        """Once the callers are gone, give their keys a moment to leave the line."""
        timing = self.context.settings.timing
        until = self.context.now() + timing.last_withdrawals
        while self.running and self.context.now() < until:  # noqa: ASYNC110 - it happens once.
            await asyncio.sleep(timing.shutdown_poll)
        for run in list(self.running):
            run.finish(Done("the proxy stopped before etcd answered"))


class _Run:
    """One recipe, and then the one that goes on in its place when the caller has left."""

    def __init__(
        self,
        locks: Locks,
        stats: CallEnded,
        end: Callable[[Reply | Failure | None], None],
        stream: ClientStream | None = None,
    ) -> None:
        self._locks, self._context = locks, locks.context
        self._stats = stats
        self._end: Callable[[Reply | Failure | None], None] | None = end
        """None once the caller has its answer, or has left."""
        self.stream = stream
        self._recipe: Recipe | None = None
        self._epoch = self._context.members.cluster.view.epoch
        self._work: Work | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def end_at(self, deadline: float | None) -> None:
        if deadline is not None:
            self._deadline = self._context.loop.call_at(deadline, self.finish, outcomes.DEADLINE_PASSED)

    def begin(self, kind: Callable[[bytes, Caller], Recipe], request: bytes, caller: Caller) -> None:
        try:
            self._recipe = kind(request, caller)
        except DecodeError:
            self.finish(outcomes.UNREADABLE)
            return
        self._locks.running.add(self)
        self.take(lambda recipe, now: recipe.begin(now))

    def cancel(self) -> None:
        self._end = None
        self.finish(outcomes.CALLER_GAVE_UP)

    def client_writable(self) -> None:
        if isinstance(self._work, _InnerWatch):
            self._work.handler.on_writable()

    def take(self, event: Callable[[Recipe, float], list[Step]]) -> None:
        """If the history has changed since the last event, that is told in this one's place."""
        if self._recipe is None:
            return
        try:
            recipe, now = self._recipe, self._context.now()
            epoch, self._epoch = self._epoch, self._context.members.cluster.view.epoch
            for step in event(recipe, now) if epoch is self._epoch else recipe.history_changed(now):
                self._carry_out(step)
        except Exception as error:
            self.finish(self._context.report_bug(error, self._stats.method))

    def finish(self, last: Reply | Failure | Done) -> None:
        end, recipe, self._end, self._recipe = self._end, self._recipe, None, None
        if self._deadline is not None:
            self._deadline.cancel()
        if end is not None:
            end(None if isinstance(last, Done) else last)
        if isinstance(last, Done) and last.problem:
            detail = f"A caller left, and its key stays until its lease ends: {last.problem}"
            self._context.emit(Problem("a contender's key may be left in line", detail))
        if recipe is not None and isinstance(last, Failure):
            self._recipe = recipe.left(self._context.now())
        if self._recipe is None:
            self._locks.running.discard(self)
            self._replace_work(None)
        else:
            self._stats = CallEnded(self._stats.method, None, None)
            self.take(lambda successor, now: successor.begin(now))

    def _carry_out(self, step: Step) -> None:
        context = self._context
        if isinstance(step, Tell):
            assert self.stream is not None
            self.stream.send(step.message)
        elif isinstance(step, Ask):
            inner = _InnerCall(self, context, step, self._stats)
            self._replace_work(inner)
            self._locks.start(inner.call, context.now())
        elif isinstance(step, Watch):
            watch = _InnerWatch(self, self._locks.streams, step.caller)
            self._replace_work(watch)
            watch.handler.on_message(step.request)
        elif isinstance(step, Pause):
            seconds = context.settings.timing.recipe_retry
            wake = context.loop.call_later(seconds, self.take, lambda recipe, now: recipe.woke(now))
            self._replace_work(wake)
        else:
            self.finish(step)

    def _replace_work(self, work: Work | None) -> None:
        old, self._work = self._work, work
        if old is not None:
            old.cancel()


class _InnerCall:
    """Stands where a client's connection would.

    Among the open calls it comes before its own, so it hears of a restore before that can be sent there.
    """

    def __init__(self, run: _Run, context: Context, ask: Ask, stats: CallEnded) -> None:
        self._run: _Run | None = run
        self.call = ClientCall(context, ask.method, ask.caller, ask.request, self)
        self.call.become_part_of(stats)
        self.started_at = self.call.arrived_at
        context.calls.add(self)

    def wake(self) -> None:
        if self._run is not None:
            self._run.take(lambda recipe, now: [])

    def sweep(self, sent_before: float, waits: Waits) -> bool:
        return False

    def cancel(self) -> None:
        if self._run is not None:
            self._run = None
            self.call.context.calls.remove(self)
            self.call.on_cancel()

    def reply(self, reply: bytes) -> None:
        self._ended(lambda recipe, now: recipe.answered(reply, now))

    def fail(self, failure: Failure) -> None:
        self._ended(lambda recipe, now: recipe.failed(failure, now))

    def reply_in_parts(self, size: int, head: bytes) -> None:
        return None

    def _ended(self, event: Callable[[Recipe, float], list[Step]]) -> None:
        run, self._run = self._run, None
        if run is not None:
            self.call.context.calls.remove(self)
            run.take(event)


class _InnerWatch:
    """Stands where a client's stream would. It is as slow as the observer that it feeds.

    What it hears is passed on a turn later, so that a stream is never closed from inside its own callback.
    """

    def __init__(self, run: _Run, streams: Streams, caller: Caller) -> None:
        self._run: _Run | None = run
        self._observer = run.stream
        self._soon = streams.context.loop.call_soon
        self.handler = streams.open(WATCH, caller, self, lambda _: None)

    def cancel(self) -> None:
        self._run = None
        self.handler.on_cancel()

    @property
    def writable(self) -> bool:
        return self._observer is None or self._observer.writable

    def send(self, message: bytes) -> None:
        self._soon(
            self._pass_on, lambda recipe, now: recipe.watched(pb.WatchResponse.FromString(message), now)
        )

    def end(self, failure: Failure | None) -> None:
        self._soon(self._pass_on, lambda recipe, now: recipe.watch_ended(failure, now))

    def pause(self) -> None:
        """It sends only one request."""

    def resume(self) -> None:
        pass

    def _pass_on(self, event: Callable[[Recipe, float], list[Step]]) -> None:
        if self._run is not None:
            self._run.take(event)


class _Observer:
    """The client's side of an Observe."""

    def __init__(
        self, locks: Locks, caller: Caller, client: ClientStream, stats: CallEnded, on_end: OnEnd
    ) -> None:
        def end(result: Reply | Failure | None) -> None:
            failure = result if isinstance(result, Failure) else None
            client.end(failure)
            on_end(failure)

        self._context, self._caller = locks.context, caller
        self._has_request = False
        self._run = _Run(locks, stats, end, client)
        self._run.end_at(locks.context.patience.last_moment(caller))

    def on_message(self, message: bytes) -> None:
        if not self._has_request:
            self._has_request = True
            self._run.begin(Observe, message, self._caller)

    def on_half_close(self) -> None:
        if not self._has_request:
            self._run.finish(outcomes.NO_REQUEST)

    def on_writable(self) -> None:
        self._run.client_writable()

    def on_cancel(self) -> None:
        self._run.finish(self._context.patience.why_cancelled(self._caller, self._context.now()))
