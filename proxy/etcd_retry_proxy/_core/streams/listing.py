"""A streamed list (RangeStream), which goes on at the same revision when its member fails.

etcd names the revision, and the cluster, only in the last chunk. So each upstream stream follows a small read
of the list's first key, and goes to the member that answered it. That read is an ordinary one: it is held,
retried and hedged, and its reply is checked. The first fixes the revision. After a break, the list goes on
behind the last key that the client got, with what is left of the limit.

Each event returns the steps to take, and may move `wake_at`.
"""

import math
from dataclasses import dataclass
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.header import header_of
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.delivery import World
from etcd_retry_proxy._core.retry.patience import has_given_up
from etcd_retry_proxy._core.retry.steps import Request
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, Origin, Reply
from etcd_retry_proxy._core.streams.base import NOT_OUR_HISTORY
from etcd_retry_proxy._core.streams.chunks import outline_of
from etcd_retry_proxy._wire import etcd_pb2 as pb

_NAME: Final = methods.RANGE_STREAM.name
_FIRST_VERSION: Final = (3, 7)
_COMPACTED: Final = "etcdserver: mvcc: required revision has been compacted"
_REASONS: Final = {_COMPACTED: "compacted", outcomes.FUTURE_REVISION: outcomes.MEMBER_LAGS.reason}
# Clients take these for their own deadline, for a revision that they chose, or for an old etcd.
_MISLEADING: Final = (Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.OUT_OF_RANGE, Code.UNIMPLEMENTED)


@dataclass(frozen=True, slots=True)
class Read:
    """Deliver this, and call `read_ended`."""

    request: Request
    passed_over: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Open:
    """Open an upstream stream to the member that answered the read."""

    request: bytes
    needs_leader: bool


@dataclass(frozen=True, slots=True)
class Close:
    """Cancel the upstream stream. `failure` is what its member did wrong, if anything."""

    failure: Failure | None = None


@dataclass(frozen=True, slots=True)
class Send:
    chunk: bytes
    header: pb.Header | None
    """The member's own, if this is the last chunk."""


@dataclass(frozen=True, slots=True)
class End:
    failure: Failure | None


Step = Read | Open | Close | Send | End


class Place:
    """How far the client has got, and what is left to ask for."""

    def __init__(self, request: bytes) -> None:
        self._request = request
        try:
            self._asked = pb.RangeRequest.FromString(request)
        except DecodeError:
            self._asked = pb.RangeRequest()  # etcd words the refusal.
        self._fixed_revision = 0
        self._keys = 0
        self._last_key = b""
        self.complete = False

    @property
    def serializable(self) -> bool:
        return self._asked.serializable

    @property
    def begun(self) -> bool:
        return self._keys > 0

    @property
    def revision_is_ours(self) -> bool:
        return self._fixed_revision > 0 and self._asked.revision <= 0

    @property
    def can_go_on(self) -> bool:
        # With another sort target, etcd sorts each chunk by itself, and a chunk's last key says nothing.
        return not self.begun or (self._fixed_revision > 0 and not self._asked.sort_target)

    def fix(self, current_revision: int) -> None:
        """Until the first chunk, any revision will do. 0 means that none is known."""
        if not self.begun:
            given = self._asked.revision
            self._fixed_revision = given if given > 0 and current_revision else current_revision

    def small_read(self) -> bytes:
        """It needs no right that the list does not need."""
        revision = self._fixed_revision if self.begun else self._asked.revision
        read = pb.RangeRequest(
            key=self._asked.key, revision=revision, serializable=self.serializable, count_only=True
        )
        return read.SerializeToString()

    def rest(self) -> bytes:
        if not self._fixed_revision:
            return self._request
        rest = pb.RangeRequest.FromString(self._request)
        rest.revision = self._fixed_revision
        if self.begun:
            rest.key = self._last_key + b"\0"
            if rest.limit > 0:
                rest.limit -= self._keys
        return rest.SerializeToString()

    def advance(self, keys: int, last_key: bytes) -> None:
        if keys:
            self._keys, self._last_key = self._keys + keys, last_key

    def finish(self, chunk: bytes, header: pb.Header, keys_of_this_stream: int) -> bytes:
        """The last chunk, as one unbroken stream of the client's own request would have ended."""
        self.complete = True
        revision = self._fixed_revision if self.revision_is_ours else header.revision
        if revision == header.revision and keys_of_this_stream == self._keys:
            return chunk
        last = pb.RangeStreamResponse.FromString(chunk)
        last.range_response.header.revision = revision
        last.range_response.count += self._keys - keys_of_this_stream
        return last.SerializeToString()


class Listing:
    def __init__(
        self, world: World, request: bytes, caller: Caller, stats: records.CallEnded, now: float
    ) -> None:
        self._world, self._timing = world, world.cluster.timing
        self._place = Place(request)
        self._caller = caller
        self._stats = stats
        self.wake_at = math.inf
        self._reading = False
        self._member: Member | None = None
        """Where the upstream stream is, if one is open."""
        self._keys_from_member = 0
        self._least_revision = 0
        self._sources: list[Member] = []
        """The members whose chunks the client has."""
        self._epoch = world.cluster.view.epoch
        self._heard_at = now
        self._reader_is_behind = False
        self._waiting_since = now
        """The start of the retry window, which each failover has to itself."""
        self._why_moved = ""
        self._failures = 0
        self._not_before = now
        self._too_old: tuple[int, ...] = ()
        self._too_old_at = now

    # Events

    def wake(self, now: float) -> list[Step]:
        """The start, the timer, or a change in the cluster."""
        self.wake_at = math.inf
        place = self._place
        if place.begun and self._history_changed():
            return [End(outcomes.REOPEN)]
        if self._member is not None and not self._member.ejected:
            return []
        if place.complete:
            return [End(None)]  # Only the status is missing.
        if self._too_old:
            self.wake_at = max(self._too_old_at, self._silent_since(now)) + self._timing.election
            if now >= self.wake_at:
                return [End(outcomes.REOPEN)]
        if self._reading:
            return []
        if now < self._not_before:
            self.wake_at = min(self.wake_at, self._not_before)
            return []
        return [self._read(now)]

    def read_ended(self, member: Member | None, result: Reply | Failure, now: float) -> list[Step]:
        """`member` gave the result, unless the proxy did."""
        self._reading = False
        place, current = self._place, self._member
        if place.complete or (place.begun and self._history_changed()):
            return self.wake(now)
        header = header_of(result.body) if isinstance(result, Reply) else None
        if current is not None:
            # A member that was given up may still finish, so its stream is kept until another can start.
            if current.ejected and isinstance(result, Failure):
                if now >= self._silent_since(now) + self._timing.transfer:
                    return [End(result)]
            elif current.ejected and member is not None and member is not current:
                return self._open(member, header, now)
            self._not_before = now + self._timing.list_retry
            return self.wake(now)
        if isinstance(result, Failure) and (place.begun or not _is_refusal(result)):
            return [End(result)]
        # After a refusal the list draws its own, which may be UNIMPLEMENTED.
        assert member is not None
        return self._open(member, header, now)

    def chunk_came(self, chunk: bytes, now: float) -> list[Step]:
        member, place = self._member, self._place
        assert member is not None
        outline = outline_of(chunk)
        header = outline.header
        if header is not None and (fault := self._fault_in(header, member)):
            # The chunks before it came from the same place, and cannot be taken back.
            return [Close(fault), End(fault)] if self._keys_from_member else self._broke(fault, now)
        if member not in self._sources:
            self._sources.append(member)
        if not self._keys_from_member:
            self._too_old = ()
        self._heard_at, self._failures = now, 0
        if header is not None:
            return [Send(place.finish(chunk, header, self._keys_from_member), header)]
        place.advance(outline.keys, outline.last_key)
        self._keys_from_member += outline.keys
        return [Send(chunk, None)]

    def stream_ended(self, failure: Failure | None, now: float) -> list[Step]:
        member, place = self._member, self._place
        assert member is not None
        if failure is None:
            return [End(None if place.complete else outcomes.REOPEN)]
        if outcomes.verdict_of(failure).retryable:
            return [Close(failure), End(None)] if place.complete else self._broke(failure, now)
        if failure.code is Code.UNIMPLEMENTED and place.begun:
            self._member = None
            return [Close(), *self._pass_over(member, now)]
        # The read has passed at this revision, so a balancer has sent the stream to a member that lags.
        lags = failure.message == outcomes.FUTURE_REVISION and self._least_revision > 0
        overtaken = failure.message == _COMPACTED and place.revision_is_ours and not place.begun
        return self._broke(failure, now) if lags or overtaken else [End(failure)]

    def reader_is_behind(self, behind: bool, now: float) -> None:
        """While it is, the silence is of the client's making."""
        self._reader_is_behind, self._heard_at = behind, now

    # Steps

    def _read(self, now: float) -> Read:
        self._reading = True
        if self._member is not None:
            self._waiting_since = now
        read = self._place.small_read()
        plan = methods.RANGE_STREAM.plan_for(read)
        if self._too_old and plan is methods.READ:
            plan = methods.LIST  # A hedge could go to a member that was passed over.
        request = Request(methods.RANGE, plan, read, self._caller, self._waiting_since, self._stats)
        return Read(request, self._too_old)

    def _open(self, member: Member, header: pb.Header | None, now: float) -> list[Step]:
        place, steps = self._place, list[Step]()
        if not place.can_go_on:
            return [End(outcomes.REOPEN)]
        if place.begun and () < member.report.version < _FIRST_VERSION:
            return self._pass_over(member, now)
        if self._member is not None:
            steps.append(Close())
            self._why_moved = self._member.state
        if self._why_moved:
            self._stats.trouble = self._stats.trouble or self._why_moved
            moved = records.StreamResumed if place.begun else records.Retried
            self._world.emit(moved(_NAME, self._why_moved, member.endpoint))
        self._member, self._keys_from_member, self._heard_at = member, 0, now
        self._least_revision = 0 if header is None else header.revision
        self._epoch = self._world.cluster.view.epoch
        place.fix(self._least_revision)
        if member.ejected:
            self._not_before = now + self._timing.list_retry
        return [*steps, Open(place.rest(), needs_leader=not place.serializable), *self.wake(now)]

    def _pass_over(self, member: Member, now: float) -> list[Step]:
        if not self._too_old:
            self._too_old_at = now
        if member.id in self._too_old:
            self._not_before = now + self._timing.list_retry
        else:
            self._too_old += (member.id,)
        return self.wake(now)

    def _broke(self, failure: Failure, now: float) -> list[Step]:
        world = self._world
        self._member = None
        self._why_moved = _REASONS.get(failure.message) or outcomes.reason_of(failure)
        if not self._failures or self._reader_is_behind:
            self._waiting_since = now
        if has_given_up(self._caller, now):
            return [End(outcomes.DEADLINE_PASSED)]
        give_up: list[Step] = [
            Close(failure),
            End(outcomes.REOPEN if failure.code in _MISLEADING else failure),
        ]
        limit, _ = world.patience.limit_of(self._caller, self._waiting_since)
        if now >= limit or not self._place.can_go_on:
            return give_up
        # The first failure since a chunk is free, as a failover's is.
        if self._failures and not world.budget.withdraw(now):
            world.emit(records.BudgetExhausted(_NAME))
            return give_up
        self._failures += 1
        self._not_before = now + world.backoff(self._failures, failover=self._failures == 1)
        return [Close(failure), *self.wake(now)]

    def _fault_in(self, header: pb.Header, member: Member) -> Failure | None:
        if header.cluster_id != member.report.cluster_id:
            return outcomes.WRONG_CLUSTER
        return outcomes.STALE_REPLY if header.revision < self._least_revision else None

    def _history_changed(self) -> bool:
        """In another history, the same revision has other keys."""
        return self._world.cluster.view.epoch != self._epoch or any(
            member.state in NOT_OUR_HISTORY for member in self._sources
        )

    def _silent_since(self, now: float) -> float:
        return now if self._reader_is_behind and self._member is not None else self._heard_at


def _is_refusal(failure: Failure) -> bool:
    return failure.origin is Origin.ETCD and not outcomes.verdict_of(failure).retryable
