"""Membership changes: one at a time, held through refusals that pass, and resolved from the member list."""

import asyncio
import math
from typing import Final

from etcd_retry_proxy._calls.attempts import Attempts
from etcd_retry_proxy._calls.flight import Flight
from etcd_retry_proxy._core.records import Resolution, Retried, WriteDoubted
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.membership import Change, learners
from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, RpcError
from etcd_retry_proxy._members.links import MemberLinks, catch_up, was_answered
from etcd_retry_proxy._wire import etcd_pb2 as pb

CHANGES: Final = (methods.MEMBER_ADD, methods.MEMBER_PROMOTE, methods.MEMBER_REMOVE, methods.MEMBER_UPDATE)

_POLL_SECONDS: Final = 0.25
# etcd has no timeout of its own here, and raft drops a change that overlaps another without a word.
_FIRST_ATTEMPT_SECONDS: Final = 2.0
# Leaves time for etcd's refusal to reach the caller before its deadline.
_ANSWER_SECONDS: Final = 0.3
_UPDATE_SECONDS: Final = 15.0
_LINEARIZABLE: Final = pb.MemberListRequest(linearizable=True).SerializeToString()


async def change_members(flight: Flight, request: bytes, turn: asyncio.Lock) -> bytes:
    if flight.method is methods.MEMBER_UPDATE:
        async with turn:
            return await _attempts(flight, request, _UPDATE_SECONDS).run()
    call = _ChangeCall(flight, request, turn)
    resolution, started_at = Resolution.UNRESOLVED, flight.context.loop.time()
    try:
        reply = await call.run()
        resolution = Resolution.APPLIED
        return reply
    except RpcError as error:
        raise RpcError(outcomes.OUTCOME_UNKNOWN) if call.in_doubt else error from None
    finally:
        # Lists and other callers' turns are time spent on etcd too, not the proxy's overhead.
        flight.upstream_seconds = flight.context.loop.time() - started_at - flight.held_seconds
        flight.context.members.probe_now()
        if call.in_doubt:
            flight.context.emit(WriteDoubted(flight.method.name, resolution))


def _attempts(flight: Flight, request: bytes, seconds: float) -> Attempts[bytes]:
    async def send(
        connection: MemberLinks, path: str, body: bytes, metadata: Metadata, left: float | None
    ) -> bytes:
        return await connection.calls.unary(path, body, metadata, min(left or seconds, seconds))

    return Attempts(flight, methods.WRITE, request, send)


class _ChangeCall:
    def __init__(self, flight: Flight, request: bytes, turn: asyncio.Lock) -> None:
        self._flight = flight
        self._context = flight.context
        self._change = Change(flight.method, request)
        self._turn = turn
        self._seconds = _FIRST_ATTEMPT_SECONDS
        self.in_doubt = False
        """Some copy may have applied, or still may."""
        self._before_doubt: pb.MemberListResponse | None = None
        self._may_send = True
        self._refusal: Failure | None = None
        self._learner_limit = math.inf
        self._pending = ""
        """Why the next attempt is a retry."""

    async def run(self) -> bytes:
        flight, now = self._flight, self._context.loop.time
        give_up_at = now() + (self._context.settings.join_window or math.inf)
        if flight.caller.deadline is not None:
            give_up_at = min(give_up_at, flight.caller.deadline - _ANSWER_SECONDS)
        while True:
            # The turn is given up between rounds, so that a waiting add never blocks the promotion that
            # frees it.
            try:
                async with asyncio.timeout_at(
                    give_up_at if self._refusal and give_up_at < math.inf else None
                ):
                    await self._turn.acquire()
            except TimeoutError:
                break
            try:
                if (reply := await self._round()) is not None:
                    return reply
            finally:
                self._turn.release()
            if not self._may_send:
                give_up_at = min(give_up_at, now() + (self._context.settings.retry_window or math.inf))
            await flight.hold(min(now() + _POLL_SECONDS, give_up_at))
            if now() >= give_up_at - _POLL_SECONDS / 2:
                break
        raise RpcError(self._refusal or outcomes.OUTCOME_UNKNOWN)

    async def _round(self) -> bytes | None:
        listed = await self._list()
        if made := self._reply_if_made(listed):
            return made
        # etcd counts learners only once the change is in its log, so each try would cost a raft entry.
        if not self._may_send or (listed is not None and learners(listed) >= self._learner_limit):
            return None

        if self._pending:
            self._context.emit(Retried(self._flight.method.name, self._pending, ""))
        # A flight of its own, so that an election minutes ago has not used up the retry window.
        flight = Flight(self._context, self._flight.method, self._flight.caller, self._flight.size)
        attempts = _attempts(flight, self._change.request, self._seconds)
        try:
            return await attempts.run()
        except RpcError as error:
            if attempts.ledger.in_doubt:
                await self._lost(attempts, error, listed)
                return None
            return await self._refused(error, listed)
        finally:
            self._flight.troubled(flight.trouble, math.inf)

    async def _lost(
        self, attempts: Attempts[bytes], error: RpcError, listed: pb.MemberListResponse | None
    ) -> None:
        self.in_doubt = True
        if listed is None or not outcomes.verdict_of(error.failure, methods.Safety.WRITE).passes:
            raise error
        self._pending = outcomes.reason_of(attempts.last_failure or error.failure)
        self._before_doubt = self._before_doubt or listed
        self._seconds *= 2
        self._may_send = self._change.repeatable or await self._was_delivered(attempts)

    async def _was_delivered(self, attempts: Attempts[bytes]) -> bool:
        """Whether a copy that timed out is past etcd's door: a later call on its connection has passed.

        Then raft has dropped it or has it in the log, ahead of the next copy, which etcd would refuse for its
        peer URLs. A copy that is still on its way could instead bring the member back after its removal.
        """
        connection, failure = attempts.last_connection, attempts.last_failure
        if connection is None or failure is None or failure.code is not Code.DEADLINE_EXCEEDED:
            return False
        if connection.member.roaming:
            return False  # The later call could take another path.
        try:
            metadata = connection.metadata_for(self._flight.caller, needs_leader=True)
            await catch_up(connection.calls, metadata, self._seconds)
        except RpcError:
            return False
        return True

    async def _refused(self, error: RpcError, listed: pb.MemberListResponse | None) -> bytes | None:
        message = error.failure.message
        if self._change.waits_its_turn and message in outcomes.JOIN_REFUSALS:
            self._refusal, self._pending = error.failure, outcomes.JOIN_REFUSALS[message]
            self._flight.troubled(self._pending, math.inf)
            if message == outcomes.TOO_MANY_LEARNERS and listed is not None:
                self._learner_limit = max(1, learners(listed), learners(await self._list() or listed))
            return None
        # "Already exists" may be the work of our own earlier copy.
        if self.in_doubt and (made := self._reply_if_made(await self._list())):
            return made
        raise error

    def _reply_if_made(self, listed: pb.MemberListResponse | None) -> bytes | None:
        if self._before_doubt is None or listed is None:
            return None
        return self._change.reply_if_made(self._before_doubt, listed)

    async def _list(self) -> pb.MemberListResponse | None:
        """The current members, or None if the caller may not list them."""

        async def send(
            connection: MemberLinks, path: str, body: bytes, metadata: Metadata, left: float | None
        ) -> bytes:
            await catch_up(connection.calls, metadata, left)  # etcd 3.4 has no linearizable list.
            return await connection.calls.unary(path, body, metadata, left)

        flight = Flight(self._context, methods.MEMBER_LIST, self._flight.caller)
        try:
            return pb.MemberListResponse.FromString(
                await Attempts(flight, methods.REPEATABLE, _LINEARIZABLE, send).run()
            )
        except RpcError as error:
            if was_answered(error):
                return None
            raise
        finally:
            self._flight.troubled(flight.trouble, math.inf)
