"""One address, and what is remembered of it from one connection to the next."""

from collections.abc import Iterable
from dataclasses import dataclass

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.past_writes import PastWrites
from etcd_retry_proxy._core.cluster.report import Report, State
from etcd_retry_proxy._core.cluster.samples import Penalty


@dataclass(eq=False, slots=True)
class Endpoint:
    url: str
    state_since: float
    slow: Penalty
    """While it lasts, reads and watches go elsewhere."""
    unreachable: Penalty
    """While it lasts, the endpoint is not dialled."""
    past_writes: PastWrites
    name: str = ""
    """The URL in --endpoints, if this is one of the addresses of its name."""
    state: State = State.PROBING
    member: Member | None = None
    """None while there is no connection."""
    last_report: Report | None = None
    """Of the member that was last connected here."""
    error: str = ""
    """Why there is no connection. Empty until the first try has ended."""
    failed_attempts: int = 0
    path_untested: bool = False
    """A connection has died in silence, and no large message has come through since."""

    @property
    def is_first_dial(self) -> bool:
        return self.member is None and not self.error

    def enter(self, state: State, now: float) -> None:
        if state is not self.state:
            self.state, self.state_since = state, now


def share_of_voters(side: Iterable[Member], endpoints: Iterable[Endpoint]) -> float:
    """The voters are the members at all known endpoints, silent ones too. One under two URLs counts once."""
    voters: set[object] = set()
    for endpoint in endpoints:
        report = endpoint.member.report if endpoint.member else endpoint.last_report
        if report is None:
            voters.add(endpoint.url)
        elif not report.is_learner and endpoint.state is not State.REMOVED:
            voters.add((report.cluster_id, report.member_id))
    return len(voters & {(member.report.cluster_id, member.id) for member in side}) / max(len(voters), 1)
