"""The cluster's state in an operator's words."""

from typing import Final

from etcd_retry_proxy._core.cluster.advice import advise
from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route, View
from etcd_retry_proxy._core.records import ClusterSummary, EndpointSummary, MemberLevels, Quorum

_DETAILS: Final = {
    State.STALLED: "it leaves probes unanswered while other members answer",
    State.NO_LEADER: "it knows of no leader, or cannot reach it",
    State.FOREIGN: "it belongs to another cluster",
    State.SPLIT: "its history is in dispute, as after --force-new-cluster or a wipe",
    State.DIVERGED: "its revision differs from the other members'",
    State.SLOW: "it has lately been much slower than another member",
    State.DRAINED: "an operator has drained it",
    State.REMOVED: "its member is no longer in the member list",
}
_DISPUTED: Final = "the endpoints belong to different clusters and none has a majority; set --cluster-id"
_ROUTES: Final = (("reads", Route.FIRST), ("writes", Route.LEADER), ("watches", Route.FIRST))


def describe(cluster: Cluster, own_flags: str = "") -> ClusterSummary:
    view = cluster.view
    return ClusterSummary(
        cluster_id=_hex(view.cluster_id),
        leader_id=_hex(view.leader_id),
        term=view.term,
        writable=view.routes[Route.LEADER] is not None,
        endpoints=tuple([_describe_endpoint(view, endpoint) for endpoint in cluster.endpoints.values()]),
        leader_is_slow=view.leader_is_slow,
        leader_is_stalled=view.stalled_leader is not None,
        voters=view.voters,
        advice=advise(cluster, own_flags),
    )


def why_no_leader(summary: ClusterSummary) -> str:
    causes = (
        f"{e.endpoint} is {e.state}" + (f" ({e.detail})" if e.detail else "") for e in summary.endpoints
    )
    voters = summary.voters
    is_lost = voters is not None and voters.quorum in (Quorum.LOST, Quorum.OUT_OF_SIGHT)
    return (f"{voters.trouble}; " if voters and is_lost else "") + f"no leader: {'; '.join(causes)}"


def levels(cluster: Cluster, now: float) -> tuple[MemberLevels, ...]:
    return tuple(_levels(cluster, endpoint, now) for endpoint in cluster.endpoints.values())


def _describe_endpoint(view: View, endpoint: Endpoint) -> EndpointSummary:
    member, state = endpoint.member, endpoint.state
    if member is None:
        return EndpointSummary(endpoint.url, state, _DETAILS.get(state, endpoint.error))
    report = member.report
    undecided = view.cluster_id is None and state is State.SPLIT
    return EndpointSummary(
        endpoint.url,
        state,
        _DISPUTED if undecided else _DETAILS.get(state, ""),
        member_id="several" if member.behind_balancer else _hex(member.id),
        cluster_id=_hex(report.cluster_id),
        version=".".join(map(str, report.version)),
        is_leader=member is view.leader,
        serves=tuple([calls for calls, route in _ROUTES if view.routes[route] is member]),
        alarms=report.alarms,
    )


def _levels(cluster: Cluster, endpoint: Endpoint, now: float) -> MemberLevels:
    member, state_seconds = endpoint.member, now - endpoint.state_since
    if member is None:
        return MemberLevels(endpoint.url, state_seconds, endpoint.failed_attempts)
    report, raft_lag, latency, view = member.report, member.raft_lag, member.latency, cluster.view
    if report.cluster_id != view.cluster_id or member.state is State.SPLIT:
        raft_lag = None
    elif (
        report.applied_index is not None and member.liveness.waited(Probe.STATUS, now) > cluster.timing.stall
    ):
        raft_lag = max(view.applied_index - report.applied_index, 0)
    return MemberLevels(
        endpoint.url,
        state_seconds,
        endpoint.failed_attempts,
        read_seconds=latency.reads.usual or latency.read_probes.usual,
        write_seconds=latency.writes.usual,
        raft_lag=raft_lag,
        database_bytes=report.database_bytes,
        quota_bytes=report.quota_bytes,
    )


def _hex(id_: int | None) -> str:
    return f"{id_:x}" if id_ else ""
