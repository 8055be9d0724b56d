"""How long a call may wait for a usable member."""

import math
from typing import Final

from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry.outcomes import CALLER_GAVE_UP, DEADLINE_PASSED, NO_MEMBER
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._core.timing import Timing


class Patience:
    def __init__(self, retry_window: float, timing: Timing) -> None:
        self.retry_window: Final = retry_window or math.inf
        self._timing = timing

    def last_moment(self, caller: Caller) -> float | None:
        """The deadline of whatever is done for this caller."""
        return None if caller.deadline is None else caller.deadline + self._timing.deadline_slack

    def limit_of(self, caller: Caller, arrived_at: float) -> tuple[float, Failure]:
        """When to stop waiting, and with what error. The retry window runs from the call's arrival."""
        deadline = self.last_moment(caller) or math.inf
        bounded = caller.deadline is None or HAS_LEADER in caller.metadata
        if bounded and arrived_at + self.retry_window < deadline:
            return arrived_at + self.retry_window, NO_MEMBER
        return deadline, DEADLINE_PASSED

    def inquiry_limit(self, caller: Caller, arrived_at: float, now: float) -> float:
        """When to stop asking what became of a write."""
        limit, _ = self.limit_of(caller, arrived_at)
        return min(max(limit, now + self._timing.inquiry), self.last_moment(caller) or math.inf)

    def why_cancelled(self, caller: Caller, now: float) -> Failure:
        return DEADLINE_PASSED if has_given_up(caller, now + self._timing.early_cancel) else CALLER_GAVE_UP


def has_given_up(caller: Caller, now: float) -> bool:
    return caller.deadline is not None and now >= caller.deadline
