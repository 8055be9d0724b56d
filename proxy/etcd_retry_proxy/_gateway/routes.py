"""The JSON API's paths, and the gRPC method and messages behind each."""

from dataclasses import dataclass
from typing import Final

from google.protobuf.message import Message

from etcd_retry_proxy._core.retry.methods import METHODS, Method
from etcd_retry_proxy._gateway import api_pb2 as api


@dataclass(frozen=True, slots=True)
class Route:
    method: Method
    request: type[Message]
    reply: type[Message]


_TABLE: Final[dict[str, tuple[str, type[Message], type[Message]]]] = {
    "kv/range": ("KV/Range", api.RangeRequest, api.RangeReply),
    "kv/put": ("KV/Put", api.PutRequest, api.PutReply),
    "kv/deleterange": ("KV/DeleteRange", api.DeleteRequest, api.DeleteReply),
    "kv/txn": ("KV/Txn", api.TxnRequest, api.TxnReply),
    "kv/compaction": ("KV/Compact", api.CompactRequest, api.Done),
    "watch": ("Watch/Watch", api.WatchRequest, api.WatchReply),
    "lease/grant": ("Lease/LeaseGrant", api.GrantRequest, api.LeaseReply),
    "lease/keepalive": ("Lease/LeaseKeepAlive", api.Lease, api.LeaseReply),
    "lease/revoke": ("Lease/LeaseRevoke", api.Lease, api.Done),
    "lease/timetolive": ("Lease/LeaseTimeToLive", api.TimeToLiveRequest, api.TimeToLiveReply),
    "lease/leases": ("Lease/LeaseLeases", api.Empty, api.LeasesReply),
    "cluster/member/add": ("Cluster/MemberAdd", api.MemberAddRequest, api.MemberAddReply),
    "cluster/member/remove": ("Cluster/MemberRemove", api.MemberId, api.MembersReply),
    "cluster/member/update": ("Cluster/MemberUpdate", api.MemberUpdateRequest, api.MembersReply),
    "cluster/member/list": ("Cluster/MemberList", api.MemberListRequest, api.MembersReply),
    "cluster/member/promote": ("Cluster/MemberPromote", api.MemberId, api.MembersReply),
    "maintenance/alarm": ("Maintenance/Alarm", api.AlarmRequest, api.AlarmReply),
    "maintenance/status": ("Maintenance/Status", api.Empty, api.StatusReply),
    "maintenance/defragment": ("Maintenance/Defragment", api.Empty, api.Done),
    "maintenance/hash": ("Maintenance/Hash", api.Empty, api.HashReply),
    "maintenance/hashkv": ("Maintenance/HashKV", api.HashKvRequest, api.HashReply),
    "maintenance/snapshot": ("Maintenance/Snapshot", api.Empty, api.SnapshotReply),
    "maintenance/transfer-leadership": ("Maintenance/MoveLeader", api.MoveLeaderRequest, api.Done),
    "maintenance/downgrade": ("Maintenance/Downgrade", api.DowngradeRequest, api.DowngradeReply),
    "auth/enable": ("Auth/AuthEnable", api.Empty, api.Done),
    "auth/disable": ("Auth/AuthDisable", api.Empty, api.Done),
    "auth/status": ("Auth/AuthStatus", api.Empty, api.AuthStatusReply),
    "auth/authenticate": ("Auth/Authenticate", api.LoginRequest, api.LoginReply),
    "auth/user/add": ("Auth/UserAdd", api.UserAddRequest, api.Done),
    "auth/user/get": ("Auth/UserGet", api.Name, api.RolesReply),
    "auth/user/list": ("Auth/UserList", api.Empty, api.UsersReply),
    "auth/user/delete": ("Auth/UserDelete", api.Name, api.Done),
    "auth/user/changepw": ("Auth/UserChangePassword", api.ChangePasswordRequest, api.Done),
    "auth/user/grant": ("Auth/UserGrantRole", api.GrantRoleRequest, api.Done),
    "auth/user/revoke": ("Auth/UserRevokeRole", api.RevokeRoleRequest, api.Done),
    "auth/role/add": ("Auth/RoleAdd", api.Name, api.Done),
    "auth/role/get": ("Auth/RoleGet", api.Role, api.PermissionsReply),
    "auth/role/list": ("Auth/RoleList", api.Empty, api.RolesReply),
    "auth/role/delete": ("Auth/RoleDelete", api.Role, api.Done),
    "auth/role/grant": ("Auth/RoleGrantPermission", api.GrantPermissionRequest, api.Done),
    "auth/role/revoke": ("Auth/RoleRevokePermission", api.RevokePermissionRequest, api.Done),
    "lock/lock": ("Lock/Lock", api.LockRequest, api.LockReply),
    "lock/unlock": ("Lock/Unlock", api.UnlockRequest, api.Done),
    "election/campaign": ("Election/Campaign", api.CampaignRequest, api.CampaignReply),
    "election/proclaim": ("Election/Proclaim", api.ProclaimRequest, api.Done),
    "election/leader": ("Election/Leader", api.Election, api.LeaderReply),
    "election/observe": ("Election/Observe", api.Election, api.LeaderReply),
    "election/resign": ("Election/Resign", api.ResignRequest, api.Done),
}
# etcd still serves these under the paths that they had before 3.4.
_TABLE.update({f"kv/lease/{name}": _TABLE[f"lease/{name}"] for name in ("revoke", "timetolive", "leases")})

_METHOD_BY_NAME: Final = {method.name: method for method in METHODS.values()}

ROUTES: Final = {
    path: Route(_METHOD_BY_NAME[name], request, reply) for path, (name, request, reply) in _TABLE.items()
}
"""By what follows `/v3/`."""
