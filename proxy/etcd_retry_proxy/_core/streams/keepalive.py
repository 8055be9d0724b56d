"""LeaseKeepAlive: one real reply for each request. The proxy never renews a lease of its own accord."""

from collections import deque
from typing import Final

from etcd_retry_proxy._core.order import StartLimit
from etcd_retry_proxy._core.streams.base import StreamState
from etcd_retry_proxy._core.versions import Version
from etcd_retry_proxy._wire import etcd_pb2 as pb

_MAX_UNANSWERED: Final = 1024
_MAX_UNANSWERED_BYTES: Final = 1 << 20


class KeepAliveState(StreamState):
    """etcd answers a stream's renewals in order, and a repeated renewal is harmless."""

    def __init__(self) -> None:
        super().__init__()
        self._unanswered: deque[bytes] = deque()
        self._bytes = 0

    def attach(self, version: Version, cluster_id: int = 0) -> None:
        super().attach(version, cluster_id)
        self.to_member.extend(self._unanswered)

    @property
    def accepting(self) -> bool:
        return len(self._unanswered) < _MAX_UNANSWERED and self._bytes < _MAX_UNANSWERED_BYTES

    @property
    def is_finished(self) -> bool:
        return not self._unanswered

    def from_client(self, request: bytes, seen_revision: int, limit: StartLimit | None = None) -> None:
        self._unanswered.append(request)
        self._bytes += len(request)
        if self.attached:
            self.to_member.append(request)

    def take_response(self, response: bytes) -> pb.Header:
        header = pb.LeaseResponse.FromString(response).header
        # Another cluster would say that the lease is gone.
        self._check_cluster(header.cluster_id)
        self._bytes -= len(self._unanswered.popleft())
        self.to_client.append(response)
        return header
