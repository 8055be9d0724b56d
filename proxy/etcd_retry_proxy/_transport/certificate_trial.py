"""Trying new TLS files on the members, before any connection depends on them."""

import asyncio
import time
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Final, NamedTuple

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Origin, RpcError
from etcd_retry_proxy._ports import Link, Pem
from etcd_retry_proxy._wire import etcd_pb2 as pb

_TIMEOUT_SECONDS: Final = 2.0
# Each refusal costs a line in etcd's log.
_AFTER_REFUSAL_SECONDS: Final = 5.0
# Serializable, so that a renewal needs no leader. It is the key that kube-apiserver's own health check reads.
_READ: Final = pb.RangeRequest(key=b"/registry/health", serializable=True, count_only=True)


class _Reached(IntEnum):
    NOTHING = 0
    ETCD = 1
    DATA = 2


class _Result(NamedTuple):
    reached: _Reached
    why_not_further: str = ""


class CertificateTrial:
    """New files pass if some member takes them, and the members take them no worse than the old ones.

    So a member that is down does not hold a renewal back, and a CA that is replaced one member at a time is
    followed when most have the new one.
    """

    def __init__(
        self, members: Callable[[], Iterable[Address]], dial: Callable[[Address, Pem], Link]
    ) -> None:
        self._members = members
        self._dial = dial
        self._refused: dict[tuple[Pem, Pem], tuple[float, str]] = {}

    async def __call__(self, old: Pem, new: Pem) -> str:
        now = time.monotonic()
        self._refused = {pems: entry for pems, entry in self._refused.items() if entry[0] > now}
        if refusal := self._refused.get((old, new)):
            return refusal[1]
        members = [member for member in self._members() if member.scheme == "https"]
        after = await asyncio.gather(*(self._try(member, new) for member in members))
        if all(result.reached is _Reached.DATA for result in after):
            return ""
        before = await asyncio.gather(*(self._try(member, old) for member in members))
        for level in (_Reached.ETCD, _Reached.DATA):
            gains = [(a.reached >= level) - (b.reached >= level) for b, a in zip(before, after, strict=True)]
            if sum(gains) < 0:
                worse = gains.index(-1)
                why = f"it fails on {members[worse]}, where the old one works: {after[worse].why_not_further}"
                self._refused[old, new] = now + _AFTER_REFUSAL_SECONDS, why
                return why
        if not any(result.reached for result in after):
            return "no member can be reached with it, nor with the old one; it is tried again until one can"
        return ""

    async def _try(self, member: Address, pem: Pem) -> _Result:
        link = self._dial(member, pem)
        try:
            await link.connect(_TIMEOUT_SECONDS)
            await ask(link, methods.RANGE.path, _READ.SerializeToString(), (), _TIMEOUT_SECONDS)
        except RpcError as error:
            failure = error.failure
            if failure.message in outcomes.RIGHTS_ERRORS:
                return _Result(_Reached.ETCD, "etcd's auth denies its common name the right to read")
            return _Result(
                _Reached.ETCD if failure.origin is Origin.ETCD else _Reached.NOTHING, failure.message
            )
        finally:
            await link.close()
        return _Result(_Reached.DATA)
