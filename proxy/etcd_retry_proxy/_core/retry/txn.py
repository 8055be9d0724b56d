"""The shapes of a Txn that decide where it goes and whether it may be sent twice.

A key's past revisions cannot settle a guarded Txn that is in doubt: another client may have written the same
bytes.
"""

from etcd_retry_proxy._wire import etcd_pb2 as pb

# As a range's end, this means "and every key after".
TO_THE_END = b"\0"


def is_read_only(txn: pb.TxnRequest) -> bool:
    """As etcd sees it: a nested Txn is a write, whatever it holds (server/etcdserver/txn/txn.go)."""
    success = txn.success
    if success and not success[0].HasField("range"):
        return False  # Nearly every Txn ends here.
    return all(op.HasField("range") for op in (*success, *txn.failure))


def is_serializable(txn: pb.TxnRequest) -> bool:
    """Whether a read-only Txn is served locally. One with no ops at all is."""
    return all(op.range.serializable for op in (*txn.success, *txn.failure))


def is_guarded(txn: pb.TxnRequest) -> bool:
    """Whether the Txn can apply only once, however often it is sent.

    It requires a key to be at a revision, and applying moves the key off that revision for good. A create
    (revision 0) is not guarded: a delete would let a late copy apply.
    """
    if not all(op.HasField("range") for op in txn.failure):
        return False
    return any(
        compare.target == pb.Compare.MOD
        and compare.result == pb.Compare.EQUAL
        and compare.mod_revision > 0
        and not compare.range_end
        and any(_writes(op, compare.key) for op in txn.success)
        for compare in txn.compare
    )


def covers(start: bytes, end: bytes, key: bytes) -> bool:
    """Whether etcd's `key`, `range_end` pair includes a key."""
    if not end:
        return key == start
    return start <= key and (end == TO_THE_END or key < end)


def _writes(op: pb.Op, key: bytes) -> bool:
    if op.HasField("put"):
        return op.put.key == key
    return op.HasField("delete") and covers(op.delete.key, op.delete.range_end, key)
