"""What the state machines of Watch and LeaseKeepAlive have in common."""

from abc import ABC, abstractmethod
from collections import deque

from etcd_retry_proxy._core.cluster.state import Epoch
from etcd_retry_proxy._core.versions import Version


class StreamState(ABC):
    """One client stream over a series of upstream streams. Messages go in; messages to send queue up.

    A method raises `RpcError` when the client's stream must end with that error.
    """

    def __init__(self) -> None:
        self.to_client: deque[bytes] = deque()
        self.to_member: deque[bytes] = deque()
        self.attached = False
        self.half_closed = False

    def attach(self, version: Version) -> None:
        """A new upstream stream is open, to a member of this version."""
        self.attached = True

    def detach(self) -> None:
        self.attached = False
        self.to_member.clear()

    @property
    @abstractmethod
    def accepting(self) -> bool:
        """Whether it can take another request. Not reading the client is what bounds its memory."""

    @property
    def finished(self) -> bool:
        """Whether the client's stream should end cleanly."""
        return False

    @abstractmethod
    def from_client(self, request: bytes, seen_revision: int) -> None:
        """Take a request. `seen_revision` is the highest that the proxy has seen from any member."""

    @abstractmethod
    def from_member(self, response: bytes) -> int:
        """Take a response, and return its header's revision."""

    @property
    def wants_fresh_member(self) -> bool:
        """Whether it waits for a linearizable read on its member, and then for `member_is_fresh`."""
        return False

    def member_is_fresh(self) -> None:  # noqa: B027 - only a watch asks.
        pass

    @property
    def impatient(self) -> bool:
        """Whether `tick` should come soon, and not only every few seconds."""
        return False

    def tick(self, seen_revision: int) -> None:  # noqa: B027 - only a watch acts on time.
        pass

    def history_changed(self, epoch: Epoch) -> None:  # noqa: B027 - a renewal has no past.
        pass
