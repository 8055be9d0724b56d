"""What the driver of a Watch or LeaseKeepAlive stream is told to do."""

from dataclasses import dataclass

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.steps import Report as Report
from etcd_retry_proxy._core.rpc import Failure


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
class End:
    failure: Failure | None


Step = ToClient | ToMember | PauseClient | Open | Close | AwaitRead | Read | Report | End
