"""/version, /health, /livez and /readyz, in etcd's shapes. They describe what a client of the proxy gets."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, Protocol
from urllib.parse import parse_qs

from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Caller, RpcError
from etcd_retry_proxy._core.versions import parse_version
from etcd_retry_proxy._gateway import api_pb2 as api
from etcd_retry_proxy._gateway import calls
from etcd_retry_proxy._gateway.answers import TEXT, Answer, dump, text
from etcd_retry_proxy._gateway.parsing import Head
from etcd_retry_proxy._ports import Service

_CHECK_SECONDS: Final = 2.0
# The alarms are extra, and a probe with the kubelet's default timeout of 1 s must not fail for want of them.
_ALARM_SECONDS: Final = 0.5
_ALARM: Final = re.compile(r"alarm:\s*(\w+)")
_ANY_KEY: Final = api.RangeRequest(key=b"health", serializable=True, count_only=True).SerializeToString()

Query = dict[str, list[str]]


class ReportingService(Service, Protocol):
    @property
    def not_ready(self) -> str | None:
        """Why calls that need a leader cannot be served now, if so."""

    def version(self) -> str:
        """The lowest version among the members. Empty while none is known."""


class _Checks:
    """Each check returns what is wrong, or None."""

    def __init__(self, service: ReportingService, trusted: bool) -> None:
        self._service, self._trusted = service, trusted

    async def linearizable_read(self) -> str | None:
        return self._service.not_ready or None

    async def serializable_read(self) -> str | None:
        if not self._service.not_ready:
            return None
        try:
            await self._call(methods.RANGE, _ANY_KEY, _CHECK_SECONDS)
        except RpcError as error:
            # A member that refuses us as a user is there to serve those who log in.
            return None if error.failure.message in outcomes.RIGHTS_ERRORS else error.failure.message
        return None

    async def data_corruption(self) -> str | None:
        return "alarm activated: CORRUPT" if "CORRUPT" in await self.alarms() else None

    async def non_learner(self) -> str | None:
        return None  # The proxy gives a learner no call.

    async def alarms(self) -> list[str]:
        """As far as a member will tell. Status lists them without going through raft."""
        if self._service.not_ready:
            return []
        try:
            status = await self.status(_ALARM_SECONDS)
        except RpcError:
            return []
        return _ALARM.findall(" ".join(status.errors))

    async def status(self, timeout: float | None) -> api.StatusReply:
        return api.StatusReply.FromString(await self._call(methods.STATUS, b"", timeout))

    async def versions(self) -> api.StatusReply:
        """Raises `RpcError`. Just after a start, this waits for a member as any call does."""
        if not (lowest := self._service.version()):
            return await self.status(None)
        status = api.StatusReply()
        if not self._service.not_ready:
            with contextlib.suppress(RpcError):
                status = await self.status(_ALARM_SECONDS)
        status.version = lowest
        return status

    async def _call(self, method: methods.Method, request: bytes, timeout: float | None) -> bytes:
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        return await calls.unary(self._service, method.path, Caller((), deadline, self._trusted), request)


async def _version(checks: _Checks, query: Query) -> Answer:
    try:
        status = await checks.versions()
    except RpcError as error:
        cause = error.failure.message
        advice = "; give the proxy --user or --cert" if cause in outcomes.RIGHTS_ERRORS else ""
        return text(503, f"etcd-retry-proxy: no member has told its version: {cause}{advice}")
    release_line = cluster_line = parse_version(status.version)[:2]
    if status.downgradeInfo.enabled:
        # The cluster goes back first, while every member still runs the newer program.
        cluster_line = min(
            release_line, parse_version(status.downgradeInfo.targetVersion)[:2] or release_line
        )
    first_release = ".".join(map(str, (*cluster_line, 0)))
    versions = {"etcdserver": status.version, "etcdcluster": first_release}
    if release_line >= (3, 6):
        versions["storage"] = status.storageVersion or first_release
    return Answer(200, dump(versions))


async def _health(checks: _Checks, query: Query) -> Answer:
    reason = ""
    if alarms := [alarm for alarm in await checks.alarms() if alarm not in query.get("exclude", ())]:
        reason = f"ALARM {alarms[0]}"
    elif query.get("serializable", [""])[0] == "true":
        if problem := await checks.serializable_read():
            reason = f"RANGE ERROR:{problem}"
    else:
        reason = await checks.linearizable_read() or ""
    body = dump({"health": "false" if reason else "true", "reason": reason})
    return text(503, body.decode()) if reason else Answer(200, body, TEXT)


async def _report(names: list[str], checks: _Checks, query: Query) -> Answer:
    problems = {name: await getattr(checks, name)() for name in names if name not in query.get("exclude", ())}
    lines = "".join(
        f"[-]{name} failed: {problem}\n" if problem else f"[+]{name} ok\n"
        for name, problem in problems.items()
    )
    if any(problems.values()):
        return text(503, lines)
    return text(200, f"{lines}ok" if "verbose" in query else "ok")


_PAGES: Final[dict[str, Callable[[_Checks, Query], Awaitable[Answer]]]] = {
    "/version": _version,
    "/health": _health,
}
for _path, _names in {
    "/livez": ["serializable_read"],
    "/readyz": ["data_corruption", "serializable_read", "linearizable_read", "non_learner"],
}.items():
    _PAGES[_path] = partial(_report, _names)
    _PAGES.update({f"{_path}/{name}": partial(_report, [name]) for name in _names})


async def answer(service: ReportingService, head: Head, trusted: bool) -> Answer:
    if (page := _PAGES.get(head.path)) is None:
        return text(404, "404 page not found")
    if head.method != "GET":
        return text(405, "Method Not Allowed", ("Allow", "GET"))
    return await page(_Checks(service, trusted), parse_qs(head.query, keep_blank_values=True))
