"""Makes the reads that streams wait for."""

import asyncio
import math
from collections.abc import Callable

from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry.methods import RANGE
from etcd_retry_proxy._core.rpc import Failure, Metadata, Reply
from etcd_retry_proxy._core.streams.lifecycle import Shared
from etcd_retry_proxy._core.streams.quorum_reads import CaughtUp, QuorumReads
from etcd_retry_proxy._core.streams.steps import Read, Report
from etcd_retry_proxy._members.links import QUORUM_READ, MemberLinks
from etcd_retry_proxy._ports import UpstreamStream

_Tell = Callable[[int], None]


class OneRead:
    """A read on a member's link for streams."""

    def __init__(
        self, links: MemberLinks, metadata: Metadata, step: Read, done: Callable[[Reply | Failure], None]
    ) -> None:
        self._done = done
        request = step.request or QUORUM_READ
        self.cancel = links.streams.call(RANGE.path, metadata, step.deadline, request, self).cancel

    def on_reply(self, reply: bytes) -> None:
        self._done(Reply(reply))

    def on_failure(self, failure: Failure) -> None:
        self._done(failure)

    def on_long_reply(self, size: int, start: bytes, rest: UpstreamStream) -> None:
        return None


class SharedReads:
    """Drives the `QuorumReads` of one member, for as long as it has watch streams."""

    def __init__(self, context: Context, shared: Shared, member: Member) -> None:
        self._context, self._links = context, context.members.links_of(member)
        self._reads: QuorumReads[_Tell] = QuorumReads(shared, member)
        self.withdraw, self.disprove = self._reads.withdrawn, self._reads.disproved
        self._pending: OneRead | asyncio.TimerHandle | None = None

    def want(self, tell: _Tell, arrival: int) -> None:
        self._take(self._reads.wanted(tell, arrival, self._context.now()))

    def wake(self, due_at: float = -math.inf) -> None:
        self._take(self._reads.woke(max(self._context.now(), due_at)))

    def close(self) -> None:
        if self._pending is not None:
            self._pending.cancel()

    def _read_ended(self, result: Reply | Failure) -> None:
        steps = self._reads.read_ended(result, self._context.now())
        if (wake_at := self._reads.wake_at) < math.inf:
            self._pending = self._context.loop.call_at(wake_at, self.wake, wake_at)
        self._take(steps)

    def _take(self, steps: list[Read | Report | CaughtUp[_Tell]]) -> None:
        for step in steps:
            match step:
                case Read():
                    self.close()
                    self._pending = OneRead(self._links, (HAS_LEADER,), step, self._read_ended)
                case Report():
                    self._context.report(step)
                case CaughtUp(streams, revision):
                    for tell in streams:
                        tell(revision)
