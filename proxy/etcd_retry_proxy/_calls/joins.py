"""Carries out membership changes. `_core/retry/membership.py` decides each step."""

import asyncio
import contextlib
import math

from google.protobuf.message import DecodeError

from etcd_retry_proxy._calls.awaiting import deliver
from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.retry.membership import Ask, Change, FollowUp, Join, Pause, Step, TakeTurn
from etcd_retry_proxy._core.retry.steps import Fail, Request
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
        change = Change(client.method, client.take_request())
        self._join = Join(client.context.world, change, client.caller.deadline, client.stats)

    async def run(self) -> None:
        context, client, stats = self._context, self._client, self._client.stats
        step = self._join.begin(context.settings.join_window, context.now())
        try:
            while not isinstance(step, (Reply, Failure)):
                step = await self._take(step)
        except Exception as error:
            step = context.report_bug(error, client.method.name)
        finally:
            self._end_turn()
            context.members.probe_now()
            self._join.ended(was_made=isinstance(step, Reply), now=context.now())
        # Lists and other callers' turns are time spent on etcd too, not the proxy's overhead.
        stats.upstream_seconds = context.now() - client.arrived_at - stats.held_seconds
        client.answer(step)

    async def _take(self, step: Ask | TakeTurn | FollowUp | Pause) -> Step:
        join, now = self._join, self._context.now
        match step:
            case Ask():
                end = await self._ask(step)
                return join.failed(end, now()) if isinstance(end, Fail) else join.answered(end.body, now())
            case TakeTurn(until):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(until if until < math.inf else None):
                        self._has_turn = await self._turn.acquire()
                return join.turn_came() if self._has_turn else join.turn_missed()
            case FollowUp(member, seconds):
                return join.followed_up(await self._follow_up(member, seconds), now())
            case Pause(until):
                self._end_turn()
                await asyncio.sleep(until - now())
                return join.woke(now())

    async def _ask(self, step: Ask) -> Reply | Fail:
        context, client = self._context, self._client
        # It arrives now, so that an election minutes ago has not used up the retry window.
        stats = CallEnded(step.method.name, None, None)
        request = Request(step.method, step.plan, step.request, client.caller, context.now(), stats)
        self._spare_removed_member(step)
        end = await deliver(context, request, step.attempt_seconds)
        self._spare_removed_member(step, refused=isinstance(end, Fail) and not end.in_doubt)
        client.stats.trouble = client.stats.trouble or stats.trouble
        return end

    def _spare_removed_member(self, step: Ask, *, refused: bool = False) -> None:
        if step.method is methods.MEMBER_REMOVE:
            with contextlib.suppress(DecodeError):  # etcd words the refusal.
                self._context.members.removing(pb.MemberRequest.FromString(step.request).id, refused=refused)

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._turn.release()

    async def _follow_up(self, member: Member, seconds: float) -> bool:
        members = self._context.members
        if member not in members.cluster.view.members or not members.links_of(member).calls.is_one_connection:
            return False
        links = members.links_of(member)
        try:
            await catch_up(links.calls, links.metadata_for(self._client.caller, needs_leader=True), seconds)
        except RpcError:
            return False
        return True
