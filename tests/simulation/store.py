"""etcd's key-value semantics, as far as the simulated calls and the proxy's receipts use them."""

import itertools
import operator

from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch import model

_ABSENT = pb.KeyValue()
_SORT_TARGETS = ("key", "version", "create_revision", "mod_revision", "value")
_RELATIONS = {
    pb.Compare.EQUAL: operator.eq,
    pb.Compare.NOT_EQUAL: operator.ne,
    pb.Compare.GREATER: operator.gt,
    pb.Compare.LESS: operator.lt,
}


def refusal(code, text):
    return RpcError(Failure(code, f"etcdserver: {text}"))


def as_txn(method, request):
    """A Range, Put, DeleteRange or Txn request as a Txn."""
    if method == "Txn":
        return pb.TxnRequest.FromString(request)
    txn = pb.TxnRequest()
    _only_part(method, txn.success.add()).ParseFromString(request)
    return txn


def as_reply(method, reply):
    """The answer to `as_txn(method, ...)` in the method's own type."""
    return reply if method == "Txn" else _only_part(method, reply.responses[0])


def _only_part(method, op):
    return getattr(op, {"Range": "range", "Put": "put", "DeleteRange": "delete"}[method])


def writes(txn):
    return any(not op.HasField("range") for op in itertools.chain(txn.success, txn.failure))


def is_serializable(txn):
    return all(op.range.serializable for op in itertools.chain(txn.success, txn.failure))


def first_key(txn):
    op = next(itertools.chain(txn.success, txn.failure), None)
    return getattr(op, op.WhichOneof("kind")).key if op else None


class Store:
    def __init__(self, on_commit=lambda: None):
        self.history = [{}, {}]
        """The keys at each revision."""
        self.changes = model.Store()
        """The same history as events, which is how watches see it."""
        self.on_commit = on_commit
        self.compacted = 0
        self.leases = set()

    @property
    def revision(self):
        return len(self.history) - 1

    def apply(self, txn):
        reply, keys = self.evaluate(txn, self.revision)
        if keys is not self.history[-1]:
            self._commit(keys)
        return reply

    def copy(self, revision):
        """Another store, with this history up to `revision`."""
        twin = Store()
        twin.history, twin.leases = self.history[: revision + 1], set(self.leases)
        twin.changes.revision = revision
        twin.changes.events.update({r: events for r, events in self.changes.events.items() if r <= revision})
        return twin

    def repeat(self, events):
        """Make the changes that another store has made, under this one's next revision."""
        keys = self.history[-1].copy()
        for event in events:
            old = keys.pop(event.kv.key, None)
            if event.type == event.PUT:
                put = pb.PutRequest(key=event.kv.key, value=event.kv.value)
                keys[put.key] = self._put(put, old, self.revision + 1)
        self._commit(keys)

    def put(self, key, value=b""):
        self.apply(pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=key, value=value))]))

    def continues(self, other, revision):
        """Whether it has the other's history up to that revision."""
        return (
            min(self.revision, other.revision) >= revision
            and self.history[revision] == other.history[revision]
        )

    def revoke(self, lease):
        self.leases.discard(lease)
        kept = {key: kv for key, kv in self.history[-1].items() if kv.lease != lease}
        if len(kept) < len(self.history[-1]):
            self._commit(kept)

    def compact(self):
        self.compacted = self.revision
        self.changes.compact(self.revision)

    def _commit(self, keys):
        before = self.history[-1]
        self.history.append(keys)
        revision = self.changes.revision = self.revision
        for key in sorted({*before, *keys}):
            if keys.get(key) is not before.get(key):
                kind = pb.Event.PUT if key in keys else pb.Event.DELETE
                kv = keys.get(key) or pb.KeyValue(key=key, mod_revision=revision)
                self.changes.events[revision].append(pb.Event(type=kind, kv=kv, prev_kv=before.get(key)))
        self.on_commit()

    def evaluate(self, txn, revision):
        """The reply, without headers, and the keys afterwards, if `txn` ran at `revision`."""
        keys = self.history[revision]
        reply = pb.TxnResponse(succeeded=all(_holds(compare, keys) for compare in txn.compare))
        for op in txn.success if reply.succeeded else txn.failure:
            result = reply.responses.add()
            match op.WhichOneof("kind"):
                case "range":
                    result.range.CopyFrom(self._range(op.range, keys, revision))
                case "put":
                    put = op.put
                    old = keys.get(put.key)
                    keys = keys | {put.key: self._put(put, old, revision + 1)}
                    result.put.SetInParent()
                    if old and put.prev_kv:
                        result.put.prev_kv.CopyFrom(old)
                case "delete":
                    gone = _select(op.delete, keys)
                    if gone:
                        keys = keys.copy()
                    for kv in gone:
                        del keys[kv.key]
                    previous = gone if op.delete.prev_kv else []
                    result.delete.CopyFrom(pb.DeleteRangeResponse(deleted=len(gone), prev_kvs=previous))
                case kind:
                    raise NotImplementedError(kind)
        return reply, keys

    def _range(self, read, keys, revision):
        if read.revision > revision:
            raise refusal(Code.OUT_OF_RANGE, "mvcc: required revision is a future revision")
        if 0 < read.revision < self.compacted:
            raise refusal(Code.OUT_OF_RANGE, "mvcc: required revision has been compacted")
        found = _select(read, self.history[read.revision] if read.revision else keys)
        if read.count_only:
            return pb.RangeResponse(count=len(found))
        kvs = [kv for kv in found if not 0 < read.max_create_revision < kv.create_revision]
        kvs.sort(key=operator.attrgetter(_SORT_TARGETS[read.sort_target]), reverse=read.sort_order == 2)
        shown = kvs[: read.limit or None]
        reply = pb.RangeResponse(count=len(found), kvs=shown, more=len(shown) < len(kvs))
        for kv in reply.kvs if read.keys_only else ():
            kv.ClearField("value")
        return reply

    def _put(self, put, old, revision):
        if (put.ignore_lease or put.ignore_value) and not old:
            raise refusal(Code.INVALID_ARGUMENT, "key not found")
        if put.lease and put.lease not in self.leases:
            raise refusal(Code.NOT_FOUND, "requested lease not found")
        return pb.KeyValue(
            key=put.key,
            value=old.value if put.ignore_value else put.value,
            create_revision=old.create_revision if old else revision,
            mod_revision=revision,
            version=old.version + 1 if old else 1,
            lease=old.lease if put.ignore_lease else put.lease,
        )


def _select(span, keys):
    start, end = span.key, span.range_end
    if not end:
        return [keys[start]] if start in keys else []
    return [keys[key] for key in sorted(keys) if start <= key and (key < end or end == b"\0")]


def _holds(compare, keys):
    field = compare.WhichOneof("operand")
    if field == "value" and compare.key not in keys:
        return False
    actual = getattr(keys.get(compare.key, _ABSENT), field)
    return _RELATIONS[compare.result](actual, getattr(compare, field))
