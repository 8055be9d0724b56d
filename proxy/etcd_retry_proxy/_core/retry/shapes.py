"""Knows kube-apiserver's creates, updates and deletes by their tags, in a fraction of the time of parsing."""

from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.wire_format import varint_at
from etcd_retry_proxy._wire import etcd_pb2 as pb

_COMPARE: Final = 1 << 3 | 2
_NUMBER: Final = 0
_SIZED: Final = 2
_MOST_TAGS: Final = 32


def writes_one_key(txn: bytes) -> bool:
    """True only for a well-formed Txn that compares one key's revision, and puts or deletes one key.

    If the compare fails, it reads one key as it is now, or does nothing. False proves nothing.
    """
    return _shape_of(txn) in _SHAPES


def _shape_of(txn: bytes) -> tuple[int, ...]:
    tags: list[int] = []
    try:
        return tuple(tags) if _add_tags(tags, txn, 0, len(txn), 2) else ()
    except (IndexError, DecodeError):
        return ()


def _add_tags(tags: list[int], data: bytes, at: int, stop: int, depth: int) -> bool:
    """A 0 ends each inner message. False for a malformed one, or a field of an unusual kind or size."""
    while at < stop and len(tags) < _MOST_TAGS:
        tag, value, start = data[at], data[at + 1], at + 2
        if value >= 0x80:
            value, start = varint_at(data, at + 1)
        if not 8 <= tag < 0x80:
            return False
        tags.append(tag)
        if tag & 7 == _NUMBER:
            at = start
            continue
        if tag & 7 != _SIZED or start - at > 4:
            return False
        at = start + value
        if depth:
            # A Txn holds compares, whose fields are plain, and ops, which hold one more message.
            if not _add_tags(tags, data, start, at, 0 if tag == _COMPARE else depth - 1):
                return False
            tags.append(0)
    return at == stop


_SHAPES: Final = {
    _shape_of(
        pb.TxnRequest(
            compare=[pb.Compare(target=pb.Compare.MOD, key=b"k", mod_revision=1)],
            success=[write],
            failure=reads,
        ).SerializeToString()
    )
    for write in [
        pb.Op(put=pb.PutRequest(key=b"k", value=b"v")),
        pb.Op(put=pb.PutRequest(key=b"k", value=b"v", lease=1)),
        pb.Op(delete=pb.DeleteRangeRequest(key=b"k")),
    ]
    for reads in [[], [pb.Op(range=pb.RangeRequest(key=b"k"))]]
}
