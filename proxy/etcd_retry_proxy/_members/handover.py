"""Asks the leader to hand over, when `_core/cluster/handover.py` says so."""

import asyncio

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.cluster.handover import Handover, Move
from etcd_retry_proxy._core.records import LeaderMoved, Problem
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Metadata, Origin, RpcError
from etcd_retry_proxy._members.login import Login
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._waiting import wait_for_event
from etcd_retry_proxy._wire import etcd_pb2 as pb


class LeaderMover:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._timing = members.cluster.timing
        self._handover = Handover(self._timing, unasked=members.settings.move_leader)
        self.refusal = ""
        """etcd's answer to the latest request, if the proxy lacks the right to make one."""

    async def run(self) -> None:
        members, changed = self._members, asyncio.Event()
        members.listeners.add(changed.set)
        while True:
            await wait_for_event(changed, members.probe_pause)
            if move := self._next_move():
                await self._try(move)

    def _next_move(self) -> Move | None:
        return self._handover.next_move(self._members.cluster.view, self._members.loop.time())

    async def _try(self, move: Move) -> None:
        members, timing = self._members, self._timing
        link = members.links_of(move.leader).probes

        async def send(method: methods.Method, request: bytes, metadata: Metadata) -> bytes:
            return await ask(link, method.path, request, metadata, timing.election)

        if move.leader is members.cluster.view.stalled_leader:
            members.cluster.handing_over(members.loop.time())
            members.refresh()
            await asyncio.sleep(timing.probe_hurried)  # For the writes that a follower is forwarding.
        # A request to a leader that is only out of our reach could arrive much later, and then do harm.
        if not await _answers_at_once(link, timing.overdue) or self._next_move() != move:
            return
        try:
            await Login(members, send).call(
                methods.MOVE_LEADER, pb.MemberRequest(id=move.heir.id).SerializeToString()
            )
        except RpcError as error:
            message = error.failure.message
            if message in outcomes.RIGHTS_ERRORS:
                self.refusal = f"{message}; it needs a --user or --cert with the root role"
                members.emit(Problem("cannot move the lead", self.refusal))
            elif message != outcomes.NOT_LEADER:  # Another proxy was quicker.
                members.emit(Problem("cannot move the lead", message))
            if message != outcomes.NOT_LEADER:
                self._handover.back_off(members.loop.time())
        else:
            self.refusal = ""
            members.emit(LeaderMoved(move.reason, move.leader.endpoint, move.heir.endpoint))
        members.probe_now()
        await asyncio.sleep(timing.probe_hurried)


async def _answers_at_once(link: Link, seconds: float) -> bool:
    """A health check needs no database, so a member that defragments answers it."""
    try:
        await ask(link, methods.HEALTH_CHECK.path, b"", (), seconds)
    except RpcError as error:
        return error.failure.origin is not Origin.PROXY
    return True
