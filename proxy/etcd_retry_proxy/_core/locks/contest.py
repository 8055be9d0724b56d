"""Lock and Campaign: take a place in the line, and wait until no key stands ahead.

A key is named after its lease, so several calls can stand for one key: a client asks again after a deadline,
perhaps through another proxy, and the call that it gave up may run on for any time. One of them must never
delete the key with which another has won. Three rules see to that.

1. **Every call writes the key**: it creates it, or adopts it by writing it again, which keeps its place. The
   revision of that write is the call's *claim*, and a withdrawal deletes the key only as it was then written.
2. **A claim may be withdrawn only if** the write created the key, or another key stood ahead of it in that
   same Txn. A key that is adopted in first place may be held already, so it stays.
3. **A call wins only** when one linearizable read shows the key first, and no other call can withdraw it:
   the latest write is this call's own, or this call has written the key in first place.

So at a win, claims before the call's own are void by rule 1, and any after it are made in first place and
fall under rule 2. A key that is first stays first for as long as it exists.
"""

from dataclasses import replace
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.locks import line
from etcd_retry_proxy._core.locks.line import Line, Sight
from etcd_retry_proxy._core.locks.recipe import (
    Pause,
    Recipe,
    Step,
    as_etcd_words_it,
    is_retryable,
    leaves_doubt,
    refusal,
)
from etcd_retry_proxy._core.locks.withdrawal import IN_DOUBT, MAY_BE_HELD, Withdrawal
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry.outcomes import DEADLINE_PASSED
from etcd_retry_proxy._core.retry.patience import has_given_up
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.timing import NEVER, Timing
from etcd_retry_proxy._wire import etcd_pb2 as pb

SESSION_EXPIRED: Final = refusal("mutex: session is expired")
NOT_LEADER: Final = refusal("election: not leader")


class _Awaits(Enum):
    LEASE = auto()
    SIGHT = auto()
    CREATION = auto()
    ADOPTION = auto()
    ADOPTION_IN_FIRST_PLACE = auto()


class Lock(Recipe):
    _if_key_is_lost = SESSION_EXPIRED

    def __init__(self, request: bytes, caller: Caller, timing: Timing) -> None:
        self._timing = timing
        self._request = pb.ContendRequest.FromString(request)
        self._caller = caller
        self._writer = replace(caller, deadline=caller.deadline and caller.deadline + timing.late_claim)
        self._line = Line(self._request.name)
        self._awaits = _Awaits.SIGHT
        self._forget()

    def _forget(self) -> None:
        self._created = 0
        """The key's `create_revision`, as last read or written."""
        self._joined: pb.Header | None = None
        """That of this call's first write."""
        self._claim = 0
        self._has_waited = False
        """Another key has stood ahead of the claim."""
        self._wrote_in_first_place = False
        self._doubt: Failure | None = None
        """How a write was lost from sight, until a later one has been answered."""

    @property
    def _key(self) -> bytes:
        return self._line.key_of(self._request.lease)

    def begin(self, now: float) -> list[Step]:
        if self._request.lease:
            return self._look()
        self._awaits = _Awaits.LEASE
        return [line.grant_lease(self._caller)]

    def answered(self, reply: bytes, now: float) -> list[Step]:
        if self._awaits is _Awaits.SIGHT:
            return [DEADLINE_PASSED] if has_given_up(self._caller, now) else self._saw(Sight.of(reply))
        if self._awaits is _Awaits.LEASE:
            self._request.lease = pb.LeaseResponse.FromString(reply).id
        elif (written := pb.TxnResponse.FromString(reply)).succeeded:
            self._claim, self._doubt = written.header.revision, None
            self._joined = self._joined or written.header
            self._wrote_in_first_place = self._awaits is _Awaits.ADOPTION_IN_FIRST_PLACE
            self._has_waited |= self._awaits is _Awaits.ADOPTION
            if self._awaits is _Awaits.CREATION:
                self._created = self._claim
        return self._look()

    def failed(self, failure: Failure, now: float) -> list[Step]:
        was_write = self._awaits not in (_Awaits.LEASE, _Awaits.SIGHT)
        if was_write and leaves_doubt(failure):
            self._doubt = failure
        self._awaits = _Awaits.SIGHT
        # On a member, a call that has its place outlasts any loss of the leader.
        if is_retryable(failure) and (self._joined or self._doubt):
            return [Pause()]
        return [as_etcd_words_it(failure)]

    def watched(self, response: pb.WatchResponse, now: float) -> list[Step]:
        if response.events or response.compact_revision:
            return self._look()
        return [Pause()] if response.canceled else []

    def woke(self, now: float) -> list[Step]:
        return self._look()

    def history_changed(self, now: float) -> list[Step]:
        self._forget()
        return self.begin(now)

    def left(self, now: float) -> Recipe | None:
        self._writer.has_left = True
        if self._wrote_in_first_place or self._awaits is _Awaits.ADOPTION_IN_FIRST_PLACE:
            return Withdrawal(self._line, self._key, self._patient, otherwise=MAY_BE_HELD)
        has_waited = self._has_waited or self._awaits is _Awaits.ADOPTION
        # If the proxy itself was paused, the caller has been gone for longer than we have known.
        left_at = min(now, self._caller.deadline or now)
        return Withdrawal(
            self._line,
            self._key,
            self._patient,
            claim=self._claim,
            is_claiming=self._awaits in (_Awaits.CREATION, _Awaits.ADOPTION),
            prompt_until=left_at + self._timing.prompt_withdrawal if has_waited else NEVER,
            otherwise=IN_DOUBT if self._doubt else "",
        )

    @property
    def _patient(self) -> Caller:
        """The caller's credentials, without the limits that it has set on waiting."""
        metadata = tuple(pair for pair in self._caller.metadata if pair != HAS_LEADER)
        return replace(self._caller, metadata=metadata, deadline=None)

    def _look(self) -> list[Step]:
        self._awaits = _Awaits.SIGHT
        # Until the call has joined, the key can be deleted and made anew, with other keys ahead of it.
        return [self._line.look(self._key, self._created if self._joined else 0, self._caller)]

    def _saw(self, sight: Sight) -> list[Step]:
        own = sight.own
        if not self._joined:
            if own is not None:
                return self._adopt(own, sight.ahead)
            # Of two creations, the late one could bring the key back after its Unlock.
            return [self._doubt] if self._doubt and not self._created else self._create()
        if own is None or own.create_revision != self._created:
            self._claim = 0
            return [self._if_key_is_lost]
        if sight.ahead is not None:
            self._has_waited = True
            return [line.watch_key(sight.ahead.key, sight.header.revision, self._patient, puts=False)]
        if own.mod_revision == self._claim or self._wrote_in_first_place:
            return [Reply(self._victory(sight.header))]
        return self._adopt(own, None)

    def _create(self) -> list[Step]:
        self._awaits, self._created, self._doubt = _Awaits.CREATION, 0, None
        return [line.transaction([line.created_at(self._key, 0)], [self._put(None)], self._writer)]

    def _adopt(self, own: pb.KeyValue, ahead: pb.KeyValue | None) -> list[Step]:
        self._awaits = _Awaits.ADOPTION_IN_FIRST_PLACE if ahead is None else _Awaits.ADOPTION
        self._created = own.create_revision
        compares = [line.written_at(own.key, own.mod_revision), *line.still_there(ahead)]
        return [line.transaction(compares, [self._put(own)], self._writer)]

    def _put(self, own: pb.KeyValue | None) -> pb.Op:
        if own is None:
            return pb.Op(put=pb.PutRequest(key=self._key, lease=self._request.lease))
        return pb.Op(put=pb.PutRequest(key=self._key, ignore_value=True, ignore_lease=True))

    def _victory(self, header: pb.Header) -> bytes:
        return pb.LockResponse(header=header, key=self._key).SerializeToString()


class Campaign(Lock):
    # A member does not read the key again, and so reports a win to a caller whose lease has ended.
    _if_key_is_lost = NOT_LEADER

    def _put(self, own: pb.KeyValue | None) -> pb.Op:
        request = self._request
        if own is None or (own.value != request.value and not self._joined):
            return pb.Op(put=pb.PutRequest(key=self._key, value=request.value, lease=request.lease))
        return super()._put(own)

    def _victory(self, header: pb.Header) -> bytes:
        request = self._request
        leader = pb.LeaderKey(name=request.name, key=self._key, rev=self._created, lease=request.lease)
        return pb.CampaignResponse(header=self._joined, leader=leader).SerializeToString()
