"""One write, one etcd and a network that may do anything, in a form that can be searched to the end.

The judgement uses no rule of the proxy's. It compares the caller's answer with what happened in the store.
"""

import copy
from collections import Counter
from typing import NamedTuple

from etcd_retry_proxy._core.rpc import Code, Failure, Reply, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.store import Store
from tests.support import delete_op, put_op
from tests.unit.clients import taken_for_not_applied

KEY, OURS = b"key", b"ours"
LOST = Failure(Code.UNAVAILABLE, "the connection broke")
NO_LEADER = Failure(Code.UNAVAILABLE, "etcdserver: no leader")
BAD_TOKEN = Failure(Code.UNAUTHENTICATED, "etcdserver: invalid auth token")


class Packet(NamedTuple):
    kind: str
    request: bytes
    may_arrive: bool = True
    replies: tuple = ()
    awaited: bool = True


class World:
    """A subclass is a driver: it sends packets, and hears of them in `on_result`."""

    refusals = (NO_LEADER, BAD_TOKEN)
    """What etcd may say in place of looking at a request."""

    def __init__(self, txn, *, key_exists, meddles):
        self.txn = txn
        self.store = Store()
        self.packets = ()
        self.meddles = meddles
        """How many more times somebody else may change the store."""
        self.applied = ()
        """The reply that each copy which changed the key has earned."""
        self.declined = frozenset()
        """The replies that copies earned by a false compare."""
        self.answer = None
        self.proof_may_be_gone = False
        self.story = ()
        if key_exists:
            self.change(put_op(KEY, "first"))

    def change(self, op):
        self.store.apply(pb.TxnRequest(success=[op]))

    def clone(self):
        twin = copy.copy(self)
        twin.store = copy.copy(self.store)
        twin.store.history = self.store.history.copy()
        return twin

    def state(self):
        """Two worlds with the same state have the same future."""
        history = [
            sorted((k, kv.value, kv.mod_revision) for k, kv in keys.items()) for keys in self.store.history
        ]
        live = sorted(repr(packet) for packet in self.packets if packet.may_arrive or packet.awaited)
        facts = self.meddles, self.applied, sorted(self.declined), self.answer, self.proof_may_be_gone
        return repr((history, self.store.compacted, live, facts))

    # What may happen next

    def events(self):
        for at, packet in enumerate(self.packets):
            if packet.may_arrive:
                yield "arrive", at
            if packet.awaited:
                yield "end", at, LOST
                yield from (("end", at, reply) for reply in packet.replies)
                if not packet.replies:
                    yield from (("refuse", at, refusal) for refusal in self.refusals)
        if self.meddles and any(packet.may_arrive or packet.awaited for packet in self.packets):
            yield from (("meddle", how) for how in self.meddlings())

    def meddlings(self):
        return "overwrite", "remove"

    def meddle(self, how):
        self.meddles -= 1
        getattr(self, how)()

    def overwrite(self):
        # With our own value, which must not be taken for a sign that our write applied.
        self.change(put_op(KEY, OURS))

    def remove(self):
        self.change(delete_op(KEY))

    def send(self, kind, request):
        self.packets += (Packet(kind, request),)

    def update(self, at, **changes):
        self.packets = (*self.packets[:at], self.packets[at]._replace(**changes), *self.packets[at + 1 :])

    def arrive(self, at):
        packet, store = self.packets[at], self.store
        bare, before = store.evaluate(self.txn, store.revision)[0], store.history[-1].get(KEY)
        try:
            reply = store.apply(pb.TxnRequest.FromString(packet.request))
            reply.header.revision = store.revision
            result = Reply(reply.SerializeToString())
        except RpcError as error:
            result = error.failure
        if store.history[-1].get(KEY) != before:
            bare.header.revision = store.revision
            self.applied += (bare.SerializeToString(),)
        elif packet.kind == "write" and not bare.succeeded:
            self.declined |= {bare.SerializeToString()}
        self.update(at, may_arrive=False, replies=(*packet.replies, result) if packet.awaited else ())

    def refuse(self, at, failure):
        self.update(at, may_arrive=False)
        self.end(at, failure)

    def end(self, at, result):
        """After a lost connection, the request may still arrive."""
        self.update(at, awaited=False, replies=())
        self.on_result(self.packets[at], result)

    def stop_waiting(self, *kinds):
        for at, packet in enumerate(self.packets):
            if not kinds or packet.kind in kinds:
                self.update(at, awaited=False, replies=())

    def tell(self, answer):
        self.answer = answer
        self.stop_waiting()

    # The judgement

    def ending(self):
        """What the caller has learnt, if anything. Raises AssertionError if that is, or has become, false."""
        assert len(self.applied) <= 1, "the write applied twice"
        if self.answer is None:
            return None
        if isinstance(self.answer, Failure):
            if not taken_for_not_applied(self.answer):
                return "unknown"
            assert not self.applied, "the caller was told that it did not apply, and it did"
            return "refused"
        reply = pb.TxnResponse.FromString(self.answer.body)
        for part in reply.responses:
            getattr(part, part.WhichOneof("kind")).ClearField("header")
        if reply.succeeded:
            assert (reply.SerializeToString(),) == self.applied, "the reply is not the one that it earned"
            return "applied"
        reply.ClearField("header")
        assert not self.applied, "the caller was told that its compare failed, and the write applied"
        assert reply.SerializeToString() in self.declined, "its compare never failed"
        return "declined"


def explore(start):
    """Judge every state that `start` can reach. Returns how many of them have each ending."""
    seen, endings, todo = {start.state()}, Counter(), [start]
    while todo:
        world = todo.pop()
        try:
            endings[world.ending()] += 1
            events = list(world.events())
            assert events or world.answer is not None, "the caller is never answered"
        except AssertionError as error:
            raise AssertionError("\n".join(map(str, (error, *world.story)))) from None
        for event in events:
            after = world.clone()
            after.story += (event,)
            getattr(after, event[0])(*event[1:])
            if (state := after.state()) not in seen:
                seen.add(state)
                todo.append(after)
    return endings
