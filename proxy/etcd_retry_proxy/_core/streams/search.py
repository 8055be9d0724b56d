"""Finds a member that would take a stream, by asking each with a read.

A simple token expires on each member apart, and compaction removes the revisions that a resume needs. An open
watch is past both checks, so moving it on trial would end watches that a direct stream keeps.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Final

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Failure

# Any other refusal of a quorum read comes from the replicated state, so no member would differ.
_TOKEN_IS_KNOWN: Final = outcomes.RIGHTS_ERRORS - {outcomes.INVALID_TOKEN}


class Search:
    """With no `trial`, it asks for the token alone, by a quorum read: a member that lags must catch up."""

    def __init__(
        self, first: Member, others: Iterable[Member], is_fit: Callable[[Member], bool], trial: bytes = b""
    ) -> None:
        self.trial = trial
        self._to_ask = deque([first, *(member for member in others if member is not first)])
        self._is_fit = is_fit
        self._asked_again: set[Member] = set()

    def next_member(self) -> Member | None:
        while self._to_ask and not self._is_fit(self._to_ask[0]):
            self._to_ask.popleft()
        return self._to_ask[0] if self._to_ask else None

    def answered(self, failure: Failure | None) -> Member | None:
        """Returns the member that was asked, if it would take the stream."""
        member = self._to_ask.popleft()
        harmless = {outcomes.FUTURE_REVISION} if self.trial else _TOKEN_IS_KNOWN
        if failure is None or failure.message in harmless:
            return member if self._is_fit(member) else None
        if outcomes.verdict_of(failure).retryable and member not in self._asked_again:
            self._asked_again.add(member)
            self._to_ask.append(member)
        return None
