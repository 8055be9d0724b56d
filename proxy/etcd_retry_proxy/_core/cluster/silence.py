"""When one connection to a member counts as dead."""

from typing import Final

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.timing import Timing

_DEAD_RATIO: Final = 4


def is_dead(member: Member, asked_at: float, heard_at: float, timing: Timing) -> bool:
    """A cheap question went out at `asked_at`, on a connection whose last bytes came at `heard_at`.

    It is dead if the member has answered, on its probes' connection, a question that was asked much later.
    A member that is frozen or busy answers on neither, and a proxy that is busy hears neither.
    """
    head_start = member.liveness.status_sent_at - asked_at
    return (
        heard_at < asked_at
        and head_start >= timing.dead_link
        and head_start >= _DEAD_RATIO * (member.latency.status_probes.longest(asked_at) or 0)
    )
