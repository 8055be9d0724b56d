"""Carries out membership changes. `_core/retry/membership.py` decides each step."""

import asyncio
import contextlib
import math

from google.protobuf.message import DecodeError

from etcd_retry_proxy._calls.awaiting import deliver
from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.records import CallEnded, Resolution, WriteDoubted
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.delivery import Delivery
from etcd_retry_proxy._core.retry.membership import (
    Ask,
    Change,
    EndTurn,
    FollowUp,
    Join,
    Pause,
    Result,
    Step,
    TakeTurn,
)
from etcd_retry_proxy._core.rpc import Failure, Reply, RpcError
from etcd_retry_proxy._members.links import catch_up
from etcd_retry_proxy._wire import etcd_pb2 as pb


def change_members(client: ClientCall, turn: asyncio.Lock) -> None:
    client.work = client.context.loop.create_task(_JoinCall(client, turn).run())


class _JoinCall:
    def __init__(self, client: ClientCall, turn: asyncio.Lock) -> None:
        self._client = client
        self._context = client.context
        self._turn = turn
        self._has_turn = False
        self._size = len(client.request)
        self._join = Join(Change(client.method, client.take_request()), client.stats, client.context.emit)

    async def run(self) -> None:
        context, client, stats = self._context, self._client, self._client.stats
        result: Reply | Failure = outcomes.OUTCOME_UNKNOWN
        try:
            result = Reply(await self._follow_steps())
        except RpcError as error:
            result = error.failure
        except Exception as error:
            result = context.report_bug(error, client.method.name)
        finally:
            self._end_turn()
            context.members.probe_now()
            if self._join.in_doubt:
                resolution = Resolution.APPLIED if isinstance(result, Reply) else Resolution.UNRESOLVED
                context.emit(WriteDoubted(client.method.name, resolution))
        # Lists and other callers' turns are time spent on etcd too, not the proxy's overhead.
        stats.upstream_seconds = context.now() - client.arrived_at - stats.held_seconds
        client.answer(result)

    async def _follow_steps(self) -> bytes:
        settings, deadline = self._context.settings, self._client.caller.deadline
        steps = self._join.steps(self._context.now(), deadline, settings.join_window, settings.retry_window)
        try:
            step = next(steps)
            while True:
                step = steps.send(await self._take(step))
        except StopIteration as end:
            return bytes(end.value)

    async def _take(self, step: Step) -> Result:
        failure = None
        match step:
            case Ask():
                return await self._ask(step)
            case TakeTurn(until):
                failure = await self._take_turn(until)
            case EndTurn():
                self._end_turn()
            case FollowUp(member, seconds):
                failure = await self._follow_up(member, seconds)
            case Pause(until):
                failure = await self._pause(until)
        return Result(self._context.now(), failure=failure)

    async def _ask(self, step: Ask) -> Result:
        context, client = self._context, self._client
        # It arrives now, so that an election minutes ago has not used up the retry window.
        stats = CallEnded(step.method.name, None, None)
        delivery = Delivery(
            context.world, step.method, step.plan, step.request, client.caller, context.now(), stats
        )
        delivery.attempt_seconds = step.attempt_seconds
        self._spare_removed_member(step)
        result = await deliver(context, delivery)
        self._spare_removed_member(step, refused=isinstance(result, Failure) and not delivery.ledger.in_doubt)
        client.stats.trouble = client.stats.trouble or stats.trouble
        if isinstance(result, Reply):
            return Result(context.now(), result.body)
        return Result(
            context.now(), b"", result, delivery.ledger.in_doubt, delivery.last_failure, delivery.last_member
        )

    def _spare_removed_member(self, step: Ask, *, refused: bool = False) -> None:
        if step.method is methods.MEMBER_REMOVE:
            with contextlib.suppress(DecodeError):  # etcd words the refusal.
                self._context.members.removing(pb.MemberRequest.FromString(step.request).id, refused=refused)

    async def _take_turn(self, until: float) -> Failure | None:
        try:
            async with asyncio.timeout_at(until if until < math.inf else None):
                self._has_turn = await self._turn.acquire()
        except TimeoutError:
            return outcomes.DEADLINE_PASSED
        return None

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._turn.release()

    async def _follow_up(self, member: Member, seconds: float) -> Failure | None:
        members = self._context.members
        if member not in members.cluster.view.members or not members.links_of(member).calls.is_one_connection:
            return outcomes.OUTCOME_UNKNOWN
        links = members.links_of(member)
        try:
            await catch_up(links.calls, links.metadata_for(self._client.caller, needs_leader=True), seconds)
        except RpcError as error:
            return error.failure
        return None

    async def _pause(self, until: float) -> Failure | None:
        world, now = self._context.world, self._context.now
        if (hold := world.hold(self._size, self._client.stats, now())) is None:
            return outcomes.HOLD_FULL
        try:
            await asyncio.sleep(until - now())
        finally:
            hold.release(now())
        return None
