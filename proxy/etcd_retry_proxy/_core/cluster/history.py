"""Whether the members still tell the story that clients have heard.

A linearizable read never returns a lower revision than one seen before it was sent. A member whose read does
so is *behind*, and serves nothing until the others show why. If the leader and a majority are behind too, the
cluster was restored. If they are not, that member has diverged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from etcd_retry_proxy._core.cluster.identity import could_elect
from etcd_retry_proxy._core.cluster.member import Behind, Member

_WITNESS_SECONDS: Final = 2.0
"""How long the silent members have to contradict those that are behind."""
_PROBATION_SECONDS: Final = 10.0
"""On a busy cluster, new writes hide a small lag from most single reads."""


@dataclass(frozen=True, slots=True)
class Epoch:
    """A stretch of unbroken history. A restore from a snapshot starts the next."""

    number: int = 0
    first_revision: int = 0
    lost_revision: int = 0
    """The highest revision of the histories before it."""


class Mark(NamedTuple):
    """What had been seen when a read was sent."""

    epoch: int
    revision: int
    shown_by: Member | None


def fell_behind(member: Member, mark: Mark, now: float) -> None:
    since = now if member.behind is None else member.behind.since
    member.behind = Behind(since, member.read_sent_at, member.read_revision, mark.shown_by)


def judge(passing: Sequence[Member], *, all_heard: bool, now: float) -> bool:
    """Mark the members that have diverged, or return True if the cluster was restored.

    `passing` are the members that pass their reads, and `all_heard` says that every endpoint is among them.
    """
    behind = [(member, member.behind) for member in passing if member.behind]
    if not behind:
        return False
    witnesses = [member for member in passing if not member.behind and not member.diverged]
    if could_elect([member for member, _ in behind]) and not any(map(_leads, witnesses)):
        return True
    for member, lapse in behind:
        if member.diverged:
            continue
        since_then = [witness for witness in witnesses if witness.read_sent_at > lapse.since]
        # A restore restarts every member. One that passed before and after, on one connection, rules it out.
        if any(witness.first_passed_at <= lapse.sent_at for witness in since_then):
            member.diverged = True
        elif any(witness.first_passed_at < member.read_sent_at for witness in since_then):
            return True  # It has caught up: other clients' writes hid the restore from the later reads.
        elif not since_then and ((all_heard and not witnesses) or now - lapse.since > _WITNESS_SECONDS):
            return True
    return False


def start_over(members: Sequence[Member], *, same_side: bool) -> None:
    """Those that were behind are now the measure.

    A member that showed the lost revisions and is still connected was not restored, so it is ahead of the
    others. Left in service, it would make them look restored again and again.
    """
    ahead = {member.behind.shown_by for member in members if member.behind and same_side}
    for member in members:
        member.diverged = member in ahead and not member.behind
        member.behind, member.on_probation = None, False


def end_probation(member: Member) -> None:
    """A restart does not heal a diverged member, but an operator may have repaired it meanwhile."""
    since = member.passing_since
    agreed = since is not None and member.read_sent_at - since >= _PROBATION_SECONDS and not member.behind
    if member.on_probation and agreed:
        member.diverged = member.on_probation = False


def _leads(member: Member) -> bool:
    return member.report.leader_id == member.id
