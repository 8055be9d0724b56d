"""What a `Delivery` is given, and what it tells its driver to do.

A healthy call makes one each of the first three. They are no dataclasses, whose `__init__` is not compiled.
"""

from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry.methods import Method, Plan
from etcd_retry_proxy._core.retry.outcomes import Verdict
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Request:
    def __init__(
        self, method: Method, plan: Plan, body: bytes, caller: Caller, arrived_at: float, stats: CallEnded
    ) -> None:
        self.method: Final = method
        self.plan: Final = plan
        self.body: Final = body
        self.caller: Final = caller
        self.arrived_at: Final = arrived_at
        self.stats: Final = stats
        """Collects what the call goes through. Several requests of one call add to the same."""


class Attempt:
    """Send the request to this member. Its end is `answered`, `failed` or `handed_over`."""

    def __init__(
        self,
        member: Member,
        body: bytes | None,
        sent_at: float,
        deadline: float | None,
        term: int,
        least_revision: int,
        needs_leader: bool,
        keep_open: bool,
        may_hedge: bool,
    ) -> None:
        self.member: Final = member
        self.body: Final = body
        self.is_check: Final = body is None
        """Send a linearizable read of nothing in the request's place. It cannot change etcd."""
        self.sent_at: Final = sent_at
        self.deadline: Final = deadline
        self.term: Final = term
        self.least_revision: Final = least_revision
        """The highest revision seen before it was sent. A linearizable reply cannot be older."""
        self.needs_leader: Final = needs_leader
        self.keep_open: Final = keep_open
        """Only an attempt can tell the outcome, so a silent connection is worth waiting for."""
        self.may_hedge: Final = may_hedge
        """Call `woke` also while it is overdue."""


class Measure:
    """Tell the cluster's trackers of a good reply, and then call `woke`."""

    def __init__(
        self, attempt: Attempt, header: pb.Header | None, seconds: float | None, long_bytes: int, large: bool
    ) -> None:
        self.attempt: Final = attempt
        self.header: Final = header
        self.seconds: Final = seconds
        """None if its time says nothing of the member."""
        self.long_bytes: Final = long_bytes
        """Its size, if that may explain the member's delays. Otherwise 0."""
        self.is_large_write: Final = large


@dataclass(slots=True)
class Report:
    """Tell the cluster's trackers of a member's header or failure. None is for a reply that was stale."""

    member: Member
    finding: pb.Header | Verdict | None


@dataclass(frozen=True, slots=True)
class Wait:
    """Call `woke` at `until`, or at any change in the cluster before that."""

    until: float
    stuck: bool = False
    """Attempts are open, and none of them is likely to be answered."""
    may_hedge: bool = False


@dataclass(frozen=True, slots=True)
class Fail:
    failure: Failure
    in_doubt: bool = False
    """The verdict of the request's ledger."""
    cause: Failure | None = None
    member: Member | None = None
    """How its last attempt ended, and where."""


Step = Attempt | Measure | Report | Wait | Reply | Fail
