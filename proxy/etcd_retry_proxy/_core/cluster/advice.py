"""What an operator should do now. The proxy changes nothing in the cluster by itself.

Each text is logged when it first appears, so none holds a figure that keeps changing.
"""

from collections.abc import Iterator
from typing import Final

from etcd_retry_proxy._core.cluster.identity import DISASTER_SECONDS, Refusal
from etcd_retry_proxy._core.cluster.member import Member, State
from etcd_retry_proxy._core.cluster.state import Cluster

_WHY_REFUSED: Final = {
    Refusal.PINNED: "--cluster-id names another",
    Refusal.SEEN_BESIDE: "it has answered beside the served cluster, which suggests a wrong address",
    Refusal.EMPTY: "it is empty, and clients would take that to mean that everything was deleted",
    Refusal.ONE_OF_SEVERAL: "yet another cluster answers too",
    Refusal.TOO_SOON: (
        f"that takes {DISASTER_SECONDS:g} s of silence from the served cluster, and a quorum in this one"
    ),
}
_FOR_ALARM: Final = {
    "NOSPACE": (
        "etcd is at its quota and refuses writes. Run `etcdctl compact` at the current revision, then "
        "`etcdctl defrag` on each member directly, then `etcdctl alarm disarm`."
    ),
    "CORRUPT": (
        "etcd has found a corrupt member. `etcdctl alarm list` names it: remove it, delete its data and add "
        "it again, then run `etcdctl alarm disarm`."
    ),
}


def advise(cluster: Cluster) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_advice(cluster)))


def _advice(cluster: Cluster) -> Iterator[str]:
    members = cluster.members
    if not cluster.serving:
        yield from _to_serve_again(cluster, members)
    for member in members:
        if member.state is State.DIVERGED:
            yield (
                f"Member {member.id:x} at {member.endpoint} has diverged from the others. Replace it: run "
                f"`etcdctl member remove {member.id:x}`, delete its data and add it again."
            )
        if member.report.cluster_id == cluster.identity.cluster_id:
            yield from (_FOR_ALARM[alarm] for alarm in member.report.alarms if alarm in _FOR_ALARM)
    if cluster.leader_is_slow and cluster.leader is not None:
        yield _for_slow_leader(cluster.leader, cluster.serving)


def _to_serve_again(cluster: Cluster, members: list[Member]) -> Iterator[str]:
    if cluster.identity.refused:
        for cluster_id, refusal in cluster.identity.refused.items():
            yield (
                f"The served cluster is silent. Cluster {cluster_id:x} answers, and it is not served: "
                f"{_WHY_REFUSED[refusal]}. "
                f"To serve it now, restart the proxy with --cluster-id={cluster_id:x}."
            )
    elif not any(member.state is State.SPLIT for member in members):
        return
    elif cluster.identity.cluster_id is None:
        urls = {member.report.cluster_id: member.endpoint for member in members}
        flags = ", or ".join(f"--cluster-id={id_:x} for the one at {url}" for id_, url in urls.items())
        yield f"The endpoints belong to different clusters. Restart the proxy with {flags}."
    else:
        sides: dict[int | None, list[str]] = {}
        for member in members:
            if member.state is State.SPLIT and member.own_state() is State.SERVING:
                sides.setdefault(member.report.leader_id, []).append(member.endpoint)
        if sides:
            yield (
                "The cluster has been split, as by --force-new-cluster, and no side is served. To serve one, "
                "stop the members of the other for good and restart the proxy with "
                f"{', or '.join('--endpoints=' + ','.join(urls) for urls in sides.values())}."
            )


def _for_slow_leader(leader: Member, serving: list[Member]) -> str:
    slow = f"The leader, {leader.id:x} at {leader.endpoint}, is slow, and every write waits for it."
    heirs = [m for m in serving if m.id != leader.id and m.state is State.SERVING and not m.behind_balancer]
    if not heirs:
        return f"{slow} Check its disk and CPU."
    return (
        f"{slow} Unless the other members' disks are as slow, move the leadership: "
        f"`etcdctl --endpoints={leader.endpoint} move-leader {heirs[0].id:x}`."
    )
