"""The outcome table: what a failure proves about a write.

Errors are matched by their whole message. Codes differ between etcd versions, and several messages are
prefixes of others. The strings are those of api/v3rpc/rpctypes/error.go, 3.4 to 3.7.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Final

from etcd_retry_proxy._core.rpc import Code, Failure, Origin


class Outcome(StrEnum):
    NOT_APPLIED = "not applied"
    UNKNOWN = "unknown"
    FINAL = "final"


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    reason: str
    """The label in logs and metrics."""
    retryable: bool = True
    """Another attempt could fare better."""
    stale_view: bool = False
    """The member is not what we took it for. The retry waits for a probe, and costs no budget."""
    at_once: bool = False
    """Nothing is wrong with the member. The retry goes another way, with no pause and no budget."""


NO_LEADER: Final = "etcdserver: no leader"
LEADER_CHANGED: Final = "etcdserver: leader changed"
LEARNER: Final = "etcdserver: rpc not supported for learner"
NOT_LEADER: Final = "etcdserver: not leader"
TOO_MANY_REQUESTS: Final = "etcdserver: too many requests"
TIMED_OUT: Final = "etcdserver: request timed out"
NO_SPACE: Final = "etcdserver: mvcc: database space exceeded"
FUTURE_REVISION: Final = "etcdserver: mvcc: required revision is a future revision"
LEASE_NOT_FOUND: Final = "etcdserver: requested lease not found"
TOO_LARGE: Final = "etcdserver: request is too large"
TOO_MANY_OPS: Final = "etcdserver: too many operations in txn request"
PERMISSION_DENIED: Final = "etcdserver: permission denied"
INVALID_TOKEN: Final = "etcdserver: invalid auth token"
TOKEN_ERRORS: Final = frozenset(
    (
        INVALID_TOKEN,
        "etcdserver: revision of auth store is old",
        "etcdserver: user name is empty",
    )
)
RIGHTS_ERRORS: Final = TOKEN_ERRORS | {PERMISSION_DENIED}
TOO_MANY_LEARNERS: Final = "etcdserver: too many learner members in cluster"
JOIN_REFUSALS: Final = {
    TOO_MANY_LEARNERS: "too_many_learners",
    "etcdserver: unhealthy cluster": "unhealthy_cluster",
    "etcdserver: re-configuration failed due to not enough started members": "too_few_started",
    "etcdserver: can only promote a learner member which is in sync with leader": "learner_behind",
}
"""Membership refusals that pass with time, and their labels."""

ANSWER: Final = Verdict(Outcome.FINAL, "answer", retryable=False)
NEVER_SENT: Final = Verdict(Outcome.NOT_APPLIED, "never_sent", stale_view=True)
CONNECTION_LOST: Final = Verdict(Outcome.UNKNOWN, "connection_lost")
MEMBER_LAGS: Final = Verdict(Outcome.NOT_APPLIED, "future_revision", at_once=True)
# A token is checked before anything is proposed (server/etcdserver/v3_server.go).
TOKEN_UNKNOWN_THERE: Final = Verdict(Outcome.NOT_APPLIED, "token_unknown", at_once=True)
# A follower forwards a promotion, and waits for the next leader if that one gives no answer (server.go).
FORWARDED_IN_VAIN: Final = Verdict(Outcome.UNKNOWN, "no_leader", stale_view=True)
_STALE: Final = Verdict(Outcome.UNKNOWN, "stale_reply", stale_view=True)
# Guessing "not applied" could apply a write twice.
UNLISTED: Final = Verdict(Outcome.UNKNOWN, "unlisted", retryable=False)
_TIMED_OUT: Final = Verdict(Outcome.UNKNOWN, "timed_out")
_STOPPED: Final = Verdict(Outcome.UNKNOWN, "server_stopped", stale_view=True)
_CANCELLED: Final = Verdict(Outcome.UNKNOWN, "cancelled")

TRANSIENT: Final = {
    # Refused before the handler runs (server/etcdserver/api/v3rpc/interceptor.go).
    NO_LEADER: Verdict(Outcome.NOT_APPLIED, "no_leader", stale_view=True),
    LEARNER: Verdict(Outcome.NOT_APPLIED, "learner", stale_view=True),
    "etcdserver: not capable": Verdict(Outcome.NOT_APPLIED, "not_capable"),
    # Refused before it is proposed (server/etcdserver/v3_server.go).
    TOO_MANY_REQUESTS: Verdict(Outcome.NOT_APPLIED, "too_many_requests"),
    f"{TIMED_OUT}, waiting for the applied index took too long": Verdict(Outcome.NOT_APPLIED, "apply_lag"),
    "not a primary lessor": Verdict(Outcome.NOT_APPLIED, "not_leader", stale_view=True),
    NOT_LEADER: Verdict(Outcome.NOT_APPLIED, "not_leader", stale_view=True),
    # A leader that is handing over (raft.go).
    "raft proposal dropped": Verdict(Outcome.NOT_APPLIED, "proposal_dropped", stale_view=True),
    # Only reads get this. Should a write ever, it proves nothing.
    LEADER_CHANGED: Verdict(Outcome.UNKNOWN, "leader_changed", stale_view=True),
    # The member stopped waiting, but the proposal may still commit.
    TIMED_OUT: _TIMED_OUT,
    f"{TIMED_OUT}, possibly due to previous leader failure": _TIMED_OUT,
    f"{TIMED_OUT}, possibly due to connection lost": _TIMED_OUT,
    "context deadline exceeded": _TIMED_OUT,
    "etcdserver: server stopped": _STOPPED,
    "raft: stopped": _STOPPED,
    "context canceled": _CANCELLED,
    "etcdserver: request cancelled": _CANCELLED,
    "etcdserver: request canceled": _CANCELLED,
    # server/etcdserver/apply/quota.go performs the write and then returns this.
    NO_SPACE: Verdict(Outcome.UNKNOWN, "no_space", retryable=False),
}

_FINAL: Final = frozenset(
    (
        *(FUTURE_REVISION, LEASE_NOT_FOUND, TOO_LARGE, TOO_MANY_OPS, PERMISSION_DENIED),
        *TOKEN_ERRORS,
        *JOIN_REFUSALS,
        *(
            f"etcdserver: {text}"
            for text in (
                "mvcc: required revision has been compacted",
                "corrupt cluster",
                "duplicate key given in txn request",
                "key is not provided",
                "key not found",
                "value is provided",
                "lease is provided",
                "invalid sort option",
                "invalid client api version",
                "lease already exists",
                "too large lease TTL",
                "bad leader transferee",
                "member ID already exist",
                "Peer URLs already exists",
                "given member URLs are invalid",
                "member not found",
                "can only promote a learner member",
                "authentication failed, invalid user ID or password",
                "authentication is not enabled",
                "invalid auth management",
                "root user does not exist",
                "root user does not have root role",
                "user name already exists",
                "user name not found",
                "role name already exists",
                "role name not found",
                "role name is empty",
                "role is not granted to the user",
                "permission not given",
                "permission is not granted to the role",
            )
        ),
    )
)
_TRANSPORT_CODES: Final = (Code.UNAVAILABLE, Code.CANCELLED, Code.DEADLINE_EXCEEDED)
HEAD_TOO_LARGE: Final = "etcd-retry-proxy: the metadata is larger than the member accepts"
# Refusals of a request that no handler saw. Their text goes on with sizes or a cause.
_UNREAD: Final = (
    "grpc: received message larger than max",
    "grpc: error unmarshalling request",
    HEAD_TOO_LARGE,
)


def verdict_of(failure: Failure) -> Verdict:
    if failure.never_sent:
        return NEVER_SENT
    if failure is STALE_REPLY:
        return _STALE
    if verdict := TRANSIENT.get(failure.message):
        return verdict
    if failure.message in _FINAL or failure.code is Code.UNIMPLEMENTED or failure.message.startswith(_UNREAD):
        return ANSWER
    return CONNECTION_LOST if failure.code in _TRANSPORT_CODES else UNLISTED


def _ours(code: Code, message: str, reason: str) -> Failure:
    return Failure(code, message, Origin.PROXY, reason=reason)


# The proxy's own errors borrow etcd's words where clients match on them.
OUTCOME_UNKNOWN: Final = _ours(Code.UNAVAILABLE, TIMED_OUT, "unknown_outcome")
NO_MEMBER: Final = _ours(Code.UNAVAILABLE, NO_LEADER, "no_leader")
HOLD_FULL: Final = _ours(Code.RESOURCE_EXHAUSTED, TOO_MANY_REQUESTS, "shed")
NO_REQUEST: Final = _ours(Code.INTERNAL, "etcd-retry-proxy: the call has no request", "answer")
UNREADABLE: Final = _ours(Code.INTERNAL, "grpc: error unmarshalling request", "answer")
DEADLINE_PASSED: Final = _ours(Code.DEADLINE_EXCEEDED, "context deadline exceeded", "deadline")
CALLER_GAVE_UP: Final = _ours(Code.CANCELLED, "context canceled", "caller_gave_up")
REOPEN: Final = _ours(Code.UNAVAILABLE, "etcd-retry-proxy: the stream cannot be resumed; reopen it", "reopen")
BUG: Final = _ours(Code.INTERNAL, "etcd-retry-proxy: internal error; see its log", "internal")
WRONG_CLUSTER: Final = _ours(Code.UNAVAILABLE, "etcd-retry-proxy: another cluster answered", "wrong_cluster")
STALE_REPLY: Final = _ours(Code.UNAVAILABLE, "etcd-retry-proxy: a member gave a stale reply", "stale_reply")
BEHIND: Final = _ours(Code.UNAVAILABLE, "etcd-retry-proxy: a member lags behind", "future_revision")
_REPLY_BROKE: Final = _ours(Code.UNAVAILABLE, "etcd-retry-proxy: the reply broke off; ask again", "reopen")
# Not UNAVAILABLE, on which clientv3 would send a read another hundred times.
BREAKS_CONNECTIONS: Final = _ours(
    Code.INTERNAL,
    "etcd-retry-proxy: the connection to etcd broke each time that this call was sent",
    "refused",
)
ADDRESS_A_MEMBER: Final = _ours(
    Code.FAILED_PRECONDITION,
    "etcd-retry-proxy: Defragment blocks the member that gets it; address each member directly",
    "refused",
)


def as_unknown(failure: Failure) -> Failure:
    """How to report an unknown outcome so that no client takes it for "not applied" and sends it again.

    Go's clientv3 resends any write on CANCELLED or DEADLINE_EXCEEDED, and on several messages.
    """
    verdict = verdict_of(failure)
    etcds_own_timeout = verdict is _TIMED_OUT and failure.code is Code.UNAVAILABLE
    must_be_seen = verdict.outcome is Outcome.UNKNOWN and not verdict.retryable
    if etcds_own_timeout or (must_be_seen and failure.code not in _TRANSPORT_CODES):
        return failure
    return OUTCOME_UNKNOWN


def of_unlisted_method(failure: Failure) -> Failure:
    """What to tell the caller of a method that we do not know, which may be a write."""
    verdict = verdict_of(failure)
    # A method that makes inner calls gives their errors the code UNKNOWN, and one may follow a write.
    from_within = failure.code is Code.UNKNOWN and verdict.retryable
    return as_unknown(failure) if from_within or verdict.outcome is Outcome.UNKNOWN else failure


def of_broken_reply(failure: Failure) -> Failure:
    """What to tell the caller of a read whose reply broke off after its first part. clientv3 asks again."""
    return DEADLINE_PASSED if failure.code is Code.DEADLINE_EXCEEDED else _REPLY_BROKE


def is_timeout(failure: Failure) -> bool:
    """An attempt's deadline runs in the proxy and in the member, and either may be the first to say so."""
    by_member = failure.origin is not Origin.PROXY and verdict_of(failure) is _TIMED_OUT
    return by_member or failure.code is Code.DEADLINE_EXCEEDED


def reason_of(failure: Failure) -> str:
    return failure.reason or verdict_of(failure).reason
