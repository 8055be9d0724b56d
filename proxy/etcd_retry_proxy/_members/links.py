"""The links to one member."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._asking import ask, first_message
from etcd_retry_proxy._core import metadata as md
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.methods import RANGE, WATCH
from etcd_retry_proxy._core.retry.outcomes import ANSWER, verdict_of
from etcd_retry_proxy._core.rpc import Caller, Metadata, RpcError
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb

QUORUM_READ: Final = pb.RangeRequest(key=b"health", count_only=True).SerializeToString()
_EMPTY_WATCH: Final = pb.WatchRequest(
    create=pb.WatchCreateRequest(key=b"b", range_end=b"a")
).SerializeToString()


def was_answered(error: RpcError) -> bool:
    """Whether etcd itself refused.

    It checks a read's rights only after the quorum round, so such a read passed.
    """
    return verdict_of(error.failure) is ANSWER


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

    def __post_init__(self) -> None:
        for link in self.distinct:
            link.renew_if(partial(_reaches, self.member))

    @property
    def distinct(self) -> set[Link]:
        return {self.probes, self.calls, self.streams}

    def probe_now(self) -> None:
        self.status_due.set()
        self.read_due.set()

    def metadata_for(self, caller: Caller, *, needs_leader: bool) -> Metadata:
        metadata = md.requiring_leader(caller.metadata) if needs_leader else caller.metadata
        return metadata if caller.trusted else md.without_our_identity(metadata, self.member.report.version)


async def header_at(link: Link, timeout: float | None) -> pb.Header:
    """Who the member is and how far it has come. The refusal of an empty watch says so, to anyone."""
    return pb.Reply.FromString(await first_message(link, WATCH.path, _EMPTY_WATCH, (), timeout)).header


async def _reaches(member: Member, link: Link) -> bool:
    """A TCP balancer passes on a stopping member's GOAWAY, and gives the next connection to another."""
    try:
        header = await header_at(link, None)
    except DecodeError:
        return False
    return header.cluster_id == member.report.cluster_id and (
        header.member_id == member.id or member.behind_balancer
    )


async def catch_up(link: Link, metadata: Metadata, timeout: float | None) -> None:
    """Return once the member has applied everything that was committed before this call."""
    try:
        await ask(link, RANGE.path, QUORUM_READ, metadata, timeout)
    except RpcError as error:
        if not was_answered(error):
            raise
