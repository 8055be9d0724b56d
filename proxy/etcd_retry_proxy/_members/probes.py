"""The questions that the proxy asks one member."""

from dataclasses import replace
from functools import lru_cache
from typing import Final

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.cluster.history import EMPTY_REVISION
from etcd_retry_proxy._core.cluster.report import Report, Roster
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.records import Problem
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Metadata, RpcError
from etcd_retry_proxy._core.versions import Version, parse_version
from etcd_retry_proxy._members.links import QUORUM_READ, header_at, was_answered
from etcd_retry_proxy._members.login import Login
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb

_ALARMS: Final = ("NOSPACE", "CORRUPT")
_FIRST_KEY: Final = b"\0"
_NO_END: Final = b"\0"
_DEFAULT_QUOTA_BYTES: Final = 2 << 30
_BLIND: Final = Problem(
    "etcd's auth refuses the proxy's probes",
    "without --user or a client certificate it cannot tell who leads, so writes may go through a follower",
)


class Probes:
    def __init__(self, members: Members, link: Link) -> None:
        self._members = members
        self._link = link
        self._timeout = members.cluster.timing.probe_timeout
        self._login = Login(members, self._send)

    async def report(self) -> tuple[Report, float]:
        """Also returns how long the slower of its two calls took: a pause may strike either.

        The member's own list comes first, because etcd panics in Status once it has applied its own removal
        (`IsLocalMemberLearner`, server/etcdserver/api/membership/cluster.go).
        """
        now = self._members.loop.time
        began_at, roster, listed_at = now(), await self._roster(), now()
        try:
            report = _report(await self._login.call(methods.STATUS, b""))
        except RpcError as error:
            if not was_answered(error):
                raise
            header = await self.header()
            self._members.emit(_BLIND)
            report = Report(header.cluster_id, header.member_id, None, header.raft_term, header.revision)
        return replace(report, roster=roster), max(listed_at - began_at, now() - listed_at)

    async def quorum_read(self) -> pb.Header:
        try:
            return pb.Reply.FromString(
                await self._login.call(methods.RANGE, QUORUM_READ, (HAS_LEADER,))
            ).header
        except RpcError as error:
            if not was_answered(error):
                raise
        return await self.header()

    async def holds_data(self, revision: int) -> bool:
        """Whether it has any key that is no receipt. `revision` is one that it has shown."""
        prefixes = sorted({self._members.settings.receipt_prefix.encode(), Settings.receipt_prefix.encode()})
        start = _FIRST_KEY
        try:
            for prefix in prefixes:
                if start < prefix and await self._count(start, prefix):
                    return True
                start = max(start, prefix[:-1] + bytes([prefix[-1] + 1]))
            return bool(await self._count(start, _NO_END))
        except RpcError as error:
            if not was_answered(error):
                raise
            return revision > EMPTY_REVISION  # Auth is on, which no wiped member has.

    async def _count(self, key: bytes, range_end: bytes) -> int:
        request = pb.RangeRequest(key=key, range_end=range_end, count_only=True).SerializeToString()
        return pb.RangeResponse.FromString(
            await self._login.call(methods.RANGE, request, (HAS_LEADER,))
        ).count

    async def _roster(self) -> Roster | None:
        try:
            return _roster(await self._login.call(methods.MEMBER_LIST, b""))
        except RpcError as error:
            if was_answered(error) or error.failure.message == outcomes.LEARNER:
                return None
            raise

    async def header(self) -> pb.Header:
        return await header_at(self._link, self._timeout)

    async def _send(self, method: methods.Method, request: bytes, metadata: Metadata) -> bytes:
        return await ask(self._link, method.path, request, metadata, self._timeout)


@lru_cache
def _roster(reply: bytes) -> Roster:
    listed = pb.MemberListResponse.FromString(reply)
    ids = frozenset(entry.id for entry in listed.members)
    if listed.header.member_id not in ids:
        raise ConnectionError("its member has been removed")
    return Roster(
        ids, frozenset(entry.id for entry in listed.members if not entry.is_learner), listed.members
    )


@lru_cache  # A member that has applied nothing since repeats its Status to the byte.
def _report(reply: bytes) -> Report:
    status = pb.StatusResponse.FromString(reply)
    version = parse_version(status.version)
    return Report(
        cluster_id=status.header.cluster_id,
        member_id=status.header.member_id,
        leader_id=status.leader,
        term=status.raft_term,
        revision=status.header.revision,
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
