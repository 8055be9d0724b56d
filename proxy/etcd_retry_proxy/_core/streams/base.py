"""What the message rules of Watch and LeaseKeepAlive have in common."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Final

from etcd_retry_proxy._core.cluster.history import Epoch
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.order import StartLimit
from etcd_retry_proxy._core.versions import Version
from etcd_retry_proxy._wire import etcd_pb2 as pb

NOT_OUR_HISTORY: Final = frozenset((State.DIVERGED, State.FOREIGN, State.SPLIT))


class WrongCluster(Exception):
    """The response came from another cluster than the member's own."""


class StaleMember(Exception):
    """The response shows an older revision than a quorum read on this member has already proven."""


class QuorumIsBack(Exception):
    """A member that accepted a watch without a quorum has moved on, and may know of other rights now."""


class ResumeRefused(Exception):
    """The member refuses a watch that the client already holds, for its token or its rights.

    Or the member does not send a long revision as it did before.
    """


class StreamState(ABC):
    """One client stream over a series of upstream streams. Messages go in; messages to send queue up."""

    def __init__(self) -> None:
        self.to_client: deque[bytes] = deque()
        self.to_member: deque[bytes] = deque()
        self.attached = False
        self.refused = False
        """The member has refused a request for its token or rights, and the client is not told yet."""
        self.is_inside_revision = False
        """The client has some of a revision's events, and only this upstream stream can bring the others."""
        self._cluster_id = 0

    def attach(self, version: Version, cluster_id: int = 0) -> None:
        """A new upstream stream is open, to a member of this version and this cluster."""
        self.attached = True
        self._cluster_id = cluster_id

    def detach(self) -> None:
        self.attached = self.refused = False
        self.to_member.clear()

    @property
    @abstractmethod
    def accepting(self) -> bool:
        """Whether it can take another request. Not reading the client is what bounds its memory."""

    @property
    def is_finished(self) -> bool:
        """Whether a stream that its client has half closed should end cleanly."""
        return False

    @property
    def token_accepted(self) -> bool:
        """Asked after a response: whether the member has judged the token for all that was sent to it."""
        return True

    @abstractmethod
    def from_client(self, request: bytes, seen_revision: int, limit: StartLimit | None = None) -> None:
        """Take a request. `seen_revision` is the highest that the proxy has seen from any member."""

    @abstractmethod
    def take_response(self, response: bytes) -> pb.Header:
        """Take a response, and return its header.

        Raises one of this module's errors if the upstream stream must be left, and passes nothing on.
        """

    def _check_cluster(self, cluster_id: int) -> None:
        if cluster_id and self._cluster_id and cluster_id != self._cluster_id:
            raise WrongCluster

    # Only a watch has a past, acts on time, or is refused without its stream ending.

    def starts_now(self, request: bytes) -> bool:
        """Whether the request is for a watch from "now", and so needs a `StartLimit`."""
        return False

    @property
    def awaits_quorum_read(self) -> bool:
        """Whether it waits for a quorum read on its member, and then for `caught_up`."""
        return False

    def caught_up(self, revision: int = 0, *, quorum: bool = True) -> None:  # noqa: B027
        """A quorum read that began after the request arrived has shown the member at this revision.

        With no quorum there can be no such read, and `revision` is the highest that the proxy has seen.
        """

    def trial_read(self) -> bytes:
        """A Range request that fails on a member which would refuse the resume. Empty if none could."""
        return b""

    def ask_again(self) -> None:  # noqa: B027
        """Send the refused request to the same member once more."""

    def pass_refusal(self) -> None:  # noqa: B027
        """Give the refusal to the client."""

    @property
    def awaits_progress(self) -> bool:
        """Whether `tick` should come soon, and not only every few seconds."""
        return False

    def tick(self, seen_revision: int) -> None:  # noqa: B027
        pass

    def compacting(self, revision: int) -> None:  # noqa: B027
        pass

    def history_changed(self, epoch: Epoch) -> None:  # noqa: B027
        pass
