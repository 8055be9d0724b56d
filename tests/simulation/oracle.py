"""Judges what a caller was told against what the simulated etcd did. It shares no table with the proxy."""

import math
from dataclasses import dataclass, field

from etcd_retry_proxy._core.rpc import Code, Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.roster import CHANGES
from tests.simulation.store import as_reply, as_txn, writes

_REPLY_TYPES = {
    "Range": pb.RangeResponse,
    "Put": pb.PutResponse,
    "DeleteRange": pb.DeleteRangeResponse,
    "Txn": pb.TxnResponse,
    "MemberAdd": pb.MemberAddResponse,
    "MemberPromote": pb.MemberListResponse,
    "MemberRemove": pb.MemberListResponse,
    "Authenticate": pb.AuthenticateResponse,
}
# The only errors on which clients neither resend a write nor take it for not applied.
_SAYS_UNKNOWN = (
    (Code.UNAVAILABLE, "etcdserver: request timed out"),
    (Code.RESOURCE_EXHAUSTED, "etcdserver: mvcc: database space exceeded"),
)
# A cancellation takes a few turns of the loop to reach an attempt.
_TURNS_SECONDS = 1e-4


@dataclass
class Operation:
    """One call of one caller."""

    tag: str
    method: str
    request: bytes
    first_revision: int
    last_revision: int = 0
    over_at: float = math.inf
    """When it was answered, or its caller gave up."""
    result: bytes | Failure | None = None
    """None if its caller gave up."""
    sent_at: list[float] = field(default_factory=list)
    applied: list = field(default_factory=list)
    """The revisions before and after each time that its success branch ran, or the member that it changed."""

    def sent(self, call, now):
        self.sent_at.append(now)

    @property
    def is_write(self):
        return self.method in CHANGES or writes(as_txn(self.method, self.request))

    @property
    def reply(self):
        return _REPLY_TYPES.get(self.method, pb.Reply).FromString(self.result)

    @property
    def unknown(self):
        return isinstance(self.result, Failure) and (self.result.code, self.result.message) in _SAYS_UNKNOWN


def violation(operation, store):
    """What is wrong with this operation, if anything, once all late requests have landed."""
    applied = operation.applied
    if len(applied) > 1:
        return f"applied twice: {applied}"
    if any(at > operation.over_at + _TURNS_SECONDS for at in operation.sent_at):
        return "sent after its caller gave up or was answered"
    if operation.result is None:
        return None
    if isinstance(operation.result, Failure):
        if applied and not operation.unknown:
            return f"false 'not applied': it applied, and was told {operation.result.message!r}"
        return None
    if operation.method in CHANGES:
        return _false_change(operation)

    txn, told = as_txn(operation.method, operation.request), operation.reply
    revision = told.header.revision
    before, after = applied[0] if applied else (revision, revision)
    if revision != after or not operation.first_revision <= before <= after <= operation.last_revision:
        return f"false result: it was told revision {revision}, and applied at {applied}"
    expected, _ = store.evaluate(txn, before)
    if writes(txn) and expected.succeeded != bool(applied):
        return f"false result: its compare was {expected.succeeded} at {before}, and it applied at {applied}"
    expected = as_reply(operation.method, expected)
    if _without_headers(told) != expected:
        return f"false result: it was told\n{told}in place of\n{expected}"
    return None


def _false_change(operation):
    if not operation.applied:
        return "false result: the member list never changed"
    (member_id,), told = operation.applied, operation.reply
    is_learner = {member.id: member.is_learner for member in told.members}.get(member_id)
    expected = {"MemberAdd": True, "MemberPromote": False, "MemberRemove": None}[operation.method]
    if is_learner is not expected or (operation.method == "MemberAdd" and told.member.id != member_id):
        return f"false result: it changed member {member_id}, and was told\n{told}"
    return None


def _without_headers(reply):
    reply.ClearField("header")
    for result in getattr(reply, "responses", ()):
        getattr(result, result.WhichOneof("kind")).ClearField("header")
    return reply
