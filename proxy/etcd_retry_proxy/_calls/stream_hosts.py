"""What the streams on one member share: their quorum reads."""

import asyncio
from collections.abc import Callable

from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry.methods import RANGE, Safety
from etcd_retry_proxy._core.retry.outcomes import verdict_of
from etcd_retry_proxy._core.rpc import Failure, Metadata
from etcd_retry_proxy._core.streams.freshness import Finding, Freshness
from etcd_retry_proxy._core.streams.lifecycle import WRONG_CLUSTER, pause_after
from etcd_retry_proxy._members.links import QUORUM_READ, MemberLinks
from etcd_retry_proxy._ports import UpstreamStream
from etcd_retry_proxy._wire import etcd_pb2 as pb


class OneRead:
    """A read on a member's link for streams. `done` gets its reply, or its failure."""

    def __init__(
        self,
        links: MemberLinks,
        metadata: Metadata,
        deadline: float | None,
        done: Callable[[bytes, Failure | None], None],
        request: bytes | None = None,
    ) -> None:
        self._done = done
        self.cancel = links.streams.call(RANGE.path, metadata, deadline, request or QUORUM_READ, self).cancel

    def on_reply(self, reply: bytes) -> None:
        self._done(reply, None)

    def on_failure(self, failure: Failure) -> None:
        self._done(b"", failure)

    def on_long_reply(self, size: int, start: bytes, rest: UpstreamStream) -> None:
        return None


class Host:
    """A member, for as long as it has streams of ours."""

    def __init__(self, context: Context, links: MemberLinks, next_number: Callable[[], int]) -> None:
        self.links = links
        self.streams = 0
        self._context, self._next_number = context, next_number
        self._freshness = Freshness(links.member.report.cluster_id)
        self._waiting: dict[Callable[[int], None], int] = {}
        """Whom to tell of a read, and when its request arrived."""
        self._read: OneRead | asyncio.TimerHandle | None = None
        """The read under way, or the pause before it."""
        self._failures = 0
        self._failed_in_term: int | None = None

    def await_read(self, arrival: int, tell: Callable[[int], None]) -> int | None:
        """The revision that a read since `arrival` has shown. If there is none yet, `tell` gets it later."""
        if self._freshness.covers(arrival):
            return self._freshness.revision
        self._waiting[tell] = arrival
        if self._read is None:
            self._begin_read()
        return None

    def stop_waiting(self, tell: Callable[[int], None]) -> None:
        self._waiting.pop(tell, None)

    def forget_reads(self) -> None:
        if self._read is not None:
            self._read.cancel()
        self._freshness = Freshness(self.links.member.report.cluster_id)
        self._begin_read()

    def cluster_changed(self) -> None:
        """A pause that grew during an election must not outlast it."""
        if self._failed_in_term not in (None, self._context.members.cluster.term):
            self._failed_in_term = None
            self.forget_reads()

    def _begin_read(self) -> None:
        self._read = None
        if self._waiting:
            self._freshness.begin(self._next_number(), self._context.members.cluster.revision)
            self._read = OneRead(self.links, (HAS_LEADER,), None, self._read_ended)

    def _read_ended(self, reply: bytes, failure: Failure | None) -> None:
        members, member = self._context.members, self.links.member
        if failure is not None:
            if self._freshness.refused(failure):
                self._read_passed()
            else:
                self._read_again()
                members.attempt_failed(member, verdict_of(failure, Safety.REPEATABLE))
            return
        header = pb.RangeResponse.FromString(reply).header
        match self._freshness.answered(header):
            case Finding.FRESH:
                self._read_passed()
                members.answered(member, header, None, write=False)
            case Finding.STALE:
                self._read_again()
                members.answered_stale(member)
            case Finding.WRONG_CLUSTER:
                self._read_again()
                members.attempt_failed(member, WRONG_CLUSTER)

    def _read_passed(self) -> None:
        freshness, self._failures, self._failed_in_term = self._freshness, 0, None
        served = [tell for tell, arrival in self._waiting.items() if freshness.covers(arrival)]
        for tell in served:
            del self._waiting[tell]
        self._begin_read()
        for tell in served:
            tell(freshness.revision)

    def _read_again(self) -> None:
        """A read that an election fails is no reason to move a stream and all its other watches."""
        self._failures += 1
        self._failed_in_term = self._context.members.cluster.term
        pause = pause_after(self._failures, self._context.random.random())
        self._read = self._context.loop.call_later(pause, self._begin_read)
