"""Receipts: a write that records its own fate in a slot key, so that a lost reply can be settled.

The write and its fence both require the slot to be at one revision, and both move it. So at most one of
them ever applies, and the slot says which. docs/exactly-once.md has the whole argument.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from itertools import pairwise
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.retry import methods, outcomes, txn
from etcd_retry_proxy._wire import etcd_pb2 as pb

_DONE: Final = b"done "
_FENCED: Final = b"fenced "
_FREE: Final = b"free"
# etcd's defaults. Lower limits show themselves as a refusal of the wrapped copy.
_MAX_OPS: Final = 128
_MAX_BYTES: Final = 3 * 512 * 1024 - 1024


class Skip(StrEnum):
    """Why a write follows the default rules instead."""

    WRITING_FAILURE_BRANCH = "writing_failure_branch"
    NESTED_TXN = "nested_txn"
    READ_BETWEEN_WRITES = "read_between_writes"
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


class Slot(NamedTuple):
    key: bytes
    revision: int
    generation: int
    """Slots of an earlier lease or history are never used again."""


class Fate(Enum):
    APPLIED = auto()
    FENCED = auto()
    """It never applied, and now never can."""
    UNPROVEN = auto()


class Fence(Enum):
    """How to make sure that a write which has not applied never will."""

    PUT = auto()
    DELETE = auto()
    """For a full database, which takes no puts."""
    NONE = auto()
    """For a write that etcd has answered, and that therefore cannot apply later."""


@dataclass(slots=True)
class Write:
    """A client's Put, DeleteRange or Txn, as a flat Txn whose reply can be rebuilt."""

    method: methods.Method
    body: pb.TxnRequest
    encoded: bytes

    @property
    def needs_rights_check(self) -> bool:
        """Whether older members would check less of it inside a Txn than they do outside."""
        return self.method is methods.PUT and bool(
            self.body.success[0].put.prev_kv or self.body.success[0].put.lease
        )

    def wrap(self, slot: Slot, attempt_id: bytes) -> bytes:
        # Protobuf merges concatenated messages, which appends our ops last without copying the client's.
        return self.encoded + _mark(slot, _DONE + attempt_id)

    def unwrap(self, raw: bytes, slot: Slot) -> tuple[bytes, int] | None:
        """The client's reply and the slot's revision after it; None if the slot had changed."""
        reply = pb.TxnResponse.FromString(raw)
        if reply.succeeded:
            revision = reply.header.revision
        elif [kv.mod_revision for kv in reply.responses[-1].range.kvs] == [slot.revision]:
            revision = slot.revision
        else:
            return None
        del reply.responses[-1]
        return self._for_client(reply), revision

    def reads_to_rebuild(self, slot: Slot, revision: int) -> bytes | None:
        """A read-only Txn for all that the reply needs, given that the write applied at `revision`."""
        # After a restore, that revision would name other data.
        same_history = pb.Compare(key=slot.key, target=pb.Compare.MOD, mod_revision=revision)
        reads, wrote = pb.TxnRequest(compare=[same_history]), False
        for op in self.body.success:
            if op.HasField("range"):
                read = reads.success.add(range=op.range).range
                read.serializable = False
                if read.revision <= 0:
                    read.revision = revision if wrote else revision - 1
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
        found = (result.range for result in read.responses)
        reply = pb.TxnResponse(header=header, succeeded=True)
        # An op's own header shows the new revision from the first change on
        # (server/storage/mvcc/kvstore_txn.go).
        changed = False
        for op in self.body.success:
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


def as_write(method: methods.Method, request: bytes, prefix: bytes) -> Write | Skip:
    if len(request) + 3 * len(prefix) > _MAX_BYTES:
        return Skip.SIZE_LIMIT
    body = pb.TxnRequest()
    try:
        if method is methods.TRANSACTION:
            body.ParseFromString(request)
        else:
            op = body.success.add()
            part = op.put if method is methods.PUT else op.delete
            part.SetInParent()
            part.MergeFromString(request)
    except DecodeError:
        return Skip.UNKNOWN_FIELDS
    write = Write(method, body, body.SerializeToString())
    return _obstacle(write, prefix) or write


def _obstacle(write: Write, prefix: bytes) -> Skip | None:
    body = write.body
    # Slices, because protobuf's own iterator is several times slower.
    compares, success, failure = body.compare[:], body.success[:], body.failure[:]
    if len(compares) >= _MAX_OPS or len(success) >= _MAX_OPS or len(failure) >= _MAX_OPS:
        return Skip.OP_LIMIT
    # A field of a later etcd could change the reply in a way that we cannot rebuild.
    body.DiscardUnknownFields()
    unknown_fields = body.ByteSize() != len(write.encoded)

    reads = [(compare.key, compare.range_end) for compare in compares]
    writes: list[tuple[bytes, bytes]] = []
    for op in failure:
        kind = op.WhichOneof("kind")
        if kind != "range":
            return Skip.NESTED_TXN if kind == "txn" else Skip.WRITING_FAILURE_BRANCH
        read = op.range
        reads.append((read.key, read.range_end))
    read_since_write = False
    for op in success:
        kind = op.WhichOneof("kind")
        if kind == "range":
            reads.append((op.range.key, op.range.range_end))
            read_since_write = bool(writes)
        elif kind == "txn" or kind is None:
            return Skip.NESTED_TXN if kind else Skip.UNKNOWN_FIELDS
        elif read_since_write:
            return Skip.READ_BETWEEN_WRITES
        else:
            writes.append((op.put.key, b"") if kind == "put" else (op.delete.key, op.delete.range_end))

    if unknown_fields:
        return Skip.UNKNOWN_FIELDS
    for key, end in reads + writes:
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
        return _mark(slot, _FENCED + attempt_id)
    request = _if_unchanged(slot)
    op = request.success.add()
    (op.delete if fence is Fence.DELETE else op.range).key = slot.key
    return request.SerializeToString()


def fate_of(settled: bytes, attempt_id: bytes) -> tuple[Fate, pb.Header]:
    """Read the reply to a settle, or to a write that found its slot changed.

    For an applied write, the header carries the write's revision.
    """
    reply = pb.TxnResponse.FromString(settled)
    if reply.succeeded:
        return Fate.FENCED, reply.header
    for slot in reply.responses[-1].range.kvs:
        if slot.value == _DONE + attempt_id:
            reply.header.revision = slot.mod_revision
            return Fate.APPLIED, reply.header
        if slot.value == _FENCED + attempt_id:
            return Fate.FENCED, reply.header
    return Fate.UNPROVEN, reply.header


def create_slots(keys: Sequence[bytes], lease_id: int) -> bytes:
    return pb.TxnRequest(
        compare=[pb.Compare(key=key, target=pb.Compare.CREATE, create_revision=0) for key in keys],
        success=[pb.Op(put=pb.PutRequest(key=key, value=_FREE, lease=lease_id)) for key in keys],
    ).SerializeToString()


def _mark(slot: Slot, value: bytes) -> bytes:
    request = _if_unchanged(slot)
    put = request.success.add().put
    # `ignore_lease` keeps the lease, and skips etcd's rights check on every key that the lease holds.
    put.key, put.value, put.ignore_lease = slot.key, value, True
    return request.SerializeToString()


def _if_unchanged(slot: Slot) -> pb.TxnRequest:
    """A Txn that reads the slot if it has changed, and is yet to be told what to do if it has not."""
    request = pb.TxnRequest()
    compare = request.compare.add()
    compare.key, compare.target, compare.mod_revision = slot.key, pb.Compare.MOD, slot.revision
    request.failure.add().range.key = slot.key
    return request
