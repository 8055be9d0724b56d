"""The messages of `--exactly-once`: a write that records its own fate in a slot, and the rebuilt reply.

A *slot* is a key of the proxy's own. A *copy* is the client's write plus a compare on the slot's value and a
put of "done" to it. A *settle* makes the same compare and puts "fenced". `settling` reads the results.

The compare is on the value, never on a revision. Each member evaluates it by itself, and one whose revisions
are off by one would skip every write that the others apply.

    copy:    if    the client's compares,    and value(slot) == V
             then  the client's success ops, and put slot = "done <id>"
             else  the client's failure ops, and get slot
    settle:  if value(slot) == V  then put slot = "fenced <id>"  else get slot

A copy is flat, because older etcd releases skip rights and quota checks in a nested Txn.

A receipt is true, because it has a random id and is written in the write's own revision, R. A Txn's changes
share that revision, so R-1 and R are what it saw before and after them, and the reply is rebuilt from reads
at those two. No revision keeps the state between two writes. The reads require the slot to hold this receipt
at R, so they cannot come from another history. Only the header's member ID and term may differ from the lost
reply.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import lru_cache
from itertools import pairwise
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry import methods, outcomes, shapes, txn
from etcd_retry_proxy._wire import etcd_pb2 as pb

DONE: Final = b"done "
FENCED: Final = b"fenced "
FREE: Final = b"free"
COVERED: Final = (methods.PUT, methods.DELETE_RANGE, methods.TRANSACTION)
_SUCCESS: Final = pb.TxnRequest.SUCCESS_FIELD_NUMBER
_PUT: Final = pb.Op.PUT_FIELD_NUMBER
_DELETE: Final = pb.Op.DELETE_FIELD_NUMBER
# etcd's defaults. Lower limits show themselves as a refusal of the wrapped copy.
_MAX_OPS: Final = 128
_MAX_BYTES: Final = 3 * 512 * 1024 - 1024


class Skip(StrEnum):
    """Why a write follows the default rules instead."""

    WRITING_FAILURE_BRANCH = "writing_failure_branch"
    NESTED_TXN = "nested_txn"
    READ_BETWEEN_WRITES = "read_between_writes"
    READS_A_REVISION = "reads_a_revision"
    OVERLAPPING_WRITES = "overlapping_writes"
    COVERS_PREFIX = "covers_prefix"
    OP_LIMIT = "op_limit"
    SIZE_LIMIT = "size_limit"
    UNKNOWN_FIELDS = "unknown_fields"
    RIGHTS_CHECK = "rights_check"
    PERMISSION_DENIED = "permission_denied"
    NO_SPACE = "no_space"
    NO_SLOT = "no_slot"


SKIP_BY_REFUSAL: Final = {
    outcomes.PERMISSION_DENIED: Skip.PERMISSION_DENIED,
    outcomes.TOO_MANY_OPS: Skip.OP_LIMIT,
    outcomes.TOO_LARGE: Skip.SIZE_LIMIT,
}
"""Refusals that the wrapping itself may have caused."""


@dataclass(slots=True)
class Slot:
    key: bytes
    value: bytes
    generation: int
    """Slots of an earlier lease or history are never used again."""


class Fence(Enum):
    """How to make sure that a write which has not applied never will."""

    PUT = auto()
    DELETE = auto()
    """For a full database, which takes no puts."""
    NONE = auto()
    """For a write that etcd has answered, and that therefore cannot apply later."""


class Write:
    """A client's Put, DeleteRange or Txn, as a flat Txn whose reply can be rebuilt.

    It keeps the client's bytes only inside its latest copy, so a large write is in memory once.
    """

    __slots__ = ("_bytes", "_end", "_start", "method", "needs_rights_check")

    def __init__(self, method: methods.Method, request: bytes, *, needs_rights_check: bool) -> None:
        self.method = method
        self.needs_rights_check = needs_rights_check
        """Whether older members would check less of it inside a Txn than they do outside."""
        self._bytes, self._start, self._end = request, 0, len(request)

    @property
    def size(self) -> int:
        return self._end - self._start

    @property
    def request(self) -> bytes:
        return self._bytes[self._start : self._end]

    @property
    def has_reads(self) -> bool:
        body = _as_txn(self.method, self.request)
        return any(op.HasField("range") for op in (*body.success, *body.failure))

    def wrap(self, slot: Slot, attempt_id: bytes) -> bytes:
        request = self.request
        body = request
        if self.method is not methods.TRANSACTION:
            body = _field(_SUCCESS, _field(_PUT if self.method is methods.PUT else _DELETE, request))
        self._start, self._end = len(body) - len(request), len(body)
        # Protobuf merges concatenated messages, which puts our compare and ops after the client's.
        self._bytes = body + _mark(slot, DONE + attempt_id)
        return self._bytes

    def unwrap(self, reply: pb.TxnResponse) -> bytes:
        """The reply to a copy, as the client's own request would have drawn it."""
        del reply.responses[-1]
        return self._for_client(reply)

    def reads_to_rebuild(self, slot: Slot, attempt_id: bytes, revision: int) -> bytes | None:
        """A read-only Txn for all that the reply needs, given that the write applied at `revision`."""
        # After a restore, that revision would name other data. So it would on a member that has diverged.
        same_history = [
            pb.Compare(key=slot.key, target=pb.Compare.VALUE, value=DONE + attempt_id),
            pb.Compare(key=slot.key, target=pb.Compare.MOD, mod_revision=revision),
        ]
        reads, wrote = pb.TxnRequest(compare=same_history), False
        for op in _as_txn(self.method, self.request).success:
            if op.HasField("range"):
                read = reads.success.add(range=op.range).range
                read.serializable, read.revision = False, revision if wrote else revision - 1
                continue
            wrote = True
            if op.HasField("delete"):
                gone = op.delete
                old = pb.RangeRequest(key=gone.key, range_end=gone.range_end, count_only=not gone.prev_kv)
            elif op.put.prev_kv:
                old = pb.RangeRequest(key=op.put.key)
            else:
                continue
            old.revision = revision - 1
            reads.success.add(range=old)
        return reads.SerializeToString() if reads.success else None

    def rebuild(self, header: pb.Header, reads: bytes | None) -> bytes | None:
        """The reply that etcd sent.

        `header` carries the write's revision; `reads` answers `reads_to_rebuild`.
        """
        read = pb.TxnResponse(succeeded=True) if reads is None else pb.TxnResponse.FromString(reads)
        if not read.succeeded:
            return None
        found = iter([result.range for result in read.responses])
        reply = pb.TxnResponse(header=header, succeeded=True)
        # An op's own header shows the new revision from the first change on
        # (server/storage/mvcc/kvstore_txn.go).
        changed = False
        for op in _as_txn(self.method, self.request).success:
            result = reply.responses.add()
            part: pb.RangeResponse | pb.PutResponse | pb.DeleteRangeResponse
            if op.HasField("range"):
                part = result.range
                part.CopyFrom(next(found))
            elif op.HasField("put"):
                part, changed = result.put, True
                if op.put.prev_kv and (old := next(found).kvs):
                    part.prev_kv.CopyFrom(old[0])
            else:
                part, before = result.delete, next(found)
                part.deleted = before.count
                part.prev_kvs.extend(before.kvs)
                changed |= before.count > 0
            part.header.CopyFrom(pb.Header(revision=header.revision if changed else header.revision - 1))
        return self._for_client(reply)

    def _for_client(self, reply: pb.TxnResponse) -> bytes:
        if self.method is methods.TRANSACTION:
            return reply.SerializeToString()
        only = reply.responses[0].put if self.method is methods.PUT else reply.responses[0].delete
        only.header.CopyFrom(reply.header)
        return only.SerializeToString()


def as_write(method: methods.Method, request: bytes, prefix: bytes) -> Write | Skip | None:
    """The write, or why it cannot carry a receipt. None if it is a Txn that only reads."""
    fits = len(request) + 3 * len(prefix) <= _MAX_BYTES
    if method is methods.TRANSACTION and fits and shapes.writes_one_key(request) and prefix not in request:
        return Write(method, request, needs_rights_check=False)
    try:
        body = _as_txn(method, request)
    except DecodeError:
        return Skip.UNKNOWN_FIELDS
    if method is methods.TRANSACTION and txn.is_read_only(body):
        return None
    if not fits:
        return Skip.SIZE_LIMIT
    put = body.success[0].put if method is methods.PUT else None
    needs_rights_check = put is not None and bool(put.prev_kv or put.lease)
    return _obstacle(body, prefix) or Write(method, request, needs_rights_check=needs_rights_check)


def obstacle_in(members: Sequence[Member], write: Write, *, has_identity: bool) -> Skip | None:
    """Why this cluster, as it is now, cannot take a receipt with the write."""
    for member in members:
        if member.report.no_space:
            return Skip.NO_SPACE
    if write.needs_rights_check and has_identity:
        checked = members and all(versions.has(m.report.version, versions.CHECKS_PUT_IN_TXN) for m in members)
        return None if checked else Skip.RIGHTS_CHECK
    return None


def _as_txn(method: methods.Method, request: bytes) -> pb.TxnRequest:
    if method is methods.TRANSACTION:
        return pb.TxnRequest.FromString(request)
    body = pb.TxnRequest()
    op = body.success.add()
    part = op.put if method is methods.PUT else op.delete
    part.SetInParent()
    part.MergeFromString(request)
    return body


def _obstacle(body: pb.TxnRequest, prefix: bytes) -> Skip | None:
    # Slices, because protobuf's own iterator is several times slower.
    compares, success, failure = body.compare[:], body.success[:], body.failure[:]
    if len(compares) >= _MAX_OPS or len(success) >= _MAX_OPS or len(failure) >= _MAX_OPS:
        return Skip.OP_LIMIT
    # A field of a later etcd could change the reply in a way that we cannot rebuild.
    size = body.ByteSize()
    body.DiscardUnknownFields()
    unknown_fields = body.ByteSize() != size

    reads: list[pb.RangeRequest] = []
    writes: list[tuple[bytes, bytes]] = []
    for op in failure:
        kind = op.WhichOneof("kind")
        if kind != "range":
            return Skip.NESTED_TXN if kind == "txn" else Skip.WRITING_FAILURE_BRANCH
        reads.append(op.range)
    read_since_write = False
    for op in success:
        kind = op.WhichOneof("kind")
        if kind == "range":
            reads.append(op.range)
            read_since_write = bool(writes)
        elif kind == "txn" or kind is None:
            return Skip.NESTED_TXN if kind else Skip.UNKNOWN_FIELDS
        elif read_since_write:
            return Skip.READ_BETWEEN_WRITES
        else:
            writes.append((op.put.key, b"") if kind == "put" else (op.delete.key, op.delete.range_end))

    if unknown_fields:
        return Skip.UNKNOWN_FIELDS
    spans = writes.copy()
    for read in reads:
        # At a compacted revision, the member that takes the call refuses the Txn while the others apply it.
        if read.revision:
            return Skip.READS_A_REVISION
        spans.append((read.key, read.range_end))
    for compare in compares:
        spans.append((compare.key, compare.range_end))
    for key, end in spans:
        if key.startswith(prefix) or (end and txn.covers(key, end, prefix)):
            return Skip.COVERS_PREFIX
    return Skip.OVERLAPPING_WRITES if len(writes) > 1 and _overlap(writes) else None


def _overlap(spans: Iterable[tuple[bytes, bytes]]) -> bool:
    return any(
        first[0] == second[0] or txn.covers(*first, second[0]) for first, second in pairwise(sorted(spans))
    )


def settle_request(slot: Slot, attempt_id: bytes, fence: Fence) -> bytes:
    """Fence the write if the slot is unchanged, and read the slot if not. It is safe to repeat."""
    if fence is Fence.PUT:
        return _mark(slot, FENCED + attempt_id)
    request = _if_unchanged(slot)
    op = request.success.add()
    (op.delete if fence is Fence.DELETE else op.range).key = slot.key
    return request.SerializeToString()


def rights_trial(slot: Slot) -> bytes:
    """A Txn that needs the same rights as a receipt, and changes nothing: no slot ever holds this value."""
    return _mark(Slot(slot.key, b"never", slot.generation), slot.value)


def slot_value_in(reply: pb.TxnResponse) -> bytes | None:
    """What the failure branch of a copy or a settle found in the slot. None if there is no slot."""
    found = reply.responses[-1].range.kvs
    return found[0].value if found else None


def create_slots(keys: Sequence[bytes], lease_id: int) -> bytes:
    return pb.TxnRequest(
        compare=[pb.Compare(key=key, target=pb.Compare.CREATE, create_revision=0) for key in keys],
        success=[pb.Op(put=pb.PutRequest(key=key, value=FREE, lease=lease_id)) for key in keys],
    ).SerializeToString()


def _mark(slot: Slot, value: bytes) -> bytes:
    before, after = _marking(slot.key, len(slot.value), len(value))
    return before + slot.value + after + value


@lru_cache(maxsize=4096)
def _marking(key: bytes, old_size: int, new_size: int) -> tuple[bytes, bytes]:
    """What stands before each of the two values in a Txn that replaces one with the other.

    Every write needs one, and building the message takes ten times as long as filling this in.
    """
    request = _if_unchanged(Slot(key, bytes(old_size), 0))
    compare = pb.TxnRequest(compare=request.compare).SerializeToString()
    failure = pb.TxnRequest(failure=request.failure).SerializeToString()
    # `ignore_lease` keeps the lease, and skips etcd's rights check on every key that the lease holds.
    put = pb.PutRequest(key=key, ignore_lease=True).SerializeToString()
    put += pb.PutRequest(value=bytes(new_size)).SerializeToString()
    return compare[:-old_size], failure + _field(_SUCCESS, _field(_PUT, put))[:-new_size]


def _if_unchanged(slot: Slot) -> pb.TxnRequest:
    """A Txn that reads the slot if it has changed, and is yet to be told what to do if it has not."""
    return pb.TxnRequest(
        compare=[pb.Compare(key=slot.key, target=pb.Compare.VALUE, value=slot.value)],
        failure=[pb.Op(range=pb.RangeRequest(key=slot.key))],
    )


def _field(number: int, content: bytes) -> bytes:
    """An encoded message as a field of another, without parsing it."""
    head, size = bytearray([number << 3 | 2]), len(content)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head) + content
