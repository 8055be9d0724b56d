"""Finds a member that accepts a stream's token, after one has refused it.

A simple token expires on each member apart, unless it is used there. And a member that lags does not know
yet of a login or a grant. Members are asked with a quorum read, and not by moving the stream to them: etcd
checks a token only when a watch is created, so a move would end watches that a direct stream keeps.
"""

from collections import deque
from collections.abc import Iterable
from typing import Final

from etcd_retry_proxy._core.cluster.member import Member, State
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Failure

_INVALID_TOKEN: Final = "etcdserver: invalid auth token"
RIGHTS_ERRORS: Final = frozenset((*outcomes.TOKEN_ERRORS, outcomes.PERMISSION_DENIED))


def is_about_rights(cancel_reason: str) -> bool:
    """A refusal gives the error in long form. Old releases say "permission denied" for a bad token."""
    return cancel_reason.rpartition("desc = ")[2] in RIGHTS_ERRORS


def knows_token(failure: Failure | None) -> bool:
    """Judge a quorum read. Other refusals come from the replicated state, so no member would differ."""
    return failure is None or (failure.message in RIGHTS_ERRORS and failure.message != _INVALID_TOKEN)


def is_usable(member: Member) -> bool:
    """A slow member that knows the token is better than a quick one that does not."""
    return member.state in (State.SERVING, State.SLOW)


class TokenSearch:
    """Asks the member that refused, which makes it catch up, and then each of the others in turn."""

    def __init__(self, refuser: Member, serving: Iterable[Member]) -> None:
        self._to_ask = deque([refuser, *(member for member in serving if member is not refuser)])
        self._silent: set[Member] = set()

    @property
    def asking(self) -> Member | None:
        """Whom to ask now. None if no member is left."""
        while self._to_ask and not is_usable(self._to_ask[0]):
            self._to_ask.popleft()
        return self._to_ask[0] if self._to_ask else None

    def accepted_by(self, failure: Failure | None) -> Member | None:
        """Take the answer of the member that was asked, and return that member if it knows the token."""
        member = self._to_ask.popleft()
        if knows_token(failure):
            return member if is_usable(member) else None
        if failure and failure.message != _INVALID_TOKEN and member not in self._silent:
            self._silent.add(member)
            self._to_ask.append(member)
        return None
