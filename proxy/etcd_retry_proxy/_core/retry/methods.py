"""The method table: where each call goes, and whether it may be sent again."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.retry import txn
from etcd_retry_proxy._wire import etcd_pb2 as pb

_KEY_TAG: Final = 1 << 3 | 2


class Safety(StrEnum):
    REPEATABLE = "repeatable"
    """A second copy does no harm."""
    WRITE = "write"
    """Sent again only on proof that it did not apply."""
    TXN = "transaction"
    """A write, unless it is guarded."""
    COMPOUND = "compound"
    """Never sent as it is. `_core/locks` runs it as several calls, each of its own class."""


class Shape(StrEnum):
    UNARY = "unary"
    SERVER_STREAM = "server stream"
    TWO_WAY = "two-way stream"


@dataclass(slots=True)
class Plan:
    route: Route
    safety: Safety
    linearizable: bool = False
    """Its reply cannot be older than any that was given before it was sent."""
    quick: bool = False
    """It asks for little work, so the time that it takes says something of the member."""
    may_be_long: bool = False
    """Its reply can be of any size, and a member that builds a large one is slow at everything else."""
    blocks: bool = False
    """Waits on other clients by design, so it is no load on etcd, and a shutdown does not wait for it."""
    check: bool = False
    """It reads the member's own state, so a linearizable read must first bring that member up to date."""
    settled_elsewhere: bool = False
    """A receipt or the member list will resolve an unknown outcome."""
    to_leader: bool = field(init=False)
    needs_leader: bool = field(init=False)
    is_quick_write: bool = field(init=False)

    def __post_init__(self) -> None:
        self.to_leader = self.route in (Route.LEADER, Route.SURE_LEADER)
        self.needs_leader = self.to_leader or self.route is Route.FIRST
        self.is_quick_write = self.quick and self.to_leader


READ: Final = Plan(Route.FIRST, Safety.REPEATABLE, linearizable=True, quick=True)
LIST: Final = Plan(Route.FIRST, Safety.REPEATABLE, linearizable=True, may_be_long=True)
LOCAL_READ: Final = Plan(Route.LOCAL, Safety.REPEATABLE, may_be_long=True)
REPEATABLE: Final = Plan(Route.LEADER, Safety.REPEATABLE)
WRITE: Final = Plan(Route.SURE_LEADER, Safety.WRITE)
KEY_WRITE: Final = replace(WRITE, linearizable=True, quick=True)
TXN: Final = replace(KEY_WRITE, safety=Safety.TXN)
WRAPPED_WRITE: Final = replace(KEY_WRITE, settled_elsewhere=True)
_MEMBER_READ: Final = Plan(Route.FIRST, Safety.REPEATABLE)
_HASH: Final = replace(_MEMBER_READ, check=True)
_BACKUP: Final = Plan(Route.BACKUP, Safety.REPEATABLE, check=True)
_COMPOUND: Final = Plan(Route.NOWHERE, Safety.COMPOUND)
_BLOCKING: Final = replace(_COMPOUND, blocks=True)
_OURS: Final = Plan(Route.NOWHERE, Safety.REPEATABLE)


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    path: str
    name: str
    """The label in logs and metrics."""
    plan: Plan
    shape: Shape = Shape.UNARY
    exception: Callable[[bytes], Plan | None] | None = None
    """Picks another plan for some requests."""

    def plan_for(self, request: bytes) -> Plan:
        try:
            return (self.exception and self.exception(request)) or self.plan
        except DecodeError:
            return self.plan  # etcd words the refusal.


def _kind_of_read(request: bytes) -> Plan | None:
    if 2 < len(request) < 0x80 and request[0] == _KEY_TAG and request[1] == len(request) - 2:
        return None  # It has a key and nothing else, as most have.
    read = pb.RangeRequest.FromString(request)
    return LOCAL_READ if read.serializable else LIST if read.range_end else None


def _serializable(request: bytes) -> Plan | None:
    return LOCAL_READ if pb.RangeRequest.FromString(request).serializable else None


def _read_only(request: bytes) -> Plan | None:
    parsed = pb.TxnRequest.FromString(request)
    if not txn.is_read_only(parsed):
        return None
    if txn.is_serializable(parsed):
        return LOCAL_READ
    return LIST if any(op.range.range_end for op in (*parsed.success, *parsed.failure)) else READ


def _any_lease_id(request: bytes) -> Plan | None:
    # A repeat leaves a spare lease, which expires.
    return None if pb.LeaseGrantRequest.FromString(request).id else REPEATABLE


def _only_asks(request: bytes) -> Plan | None:
    # Alarm and Downgrade both keep their action in field 1, and action 0 changes nothing.
    return None if pb.DowngradeRequest.FromString(request).action else REPEATABLE


def _linearizable_list(request: bytes) -> Plan | None:
    return REPEATABLE if pb.MemberListRequest.FromString(request).linearizable else None


METHODS: Final[dict[str, Method]] = {}


def _add(
    name: str,
    plan: Plan,
    shape: Shape = Shape.UNARY,
    *,
    unless: Callable[[bytes], Plan | None] | None = None,
    package: str = "etcdserverpb",
) -> Method:
    method = Method(f"/{package}.{name}", name, plan, shape, unless)
    METHODS[method.path] = method
    return method


RANGE: Final = _add("KV/Range", READ, unless=_kind_of_read)
# The plan is that of the small read which finds the list a member (streams/listing.py).
RANGE_STREAM: Final = _add("KV/RangeStream", READ, Shape.SERVER_STREAM, unless=_serializable)
PUT: Final[Method] = _add("KV/Put", KEY_WRITE)
DELETE_RANGE: Final[Method] = _add("KV/DeleteRange", KEY_WRITE)
TRANSACTION: Final[Method] = _add("KV/Txn", TXN, unless=_read_only)
COMPACT: Final = _add("KV/Compact", WRITE)
WATCH: Final = _add("Watch/Watch", _MEMBER_READ, Shape.TWO_WAY)
LEASE_GRANT: Final = _add("Lease/LeaseGrant", WRITE, unless=_any_lease_id)
LEASE_REVOKE: Final = _add("Lease/LeaseRevoke", WRITE)
KEEP_ALIVE: Final = _add("Lease/LeaseKeepAlive", REPEATABLE, Shape.TWO_WAY)
_add("Lease/LeaseTimeToLive", REPEATABLE)
_add("Lease/LeaseLeases", LOCAL_READ)
MEMBER_LIST: Final = _add("Cluster/MemberList", LOCAL_READ, unless=_linearizable_list)
MEMBER_ADD: Final = _add("Cluster/MemberAdd", WRITE)
MEMBER_PROMOTE: Final = _add("Cluster/MemberPromote", WRITE)
MEMBER_REMOVE: Final = _add("Cluster/MemberRemove", WRITE)
MEMBER_UPDATE: Final = _add("Cluster/MemberUpdate", WRITE)
# kube-apiserver turns features on from this one answer.
STATUS: Final = _add("Maintenance/Status", Plan(Route.OLDEST, Safety.REPEATABLE))
_add("Maintenance/Hash", _HASH)
_add("Maintenance/HashKV", _HASH)
SNAPSHOT: Final = _add("Maintenance/Snapshot", _BACKUP, Shape.SERVER_STREAM)
_add("Maintenance/Alarm", WRITE, unless=_only_asks)
_add("Maintenance/Downgrade", WRITE, unless=_only_asks)
MOVE_LEADER: Final = _add("Maintenance/MoveLeader", WRITE)
DEFRAGMENT: Final = _add("Maintenance/Defragment", _OURS)
AUTHENTICATE: Final = _add("Auth/Authenticate", REPEATABLE)
for _name in ("AuthStatus", "UserGet", "UserList", "RoleGet", "RoleList"):
    _add(f"Auth/{_name}", REPEATABLE)
for _name in (
    *("AuthEnable", "AuthDisable", "UserAdd", "UserDelete", "UserChangePassword", "UserGrantRole"),
    *("UserRevokeRole", "RoleAdd", "RoleDelete", "RoleGrantPermission", "RoleRevokePermission"),
):
    _add(f"Auth/{_name}", WRITE)
_add("Lock/Lock", _BLOCKING, package="v3lockpb")
_add("Lock/Unlock", _COMPOUND, package="v3lockpb")
_add("Election/Campaign", _BLOCKING, package="v3electionpb")
_add("Election/Proclaim", _COMPOUND, package="v3electionpb")
_add("Election/Resign", _COMPOUND, package="v3electionpb")
_add("Election/Leader", _COMPOUND, package="v3electionpb")
OBSERVE: Final = _add("Election/Observe", _COMPOUND, Shape.SERVER_STREAM, package="v3electionpb")
HEALTH_CHECK: Final = _add("Health/Check", _OURS, package="grpc.health.v1")
HEALTH_WATCH: Final = _add("Health/Watch", _OURS, Shape.SERVER_STREAM, package="grpc.health.v1")

KEY_READS: Final = (RANGE, TRANSACTION)
TRANSFERS: Final = (SNAPSHOT, RANGE_STREAM)
"""The streams that come to an end by themselves, so that a shutdown can wait for them."""


def method_at(path: str) -> Method:
    """An unlisted method may be a write of any shape. All of them share one label."""
    return METHODS.get(path) or Method(path, "other", WRITE, Shape.TWO_WAY)


def as_linearizable(method: Method, request: bytes) -> bytes:
    """A serializable Range or Txn, asked again of the whole cluster."""
    if method is TRANSACTION:
        parsed = pb.TxnRequest.FromString(request)
        for op in (*parsed.success, *parsed.failure):
            op.range.serializable = False
        return parsed.SerializeToString()
    read = pb.RangeRequest.FromString(request)
    read.serializable = False
    return read.SerializeToString()
