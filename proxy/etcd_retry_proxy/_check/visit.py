"""The questions that `check` asks one endpoint. None changes a key, a lease or the revision."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from google.protobuf.message import DecodeError, Message

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Code, Metadata, Origin, RpcError
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb

_AUTH_IS_OFF: Final = "etcdserver: authentication is not enabled"
_NOT_ETCD: Final = "it speaks gRPC, but not etcd's API; give the URL of etcd's --listen-client-urls"
_SAMPLE_KEYS: Final = 16


@dataclass(slots=True)
class Visit:
    """What an endpoint showed. Each error is empty if there was none, or if the question did not arise."""

    address: Address
    connect_error: str = ""
    login_error: str = ""
    status: pb.StatusResponse | None = None
    """None when etcd's auth hides it."""
    members: Sequence[pb.Member] = field(default_factory=list)
    read_error: str = ""
    may_read_data: bool = True
    """Whether a caller that has no token may."""
    may_move_leader: bool | None = None
    may_write_receipts: bool | None = None
    prefix_holds_other_keys: bool = False


class Visitor:
    def __init__(self, settings: Settings, address: Address, link: Link, timeout: float) -> None:
        self._settings = settings
        self._link = link
        self._timeout = timeout
        self._token: Metadata = ()
        self._visit = Visit(address)

    async def visit(self, data_prefix: str) -> Visit:
        visit = self._visit
        try:
            await self._link.connect(self._timeout)
            await self._log_in()
            await self._identify()
            if not (visit.status and visit.status.is_learner):
                await self._read(data_prefix)
        except RpcError as error:
            visit.connect_error = self._explain(error)
        except DecodeError:
            visit.connect_error = _NOT_ETCD
        finally:
            await self._link.close()
        return visit

    async def _log_in(self) -> None:
        user, password = self._settings.user, self._settings.password
        if user is None or password is None:
            return
        request = pb.AuthenticateRequest(name=user, password=password.get_secret_value())
        try:
            reply = await self._ask(methods.AUTHENTICATE, request, (HAS_LEADER,))
        except RpcError as error:
            # Any other failure will show again, where it can be told apart.
            if error.failure.code is Code.INVALID_ARGUMENT and error.failure.message != _AUTH_IS_OFF:
                self._visit.login_error = error.failure.message
        else:
            self._token = (("token", pb.AuthenticateResponse.FromString(reply).token),)

    async def _identify(self) -> None:
        if (status := await self._if_allowed(methods.STATUS, None, self._token)) is None:
            return
        self._visit.status = pb.StatusResponse.FromString(status)
        if not self._visit.status.is_learner:
            listed = await self._if_allowed(methods.MEMBER_LIST, None, self._token)
            self._visit.members = pb.MemberListResponse.FromString(listed or b"").members

    async def _read(self, data_prefix: str) -> None:
        visit = self._visit
        read = pb.RangeRequest(key=f"{data_prefix}health".encode(), count_only=True)
        try:
            visit.may_read_data = await self._if_allowed(methods.RANGE, read, (HAS_LEADER,)) is not None
            if self._settings.exactly_once:
                await self._try_receipts()
            if self._settings.move_leader:
                await self._try_moving()
        except RpcError as error:
            visit.read_error = self._explain(error)

    async def _try_moving(self) -> None:
        """etcd checks the right first. Then a leader that is its own heir does nothing, and others refuse."""
        visit = self._visit
        if visit.status is None:
            visit.may_move_leader = False
            return
        request = pb.MemberRequest(id=visit.status.header.member_id)
        try:
            visit.may_move_leader = (
                await self._if_allowed(methods.MOVE_LEADER, request, self._token) is not None
            )
        except RpcError as error:
            if error.failure.message != outcomes.NOT_LEADER:
                raise
            visit.may_move_leader = True

    async def _try_receipts(self) -> None:
        prefix = self._settings.receipt_prefix.encode()
        key = prefix + f"{secrets.token_hex(8)}/0".encode()
        # etcd checks the rights for both branches, and then takes the one that reads. The other is a delete,
        # since a put would count against the quota, and could raise the alarm on a full database.
        rehearsal = pb.TxnRequest(
            compare=[pb.Compare(key=key, target=pb.Compare.VERSION, result=pb.Compare.LESS, version=0)],
            success=[pb.Op(delete=pb.DeleteRangeRequest(key=key))],
            failure=[pb.Op(range=pb.RangeRequest(key=key))],
        )
        metadata = (HAS_LEADER, *self._token)
        rehearsed = await self._if_allowed(methods.TRANSACTION, rehearsal, metadata)
        self._visit.may_write_receipts = rehearsed is not None
        # The prefix ends in a slash, and "0" is the character after that.
        sample = pb.RangeRequest(key=prefix, range_end=prefix[:-1] + b"0", limit=_SAMPLE_KEYS)
        found = pb.RangeResponse.FromString(await self._if_allowed(methods.RANGE, sample, metadata) or b"")
        self._visit.prefix_holds_other_keys = any(not kv.lease for kv in found.kvs)

    async def _if_allowed(
        self, method: methods.Method, request: Message | None, metadata: Metadata
    ) -> bytes | None:
        try:
            return await self._ask(method, request, metadata)
        except RpcError as error:
            if error.failure.message in outcomes.RIGHTS_ERRORS:
                return None
            raise

    async def _ask(self, method: methods.Method, request: Message | None, metadata: Metadata) -> bytes:
        body = request.SerializeToString() if request else b""
        return await ask(self._link, method.path, body, metadata, self._timeout)

    def _explain(self, error: RpcError) -> str:
        failure = error.failure
        if failure.code is Code.DEADLINE_EXCEEDED:
            return f"it did not answer within {self._timeout:g} s; look at its log, its disk and its CPU"
        if failure.code is Code.UNIMPLEMENTED and failure.origin is Origin.ETCD:
            return _NOT_ETCD
        return failure.message
