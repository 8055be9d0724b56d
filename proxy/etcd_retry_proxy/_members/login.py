"""The proxy's own calls, under its own identity. Its token never goes with a client's call."""

import asyncio
from collections.abc import Awaitable, Callable

from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.records import Problem
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Metadata, RpcError
from etcd_retry_proxy._core.timing import NEVER
from etcd_retry_proxy._members.links import was_answered
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._wire import etcd_pb2 as pb

Send = Callable[[methods.Method, bytes, Metadata], Awaitable[bytes]]


class Login:
    """Logs in as `--user` when, and only when, etcd asks for a token."""

    def __init__(self, members: Members, send: Send) -> None:
        self._members = members
        self._send = send
        self._token: Metadata = ()
        self._accepted = ""
        """The last password that worked."""
        self._refused_at = NEVER
        self._lock = asyncio.Lock()

    async def call(self, method: methods.Method, request: bytes, metadata: Metadata = ()) -> bytes:
        token = self._token
        try:
            return await self._send(method, request, metadata + token)
        except RpcError as error:
            message = error.failure.message
            # With no token, etcd may have taken us for our certificate's name.
            wants_token = message in outcomes.TOKEN_ERRORS or (
                message == outcomes.PERMISSION_DENIED and not token
            )
            if not (wants_token and await self._renew(token)):
                raise
        return await self._send(method, request, metadata + self._token)

    async def _renew(self, stale: Metadata) -> bool:
        settings, now = self._members.settings, self._members.loop.time
        if settings.password is None or settings.user is None:
            return False
        async with self._lock:
            if self._token != stale or now() - self._refused_at < settings.timing.login_retry:
                return self._token != stale
            if why := settings.password.read_again():
                self._members.emit(Problem("password not reloaded; keeping the last good one", why))
            # The file may have been changed before etcd was.
            for password in dict.fromkeys(
                filter(None, (settings.password.get_secret_value(), self._accepted))
            ):
                request = pb.AuthenticateRequest(name=settings.user, password=password).SerializeToString()
                try:
                    reply = await self._send(methods.AUTHENTICATE, request, (HAS_LEADER,))
                except RpcError as error:
                    self._token = ()
                    if not was_answered(error):
                        return False
                    self._members.emit(Problem("cannot log in as --user", error.failure.message))
                else:
                    self._token = (("token", pb.AuthenticateResponse.FromString(reply).token),)
                    self._accepted = password
                    return True
            self._refused_at = now()
            return False
