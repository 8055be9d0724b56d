"""Knows kube-apiserver's creates, updates and deletes by their tags, in a fraction of the time of parsing."""

from typing import Final

from etcd_retry_proxy._wire import etcd_pb2 as pb

_COMPARE: Final = 1 << 3 | 2
_NUMBER: Final = 0
_SIZED: Final = 2


def writes_one_key(txn: bytes) -> bool:
    """True only for a well-formed Txn that compares one key's revision, and puts or deletes one key.

    If the compare fails, it reads one key as it is now, or does nothing. False proves nothing.
    """
    return _shape_of(txn) in _SHAPES


def _shape_of(txn: bytes) -> tuple[int, ...]:
    tags: list[int] = []
    return tuple(tags) if _add_tags(tags, txn, 0, len(txn), 2) else ()


def _add_tags(tags: list[int], data: bytes, at: int, stop: int, depth: int) -> bool:
    """A 0 ends each inner message. False for a malformed one, or a field of an unusual kind or size."""
    while at < stop:
        tag, start = data[at], at + 1
        at = start
        while at < stop and at - start < 9 and data[at] >= 0x80:
            at += 1
        if not 8 <= tag < 0x80 or at >= stop or at - start >= 9 or len(tags) >= 32:
            return False
        at += 1
        tags.append(tag)
        if tag & 7 == _NUMBER:
            continue
        size = 0
        for place in range(min(at - start, 3)):
            size |= (data[start + place] & 0x7F) << 7 * place
        if tag & 7 != _SIZED or at - start > 3 or at + size > stop:
            return False
        if depth:
            # A Txn holds compares, whose fields are plain, and ops, which hold one more message.
            if not _add_tags(tags, data, at, at + size, 0 if tag == _COMPARE else depth - 1):
                return False
            tags.append(0)
        at += size
    return True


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
