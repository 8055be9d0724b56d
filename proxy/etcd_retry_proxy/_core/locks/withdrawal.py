"""Takes a key out of the line, after the call that claimed it has ended without winning.

Any later call through a proxy writes the key, which makes this delete miss. A direct Lock and clientv3's
Mutex take over their lease's key without writing it, so nothing shows that they have won with it. Therefore a
key is deleted wherever it stands only when a member would do that: if its call has waited behind another
key, and for as long as the member would go on trying. Otherwise it is deleted only while another key stands
ahead of it, when nobody can hold it.
"""

from dataclasses import replace
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.locks import line
from etcd_retry_proxy._core.locks.line import Line, Sight
from etcd_retry_proxy._core.locks.recipe import Done, Pause, Recipe, Step, is_retryable, leaves_doubt
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._core.timing import NEVER
from etcd_retry_proxy._wire import etcd_pb2 as pb

IN_DOUBT: Final = "the outcome of its write is unknown"
MAY_BE_HELD: Final = "it stands first, and another call with the same lease may hold the lock"


class _Awaits(Enum):
    CLAIM = auto()
    SIGHT = auto()
    DELETION = auto()


class Withdrawal(Recipe):
    def __init__(
        self,
        of: Line,
        key: bytes,
        caller: Caller,
        *,
        claim: int = 0,
        is_claiming: bool = False,
        prompt_until: float = NEVER,
        otherwise: str = "",
    ) -> None:
        """With `is_claiming`, the write of a claim is still open, and its answer comes here.

        `otherwise` is the problem to report if there is no claim to withdraw.
        """
        self._line, self._key, self._claim, self._caller = of, key, claim, caller
        self._otherwise = otherwise
        self._prompt_until = prompt_until
        self._awaits = _Awaits.CLAIM if is_claiming else _Awaits.DELETION

    def begin(self, now: float) -> list[Step]:
        return [] if self._awaits is _Awaits.CLAIM else self._try(now)

    def answered(self, reply: bytes, now: float) -> list[Step]:
        if self._awaits is _Awaits.SIGHT:
            return self._saw(Sight.of(reply))
        parsed = pb.TxnResponse.FromString(reply)
        if self._awaits is _Awaits.CLAIM:
            self._claim = parsed.header.revision if parsed.succeeded else self._claim
            return self._try(now)
        # While it is prompt, the claim is the only condition. Later the key ahead may be what has gone.
        return [Done()] if parsed.succeeded or now < self._prompt_until else self._try(now)

    def failed(self, failure: Failure, now: float) -> list[Step]:
        if self._awaits is _Awaits.CLAIM:
            # A key that could be found now may be a later call's.
            self._otherwise = IN_DOUBT if leaves_doubt(failure) else self._otherwise
            return self._try(now)
        return [Pause()] if is_retryable(failure) else [Done(failure.message)]

    def woke(self, now: float) -> list[Step]:
        return self._try(now)

    def history_changed(self, now: float) -> list[Step]:
        return [Done("etcd was restored")]

    def _try(self, now: float) -> list[Step]:
        if not self._claim:
            return [Done(self._otherwise)]
        if now < self._prompt_until:
            self._awaits = _Awaits.DELETION
            return [line.delete(self._key, self._claim, replace(self._caller, deadline=self._prompt_until))]
        self._awaits = _Awaits.SIGHT
        return [self._line.look(self._key, 0, self._caller)]

    def _saw(self, sight: Sight) -> list[Step]:
        if sight.own is None or sight.own.mod_revision != self._claim:
            return [Done()]
        if sight.ahead is None:
            return [Done(MAY_BE_HELD)]
        self._awaits = _Awaits.DELETION
        return [line.delete(self._key, self._claim, self._caller, behind=sight.ahead)]
