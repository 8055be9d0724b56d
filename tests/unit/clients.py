"""How etcd's clients read an error. It follows their behaviour, and shares no table with the proxy."""

from etcd_retry_proxy._core.rpc import Code

REFUSALS = (
    # clientv3 sends any write again on these (client/v3/retry.go, retry_interceptor.go).
    "there is no address available",
    "there is no connection available",
    "etcdserver: invalid auth token",
    "etcdserver: revision of auth store is old",
    "etcdserver: user name is empty",
    "etcdserver: rpc not supported for learner",
    # etcd says these only before it proposes, so programs take them for "nothing happened".
    "etcdserver: no leader",
    "etcdserver: not leader",
    "etcdserver: not capable",
    "etcdserver: too many requests",
    "etcdserver: permission denied",
    "etcdserver: request is too large",
    "etcdserver: request timed out, waiting for the applied index took too long",
    "not a primary lessor",
    "raft proposal dropped",
)


def taken_for_not_applied(failure):
    # clientv3 takes these two codes for a matter of its own context, and tries again if that is still alive.
    return failure.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED) or failure.message in REFUSALS
