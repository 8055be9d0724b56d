# The routes of the releases that are called 0.1.0. Never remove or change an entry.
metrics-listen: [/metrics, /livez, /readyz, /status]
listen: [/version, /health, /livez, /readyz]
json-prefixes: [/v3/, /v3beta/]
json:
  kv/range: KV/Range
  kv/put: KV/Put
  kv/deleterange: KV/DeleteRange
  kv/txn: KV/Txn
  kv/compaction: KV/Compact
  watch: Watch/Watch
  lease/grant: Lease/LeaseGrant
  lease/keepalive: Lease/LeaseKeepAlive
  lease/revoke: Lease/LeaseRevoke
  lease/timetolive: Lease/LeaseTimeToLive
  lease/leases: Lease/LeaseLeases
  cluster/member/add: Cluster/MemberAdd
  cluster/member/remove: Cluster/MemberRemove
  cluster/member/update: Cluster/MemberUpdate
  cluster/member/list: Cluster/MemberList
  cluster/member/promote: Cluster/MemberPromote
  maintenance/alarm: Maintenance/Alarm
  maintenance/status: Maintenance/Status
  maintenance/defragment: Maintenance/Defragment
  maintenance/hash: Maintenance/Hash
  maintenance/hashkv: Maintenance/HashKV
  maintenance/snapshot: Maintenance/Snapshot
  maintenance/transfer-leadership: Maintenance/MoveLeader
  maintenance/downgrade: Maintenance/Downgrade
  auth/enable: Auth/AuthEnable
  auth/disable: Auth/AuthDisable
  auth/status: Auth/AuthStatus
  auth/authenticate: Auth/Authenticate
  auth/user/add: Auth/UserAdd
  auth/user/get: Auth/UserGet
  auth/user/list: Auth/UserList
  auth/user/delete: Auth/UserDelete
  auth/user/changepw: Auth/UserChangePassword
  auth/user/grant: Auth/UserGrantRole
  auth/user/revoke: Auth/UserRevokeRole
  auth/role/add: Auth/RoleAdd
  auth/role/get: Auth/RoleGet
  auth/role/list: Auth/RoleList
  auth/role/delete: Auth/RoleDelete
  auth/role/grant: Auth/RoleGrantPermission
  auth/role/revoke: Auth/RoleRevokePermission
  lock/lock: Lock/Lock
  lock/unlock: Lock/Unlock
  election/campaign: Election/Campaign
  election/proclaim: Election/Proclaim
  election/leader: Election/Leader
  election/observe: Election/Observe
  election/resign: Election/Resign
  kv/lease/revoke: Lease/LeaseRevoke
  kv/lease/timetolive: Lease/LeaseTimeToLive
  kv/lease/leases: Lease/LeaseLeases
