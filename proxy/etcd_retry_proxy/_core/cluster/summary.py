"""The cluster's state in an operator's words."""

from functools import lru_cache
from typing import Final

from etcd_retry_proxy._core.cluster.member import Member, State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.records import EndpointView, ViewChanged
from etcd_retry_proxy._core.retry.methods import Route
from etcd_retry_proxy._core.versions import Version

_DETAILS: Final = {
    State.STALLED: "it leaves probes unanswered while other members answer",
    State.NO_LEADER: "it knows of no leader, or cannot reach it",
    State.FOREIGN: "it belongs to another cluster",
    State.SPLIT: "others have another leader and member list, as after --force-new-cluster",
}
_DISPUTED: Final = "the endpoints belong to different clusters and none has a majority; set --cluster-id"


def describe(cluster: Cluster) -> ViewChanged:
    return ViewChanged(
        cluster_id=_hex(cluster.identity.cluster_id),
        leader_id=_hex(cluster.leader_id),
        term=cluster.term,
        writable=cluster.routes[Route.LEADER] is not None,
        endpoints=tuple(
            [_endpoint(cluster, endpoint, member) for endpoint, member in cluster.endpoints.items()]
        ),
    )


def why_no_leader(view: ViewChanged) -> str:
    causes = (f"{e.endpoint} is {e.state}" + (f" ({e.detail})" if e.detail else "") for e in view.endpoints)
    return f"no leader: {'; '.join(causes)}"


def _endpoint(cluster: Cluster, endpoint: str, member: Member | None) -> EndpointView:
    if member is None:
        error = cluster.errors.get(endpoint)
        return EndpointView(endpoint, State.DOWN if error else State.PROBING, error or "")
    report = member.report
    return _connected(
        endpoint,
        member.state,
        None if member.roaming else report.member_id,
        report.cluster_id,
        report.version,
        member is cluster.leader,
        cluster.identity.cluster_id is None,
    )


@lru_cache  # Every probe asks, and the answer is nearly always the last one.
def _connected(
    endpoint: str,
    state: State,
    member_id: int | None,
    cluster_id: int,
    version: Version,
    is_leader: bool,
    undecided: bool,
) -> EndpointView:
    return EndpointView(
        endpoint,
        state,
        _DISPUTED if undecided and state is State.SPLIT else _DETAILS.get(state, ""),
        member_id="several" if member_id is None else _hex(member_id),
        cluster_id=_hex(cluster_id),
        version=".".join(map(str, version)),
        is_leader=is_leader,
    )


def _hex(id_: int | None) -> str:
    return f"{id_:x}" if id_ else ""
