"""One connected member: what it reports, its trackers, and what was last concluded from them."""

from dataclasses import dataclass
from typing import NamedTuple

from etcd_retry_proxy._core.cluster.latency import Latency
from etcd_retry_proxy._core.cluster.liveness import Health, Liveness
from etcd_retry_proxy._core.cluster.report import Report, State
from etcd_retry_proxy._core.cluster.revisions import Revisions
from etcd_retry_proxy._core.timing import NEVER


class Standing(NamedTuple):
    """The judgement on a member. It is replaced whole, together with the view."""

    state: State = State.PROBING
    is_ours: bool = False
    """It holds the history that is served, be it usable now or not."""
    usable_at: float = NEVER
    """The last moment at which it could take any call."""
    ejected_at: float | None = None
    """Since when it has been given up on: streams move off it, and its open attempts count as stuck."""


@dataclass(eq=False, slots=True)
class Member:
    """Lives as long as its connections: a member that is dialled again is a new `Member`.

    Only `Cluster` writes to it. Calls and streams use its report, its state and whether it is ejected.
    """

    endpoint: str
    report: Report
    liveness: Liveness
    latency: Latency
    revisions: Revisions
    standing: Standing = Standing()  # noqa: RUF009 - it is immutable.
    behind_balancer: bool = False
    """Calls on one connection reach different members, so it is never taken for the leader."""
    served_in: int | None = None
    """The number of the epoch in which its replies count."""
    raft_lag: int | None = None

    @property
    def id(self) -> int:
        return self.report.member_id

    @property
    def state(self) -> State:
        return self.standing.state

    @property
    def ejected(self) -> bool:
        return self.standing.ejected_at is not None

    @property
    def passes_reads(self) -> bool:
        return self.liveness.verdict is Health.PASSING
