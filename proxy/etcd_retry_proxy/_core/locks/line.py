"""The keys under one name. They stand in the order of their `create_revision`, and the first one holds."""

from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._core.locks.recipe import Ask, Watch
from etcd_retry_proxy._core.retry.methods import LEASE_GRANT, RANGE, TRANSACTION
from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._wire import etcd_pb2 as pb

_ASCENDING: Final = 1
_DESCENDING: Final = 2
_BY_CREATION: Final = 2
_NO_PUTS: Final = 0
_SESSION_SECONDS: Final = 60


@dataclass(frozen=True, slots=True)
class Sight:
    """A contender's key and one that stands ahead of it, at one revision."""

    header: pb.Header
    own: pb.KeyValue | None
    ahead: pb.KeyValue | None

    @staticmethod
    def of(reply: bytes) -> "Sight":
        """Reads the reply to `Line.look`."""
        parsed = pb.TxnResponse.FromString(reply)
        own, other = (next(iter(result.range.kvs), None) for result in parsed.responses)
        is_ahead = own is not None and other is not None and other.create_revision < own.create_revision
        return Sight(parsed.header, own, other if is_ahead else None)


class Line:
    def __init__(self, name: bytes) -> None:
        self._start, self._end = name + b"/", name + b"0"

    def key_of(self, lease: int) -> bytes:
        return b"%s%x" % (self._start, lease)

    def look(self, key: bytes, created: int, caller: Caller) -> Ask:
        """Read a key with the one just ahead of it or, while `created` is 0 for unknown, with the first."""
        other = self._first()
        other.keys_only = True
        if created:
            other.sort_order, other.max_create_revision = _DESCENDING, created - 1
        return transaction([], [pb.Op(range=pb.RangeRequest(key=key)), pb.Op(range=other)], caller)

    def read_first(self, caller: Caller) -> Ask:
        return Ask(RANGE, self._first().SerializeToString(), caller)

    def watch_all(self, revision: int, caller: Caller) -> Watch:
        return _watch(pb.WatchCreateRequest(key=self._start, range_end=self._end), revision, caller)

    def _first(self) -> pb.RangeRequest:
        return pb.RangeRequest(
            key=self._start, range_end=self._end, limit=1, sort_order=_ASCENDING, sort_target=_BY_CREATION
        )


def watch_key(key: bytes, revision: int, caller: Caller, *, puts: bool) -> Watch:
    return _watch(pb.WatchCreateRequest(key=key, filters=[] if puts else [_NO_PUTS]), revision, caller)


def _watch(create: pb.WatchCreateRequest, revision: int, caller: Caller) -> Watch:
    # At the revision that was read, and not after it: old releases lose a delete at the very revision at
    # which both a compaction and the watch begin.
    create.start_revision = revision
    create.fragment = True  # Otherwise a long revision could come in parts that are no messages.
    return Watch(pb.WatchRequest(create=create).SerializeToString(), caller)


def written_at(key: bytes, revision: int) -> pb.Compare:
    """With revision 0, the key must be absent."""
    return pb.Compare(key=key, target=pb.Compare.MOD, mod_revision=revision)


def created_at(key: bytes, revision: int) -> pb.Compare:
    return pb.Compare(key=key, target=pb.Compare.CREATE, create_revision=revision)


def still_there(kv: pb.KeyValue | None) -> list[pb.Compare]:
    return [] if kv is None else [created_at(kv.key, kv.create_revision)]


def transaction(compares: list[pb.Compare], ops: list[pb.Op], caller: Caller) -> Ask:
    return Ask(TRANSACTION, pb.TxnRequest(compare=compares, success=ops).SerializeToString(), caller)


def delete(key: bytes, revision: int, caller: Caller, behind: pb.KeyValue | None = None) -> Ask:
    """Delete the key as it was written at this revision. A late copy cannot touch a later claim."""
    op = pb.Op(delete=pb.DeleteRangeRequest(key=key))
    return transaction([written_at(key, revision), *still_there(behind)], [op], caller)


def grant_lease(caller: Caller) -> Ask:
    """What etcd does for a request that names no lease. Nobody renews it."""
    return Ask(LEASE_GRANT, pb.LeaseGrantRequest(ttl=_SESSION_SECONDS).SerializeToString(), caller)
