"""The quorum reads on one member that new watches wait for, and share.

A read proves that the member has applied everything that was committed before the read began. So it serves
every request that had arrived by then, on any stream. Arrivals and reads are numbered by one counter.

The read carries no caller's metadata. A caller's token could make etcd refuse it early, or hold it for ever,
and either would then count for everyone who shares it.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.outcomes import RIGHTS_ERRORS, Verdict, verdict_of
from etcd_retry_proxy._core.rpc import Failure, Reply
from etcd_retry_proxy._core.streams.lifecycle import WRONG_CLUSTER, Shared
from etcd_retry_proxy._core.streams.steps import Read, Report
from etcd_retry_proxy._wire import etcd_pb2 as pb

S = TypeVar("S", bound=Hashable)


@dataclass(slots=True)
class CaughtUp(Generic[S]):
    """Tell these streams that the member has applied at least this revision."""

    streams: list[S]
    revision: int


class QuorumReads(Generic[S]):
    def __init__(self, shared: Shared, member: Member) -> None:
        self.wake_at = math.inf
        self._shared, self._cluster, self._member = shared, shared.world.cluster, member
        self._waiting: dict[S, int] = {}
        """When each one's request arrived."""
        self._reading = 0
        """The number of the read under way, if any."""
        self._view, self._seen_revision = self._cluster.view, 0
        """As they were when the latest read began."""
        self._passed = self._revision = 0
        """The number of the latest read that passed, and what it showed."""
        self._failures = 0

    def wanted(self, stream: S, arrival: int, now: float) -> list[Read | Report | CaughtUp[S]]:
        if arrival < self._passed and self._view.epoch is self._cluster.view.epoch:
            return [CaughtUp([stream], self._revision)]
        self._waiting[stream] = arrival
        return self.woke(now)

    def withdrawn(self, stream: S) -> None:
        self._waiting.pop(stream, None)

    def disproved(self) -> None:
        """A stream has found the member behind what the latest read showed."""
        self._passed = 0

    def woke(self, now: float) -> list[Read | Report | CaughtUp[S]]:
        """`wake_at` has come, or the cluster has changed. An election's pause must not outlast it."""
        view = self._cluster.view
        if now >= self.wake_at or view.term != self._view.term:
            self.wake_at = math.inf
        if self._reading or not self._waiting or self.wake_at < math.inf:
            return []
        if view.epoch is not self._view.epoch:
            self._passed = 0
        self._reading, self._view, self._seen_revision = self._shared.number(), view, self._cluster.revision
        return [Read(self._member)]

    def read_ended(self, result: Reply | Failure, now: float) -> list[Read | Report | CaughtUp[S]]:
        number, self._reading = self._reading, 0
        if self._view.epoch is not self._cluster.view.epoch:
            return self.woke(now)
        if isinstance(result, Reply):
            header = pb.RangeResponse.FromString(result.body).header
        elif result.message in RIGHTS_ERRORS:
            # etcd checks a read's rights only after the quorum round.
            header = pb.Header(revision=self._seen_revision)
        else:
            return self._failed(verdict_of(result), now)
        if header.cluster_id not in (0, self._member.report.cluster_id):
            return self._failed(WRONG_CLUSTER, now)
        if header.revision < self._seen_revision:
            return self._failed(None, now)
        self._passed, self._revision, self._failures = number, header.revision, 0
        served = [stream for stream, arrival in self._waiting.items() if arrival < number]
        for stream in served:
            del self._waiting[stream]
        return [*self.woke(now), Report(self._member, header), CaughtUp(served, header.revision)]

    def _failed(self, verdict: Verdict | None, now: float) -> list[Read | Report | CaughtUp[S]]:
        """A read that an election fails is no reason to move a stream and all its other watches."""
        self._failures += 1
        self.wake_at = now + self._shared.pause_after(self._failures)
        return [Report(self._member, verdict)]
