"""The cluster's state in an operator's words."""

from typing import Final

from etcd_retry_proxy._core.cluster.advice import advise
from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.member import STALL_SECONDS, Probe, State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.records import ClusterSummary, EndpointSummary, MemberLevels
from etcd_retry_proxy._core.retry.methods import Route

_DETAILS: Final = {
    State.STALLED: "it leaves probes unanswered while other members answer",
    State.NO_LEADER: "it knows of no leader, or cannot reach it",
    State.FOREIGN: "it belongs to another cluster",
    State.SPLIT: "others have another leader and member list, as after --force-new-cluster",
    State.DIVERGED: "its revision differs from the other members'",
    State.SLOW: "it has lately been much slower than another member",
    State.REMOVED: "its member is no longer in the member list",
}
_DISPUTED: Final = "the endpoints belong to different clusters and none has a majority; set --cluster-id"
_ROUTES: Final = (("reads", Route.FIRST), ("writes", Route.LEADER), ("watches", Route.FIRST))


def describe(cluster: Cluster) -> ClusterSummary:
    return ClusterSummary(
        cluster_id=_hex(cluster.identity.cluster_id),
        leader_id=_hex(cluster.leader_id),
        term=cluster.term,
        writable=cluster.routes[Route.LEADER] is not None,
        endpoints=tuple([_describe_endpoint(cluster, endpoint) for endpoint in cluster.endpoints.values()]),
        leader_is_slow=cluster.leader_is_slow,
        advice=advise(cluster),
    )


def why_no_leader(summary: ClusterSummary) -> str:
    causes = (
        f"{e.endpoint} is {e.state}" + (f" ({e.detail})" if e.detail else "") for e in summary.endpoints
    )
    return f"no leader: {'; '.join(causes)}"


def levels(cluster: Cluster, now: float) -> tuple[MemberLevels, ...]:
    return tuple(_levels(cluster, endpoint, now) for endpoint in cluster.endpoints.values())


def _describe_endpoint(cluster: Cluster, endpoint: Endpoint) -> EndpointSummary:
    member, state = endpoint.member, endpoint.state
    if member is None:
        return EndpointSummary(endpoint.url, state, _DETAILS.get(state, endpoint.error))
    report = member.report
    undecided = cluster.identity.cluster_id is None and state is State.SPLIT
    return EndpointSummary(
        endpoint.url,
        state,
        _DISPUTED if undecided else _DETAILS.get(state, ""),
        member_id="several" if member.behind_balancer else _hex(member.id),
        cluster_id=_hex(report.cluster_id),
        version=".".join(map(str, report.version)),
        is_leader=member is cluster.leader,
        serves=tuple([calls for calls, route in _ROUTES if cluster.routes[route] is member]),
        alarms=report.alarms,
    )


def _levels(cluster: Cluster, endpoint: Endpoint, now: float) -> MemberLevels:
    member, state_seconds = endpoint.member, now - endpoint.state_since
    if member is None:
        return MemberLevels(endpoint.url, state_seconds, endpoint.failed_attempts)
    report, raft_lag = member.report, member.raft_lag
    if report.cluster_id != cluster.identity.cluster_id or member.state is State.SPLIT:
        raft_lag = None
    elif report.applied_index is not None and member.waited(Probe.STATUS, now) > STALL_SECONDS:
        raft_lag = max(cluster.applied_index - report.applied_index, 0)
    return MemberLevels(
        endpoint.url,
        state_seconds,
        endpoint.failed_attempts,
        read_seconds=member.reads.usual or member.read_probes.usual,
        write_seconds=member.writes.usual,
        raft_lag=raft_lag,
        database_bytes=report.database_bytes,
        quota_bytes=report.quota_bytes,
    )


def _hex(id_: int | None) -> str:
    return f"{id_:x}" if id_ else ""
