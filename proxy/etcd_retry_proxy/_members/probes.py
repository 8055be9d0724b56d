"""The questions that the proxy asks one member."""

from functools import lru_cache
from typing import Final

from etcd_retry_proxy._asking import ask, first_message
from etcd_retry_proxy._core.cluster.member import Report
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.records import Problem
from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.rpc import Metadata, RpcError
from etcd_retry_proxy._core.versions import Version, parse_version
from etcd_retry_proxy._members.links import QUORUM_READ, was_answered
from etcd_retry_proxy._members.login import Login
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb

# Past etcd's own request timeout, which is 15 s with a 5 s election timeout.
_TIMEOUT_SECONDS: Final = 20.0
_ALARMS: Final = ("NOSPACE", "CORRUPT")
_DEFAULT_QUOTA_BYTES: Final = 2 << 30
_EMPTY_WATCH: Final = pb.WatchRequest(
    create=pb.WatchCreateRequest(key=b"b", range_end=b"a")
).SerializeToString()
_BLIND: Final = Problem(
    "etcd's auth refuses the proxy's probes",
    "without --user or a client certificate it cannot tell who leads, so writes may go through a follower",
)


class Probes:
    def __init__(self, members: Members, link: Link) -> None:
        self._members = members
        self._link = link
        self._login = Login(members, self._send)

    async def status(self) -> Report:
        try:
            status = await self._login.call(methods.STATUS, b"")
        except RpcError as error:
            if not was_answered(error):
                raise
            header = await self.header()
            self._members.emit(_BLIND)
            return Report(header.cluster_id, header.member_id, None, header.raft_term)
        return _report(status)

    async def quorum_read(self) -> pb.Header:
        try:
            return pb.Reply.FromString(
                await self._login.call(methods.RANGE, QUORUM_READ, (HAS_LEADER,))
            ).header
        except RpcError as error:
            if not was_answered(error):
                raise
        return await self.header()

    async def member_list(self) -> pb.MemberListResponse | None:
        """The member's own list, if it will show it. A learner will not."""
        try:
            return pb.MemberListResponse.FromString(await self._login.call(methods.MEMBER_LIST, b""))
        except RpcError:
            return None

    async def header(self) -> pb.Header:
        """Who the member is and how far it has come. The refusal of an empty watch says so, to anyone."""
        refusal = await first_message(self._link, methods.WATCH.path, _EMPTY_WATCH, (), _TIMEOUT_SECONDS)
        return pb.Reply.FromString(refusal).header

    async def _send(self, method: methods.Method, request: bytes, metadata: Metadata) -> bytes:
        return await ask(self._link, method.path, request, metadata, _TIMEOUT_SECONDS)


@lru_cache  # A member that has applied nothing since repeats its Status to the byte.
def _report(reply: bytes) -> Report:
    status = pb.StatusResponse.FromString(reply)
    version = parse_version(status.version)
    return Report(
        cluster_id=status.header.cluster_id,
        member_id=status.header.member_id,
        leader_id=status.leader,
        term=status.raft_term,
        version=version,
        is_learner=status.is_learner,
        applied_index=status.raft_applied_index,
        alarms=tuple(alarm for alarm in _ALARMS if any(alarm in error for error in status.errors)),
        database_bytes=status.db_size,
        quota_bytes=_quota(status.db_size_quota, version),
    )


def _quota(reported: int, version: Version) -> int | None:
    """Status has the quota from etcd 3.6 on. There 0 means the default, and a negative number none."""
    if version < (3, 6) or reported < 0:
        return None
    return reported or _DEFAULT_QUOTA_BYTES
