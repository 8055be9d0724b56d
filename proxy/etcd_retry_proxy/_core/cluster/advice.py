"""What an operator should do now.

Each text is logged when it first appears, so none holds a figure that keeps changing.
"""

import shlex
from collections.abc import Iterator
from typing import Final

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.succession import Refusal
from etcd_retry_proxy._core.records import Quorum

_WHY_REFUSED: Final = {
    Refusal.TIE: "the endpoints hold different histories, and none has a majority",
    Refusal.PINNED: "--cluster-id names another cluster, so change that flag too",
    Refusal.EMPTY: "it is empty, and clients would take that to mean that everything was deleted",
    Refusal.WAS_EMPTY: "it was empty a while ago, which a restored cluster never is",
    Refusal.LEFT: "the proxy has left it for another, whose writes it lacks",
    Refusal.BLIND: "etcd's auth hides the member lists, so a restore cannot be told from a split",
    Refusal.SEEN_BESIDE: "it has answered beside the served one, as after a wrong address or a split",
    Refusal.ONE_OF_SEVERAL: "yet another history answers too",
    Refusal.OLD_ANSWERS: "it has no majority, and a member of the served one still answers",
    Refusal.OUTVOTED: "it answered first, but most endpoints belong to another cluster",
    Refusal.TOO_SOON: "with no majority, that takes {disaster:g} s of silence from the served one",
}
_FOR_MISSING_VOTERS: Final = (
    "etcd has lost its quorum. Start the missing members again with their data, and nothing is lost. Only if "
    'that data is gone, restore from a survivor, as the runbook says under "Quorum is lost".'
)
_FOR_SPLIT_VOTERS: Final = (
    "Enough voters run, but they elect no leader. Check the network between their peer URLs, their peer "
    "certificates and their disks."
)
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


def advise(cluster: Cluster, own_flags: str = "") -> tuple[str, ...]:
    """`own_flags` is what one of our commands needs, after its arguments, to find this proxy."""
    return tuple(dict.fromkeys(_advice(cluster, own_flags)))


def _advice(cluster: Cluster, own_flags: str) -> Iterator[str]:
    view, history = cluster.view, cluster.history
    for side, refusal in history.refused:
        why = _WHY_REFUSED[refusal].format(disaster=cluster.timing.disaster)
        yield (
            f"Cluster {side[0].report.cluster_id:x} at {', '.join(member.endpoint for member in side)} holds "
            f"a history that is not served: {why}. If it is the right one, run "
            f"`etcd-retry-proxy accept {shlex.quote(side[0].endpoint)}{own_flags}`."
        )
    if view.voters and view.voters.quorum is Quorum.LOST:
        yield _FOR_SPLIT_VOTERS if 2 * view.voters.up > view.voters.total else _FOR_MISSING_VOTERS
    for member in view.members:
        if member.state is State.DIVERGED:
            yield _for_diverged(member, outvoted=history.diverged[member.id])
        if member.report.cluster_id == view.cluster_id:
            yield from (_FOR_ALARM[alarm] for alarm in member.report.alarms if alarm in _FOR_ALARM)
    if leader := view.stalled_leader:
        yield (
            f"The leader, {leader.id:x} at {leader.endpoint}, is stalled, as in a defragmentation, and "
            f"renews no lease. Leases and locks are at risk. Move the lead now: "
            # etcdctl cannot: it first asks the leader for its Status.
            f"`etcd-retry-proxy drain {shlex.quote(leader.endpoint)}{own_flags}`."
        )
    elif view.leader_is_slow and (leader := view.leader):
        yield (
            f"The leader, {leader.id:x} at {leader.endpoint}, is slow, and every write waits for it. "
            f"{_how_to_move(leader, cluster, own_flags)}"
        )


def _for_diverged(member: Member, *, outvoted: bool) -> str:
    who = f"Member {member.id:x} at {member.endpoint}"
    if not outvoted:
        return (
            f"{who} disagrees with the served history. Delete nothing until a majority shows which is right."
        )
    return (
        f"{who} has diverged from the others. Replace it: run `etcdctl member remove {member.id:x}`, "
        "delete its data and add it again."
    )


def _how_to_move(leader: Member, cluster: Cluster, own_flags: str) -> str:
    heirs = [m for m in cluster.view.serving if m.id != leader.id and m.state is State.SERVING]
    if (heir := next((m for m in heirs if not m.behind_balancer), None)) is None:
        return "Check its disk and CPU."
    if cluster.endpoints[leader.endpoint].name:
        # etcdctl cannot dial one address of a name.
        return (
            "Unless the other members are as sick, move the lead: "
            f"`etcd-retry-proxy drain {shlex.quote(leader.endpoint)}{own_flags}`."
        )
    # etcdctl stops if it is given a flag whose variable is set.
    return (
        "Unless the other members are as sick, move the lead: "
        f"`env -u ETCDCTL_ENDPOINTS etcdctl --endpoints={shlex.quote(leader.endpoint)} "
        f"move-leader {heir.id:x}`."
    )
