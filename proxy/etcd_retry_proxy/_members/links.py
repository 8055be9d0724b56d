"""The links to one member."""

import asyncio
from dataclasses import dataclass, field
from typing import Final

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core import metadata as md
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.methods import RANGE, Safety
from etcd_retry_proxy._core.retry.outcomes import ANSWER, verdict_of
from etcd_retry_proxy._core.rpc import Caller, Metadata, RpcError
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb

QUORUM_READ: Final = pb.RangeRequest(key=b"health", count_only=True).SerializeToString()


def was_answered(error: RpcError) -> bool:
    """Whether etcd itself refused.

    It checks a read's rights only after the quorum round, so such a read passed.
    """
    return verdict_of(error.failure, Safety.REPEATABLE) is ANSWER


@dataclass(eq=False, slots=True)
class MemberLinks:
    """Probes and streams have links of their own, so that a large list cannot make the member look dead."""

    member: Member
    probes: Link
    calls: Link
    streams: Link
    status_due: asyncio.Event = field(default_factory=asyncio.Event)
    read_due: asyncio.Event = field(default_factory=asyncio.Event)
    check_due: asyncio.Event = field(default_factory=asyncio.Event)
    """Set to ask at once whether the link for calls is alive."""

    @property
    def distinct(self) -> set[Link]:
        return {self.probes, self.calls, self.streams}

    def probe_now(self) -> None:
        self.status_due.set()
        self.read_due.set()

    def metadata_for(self, caller: Caller, *, needs_leader: bool) -> Metadata:
        metadata = md.requiring_leader(caller.metadata) if needs_leader else caller.metadata
        return metadata if caller.trusted else md.without_our_identity(metadata, self.member.report.version)


async def catch_up(link: Link, metadata: Metadata, timeout: float | None) -> None:
    """Return once the member has applied everything that was committed before this call."""
    try:
        await ask(link, RANGE.path, QUORUM_READ, metadata, timeout)
    except RpcError as error:
        if not was_answered(error):
            raise
