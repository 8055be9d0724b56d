"""The quorum reads on one member that watches "from now" wait for, and share.

A read proves that the member has applied everything that was committed before the read began. So it serves
every request that had arrived by then, on any stream. Arrivals and reads are numbered by one counter.

The read carries no caller's metadata. A caller's token could make etcd refuse it early, or hold it for ever,
and either would then count for everyone who shares it.
"""

from enum import Enum, auto

from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._core.streams.tokens import RIGHTS_ERRORS
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Finding(Enum):
    FRESH = auto()
    STALE = auto()
    """The member answered with less than had been seen before the read began."""
    WRONG_CLUSTER = auto()


class Freshness:
    def __init__(self, cluster_id: int) -> None:
        self.revision = 0
        """The member has applied at least this much."""
        self._cluster_id = cluster_id
        self._passed = 0
        self._begun = 0
        self._seen_revision = 0

    def covers(self, arrival: int) -> bool:
        return arrival < self._passed

    def begin(self, number: int, seen_revision: int) -> None:
        self._begun, self._seen_revision = number, seen_revision

    def answered(self, header: pb.Header) -> Finding:
        if header.cluster_id not in (0, self._cluster_id):
            return Finding.WRONG_CLUSTER
        if header.revision < self._seen_revision:
            return Finding.STALE
        self._passed, self.revision = self._begun, header.revision
        return Finding.FRESH

    def refused(self, failure: Failure) -> bool:
        """Whether the read passed all the same. etcd checks a read's rights only after the quorum round."""
        if failure.message not in RIGHTS_ERRORS:
            return False
        self._passed, self.revision = self._begun, self._seen_revision
        return True
