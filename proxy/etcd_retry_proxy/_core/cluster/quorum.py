"""How many voters are left, and whether that is a quorum. It changes no route: it is for the operator.

The proxy sees only its own endpoints. A voter that none of them leads to is taken to be up while some member
has a quorum, and for as long as an election can take.
"""

from collections.abc import Collection
from typing import Final

from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.precedence import USABLE
from etcd_retry_proxy._core.cluster.report import Roster, State
from etcd_retry_proxy._core.records import Quorum, Voters
from etcd_retry_proxy._core.timing import NEVER, Timing

_STRANGERS: Final = (State.FOREIGN, State.SPLIT)
_TAKES_NO_PART: Final = (State.DOWN, State.STALLED, State.NO_LEADER, State.REMOVED, *_STRANGERS)


def count_voters(
    roster: Roster | None, endpoints: Collection[Endpoint], *, usable_at: float, timing: Timing, now: float
) -> Voters | None:
    """`usable_at` is when a member could last serve. None means that the member list is not known."""
    if roster is None or not roster.voters:
        return None
    members = [endpoint.member for endpoint in endpoints if endpoint.member]
    # Waits are measured against answered probes, so that a pause of the proxy's own is nobody's silence.
    answered_at = max((member.liveness.status_sent_at for member in members), default=NEVER)

    def is_silent(member: Member) -> bool:
        waited = member.liveness.waited
        return (
            waited(Probe.STATUS, answered_at) >= timing.stall or waited(Probe.STATUS, now) >= timing.silence
        )

    has_quorum = any(
        m.state in USABLE and not is_silent(m) and m.liveness.waited(Probe.READ, answered_at) < timing.stall
        for m in members
    )

    def is_missing(endpoint: Endpoint) -> bool:
        if has_quorum:
            # After an election the members recover one by one.
            return endpoint.state in _TAKES_NO_PART and now - endpoint.state_since >= timing.election
        if (member := endpoint.member) is None:
            return endpoint.state is not State.PROBING
        return member.state in _STRANGERS or is_silent(member)

    up, unknown = _sort(roster, {endpoint: is_missing(endpoint) for endpoint in endpoints})
    total = len(roster.voters)
    majority = total // 2 + 1
    if has_quorum:
        count = max(up + unknown, majority)
        return Voters(total, count, Quorum.AT_RISK if count == majority > 1 else Quorum.HELD)
    if not up:
        return Voters(total, 0, Quorum.OUT_OF_SIGHT)
    if up + unknown < majority or now - usable_at >= timing.longest_election:
        return Voters(total, up, Quorum.LOST)
    return Voters(total, up + unknown, Quorum.ELECTING)


def _sort(roster: Roster, is_missing: dict[Endpoint, bool]) -> tuple[int, int]:
    """How many voters are up, and how many the endpoints say nothing of."""
    up: set[int] = set()
    missing: set[int] = set()
    nameless = 0
    for endpoint, is_gone in is_missing.items():
        report = endpoint.member.report if endpoint.member else endpoint.last_report
        if report is not None and report.member_id in roster.ids:
            (missing if is_gone else up).add(report.member_id)
        elif endpoint.state is not State.REMOVED:
            nameless += is_gone  # It has been down since the proxy started, or was wiped.
    return len(up & roster.voters), max(len(roster.voters - up - missing) - nameless, 0)
