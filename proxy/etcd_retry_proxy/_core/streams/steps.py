"""What the driver of a Watch or LeaseKeepAlive stream is told to do."""

from dataclasses import dataclass

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.outcomes import Verdict
from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb


@dataclass(slots=True)
class ToClient:
    message: bytes


@dataclass(slots=True)
class ToMember:
    messages: list[bytes]


@dataclass(slots=True)
class PauseClient:
    paused: bool


@dataclass(slots=True)
class Open:
    """Open an upstream stream."""

    member: Member
    needs_leader: bool


class Close:
    """Cancel the upstream stream, and any read that this stream waits for."""


@dataclass(slots=True)
class AwaitRead:
    """Call `caught_up` once a quorum read that began after this arrival has passed on the member."""

    arrival: int


@dataclass(slots=True)
class Read:
    """Send a Range, and call `read_ended`. An empty request stands for a quorum read."""

    member: Member
    request: bytes = b""
    deadline: float | None = None


@dataclass(slots=True)
class Report:
    """Tell the cluster's trackers of a member's header or failure. None is for a reply that was stale."""

    member: Member
    finding: pb.Header | Verdict | None


@dataclass(slots=True)
class End:
    failure: Failure | None


Step = ToClient | ToMember | PauseClient | Open | Close | AwaitRead | Read | Report | End
