"""Unlock and Resign: read the key, and delete it as it was read.

A member deletes it by name, or by its `create_revision`. Such a delete cannot be sent twice, and one that a
frozen member applies late takes the lock from a client that has since won it again with the same lease.
"""

from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.locks import line
from etcd_retry_proxy._core.locks.recipe import Ask, Recipe, Step, as_etcd_words_it, leaves_doubt, refusal
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import DELETE_RANGE, RANGE
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb

NO_LEADER_KEY: Final = refusal('"leader" field must be provided')
_MAX_DOUBTS: Final = 3


class _Awaits(Enum):
    KEY = auto()
    DELETION = auto()
    PLAIN_DELETION = auto()


class _Release(Recipe):
    def __init__(self, key: bytes, created: int | None, caller: Caller) -> None:
        self._key, self._caller = key, caller
        self._created = created
        """The `create_revision` of the key to delete. None stands for the one that is found."""
        self._awaits = _Awaits.KEY
        self._revision: int | None = None
        """The `mod_revision` that was read first, or 0 if there was nothing to delete."""
        self._doubts = 0

    def begin(self, now: float) -> list[Step]:
        return self._read()

    def answered(self, reply: bytes, now: float) -> list[Step]:
        if self._awaits is _Awaits.KEY:
            return self._saw(pb.RangeResponse.FromString(reply))
        if self._awaits is _Awaits.DELETION and not pb.TxnResponse.FromString(reply).succeeded:
            return self._read()
        return [_reply(pb.Reply.FromString(reply).header)]

    def failed(self, failure: Failure, now: float) -> list[Step]:
        if self._awaits is _Awaits.DELETION and leaves_doubt(failure):
            self._doubts += 1
            if self._doubts < _MAX_DOUBTS:
                return self._read()
        return [outcomes.OUTCOME_UNKNOWN if self._doubts else as_etcd_words_it(failure)]

    def _read(self) -> list[Step]:
        self._awaits = _Awaits.KEY
        return [Ask(RANGE, pb.RangeRequest(key=self._key, keys_only=True).SerializeToString(), self._caller)]

    def _saw(self, read: pb.RangeResponse) -> list[Step]:
        found = read.kvs[0] if read.kvs else pb.KeyValue()
        if self._created is None:
            self._created = found.create_revision
        revision = found.mod_revision if found.create_revision == self._created else 0
        if self._revision is not None:
            if not (revision and self._revision):
                return [_reply(read.header)]
            if revision != self._revision:
                # The caller may have given this call up unnoticed, and won again. If not, it asks again.
                return [outcomes.OUTCOME_UNKNOWN]
        # With revision 0 this changes nothing, but etcd still judges the caller's right to delete.
        self._awaits, self._revision = _Awaits.DELETION, revision
        return [line.delete(self._key, revision, self._caller)]


class Unlock(_Release):
    def __init__(self, request: bytes, caller: Caller) -> None:
        super().__init__(pb.UnlockRequest.FromString(request).key, None, caller)

    def failed(self, failure: Failure, now: float) -> list[Step]:
        # A plain delete needs no right to read, and is not subject to the quota, as a Txn can be.
        may_not_read = self._awaits is _Awaits.KEY and failure.message == outcomes.PERMISSION_DENIED
        is_full = self._awaits is _Awaits.DELETION and failure.message == outcomes.NO_SPACE
        if (may_not_read or is_full) and not self._doubts:
            self._awaits = _Awaits.PLAIN_DELETION
            return [Ask(DELETE_RANGE, pb.DeleteRangeRequest(key=self._key).SerializeToString(), self._caller)]
        return super().failed(failure, now)


class Resign(_Release):
    def __init__(self, request: bytes, caller: Caller) -> None:
        parsed = pb.ProclaimRequest.FromString(request)
        super().__init__(parsed.leader.key, parsed.leader.rev, caller)
        self._names_leader = parsed.HasField("leader")

    def begin(self, now: float) -> list[Step]:
        return super().begin(now) if self._names_leader else [NO_LEADER_KEY]


def _reply(header: pb.Header) -> Reply:
    return Reply(pb.Reply(header=header).SerializeToString())
