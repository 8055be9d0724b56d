"""How long a call may wait for a usable member."""

import math
from typing import Final

from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry.outcomes import CALLER_GAVE_UP, DEADLINE_PASSED, NO_MEMBER
from etcd_retry_proxy._core.rpc import Caller, Failure

DEADLINE_SLACK_SECONDS: Final = 0.05
"""Lets the caller's own timer fire first, so that it sees what a direct call would show it."""
# A caller whose deadline passes cancels its call, a moment before our copy of the deadline does.
_TIMER_ERROR_SECONDS: Final = 0.05
_INQUIRY_SECONDS: Final = 1.0
TRANSFER_SECONDS: Final = 10.0
"""How long a member that was given up may send nothing of a transfer that nobody else can take over."""
REPLACEABLE_TRANSFER_SECONDS: Final = 0.5
"""The same for the reply to a read, when its client would get another member by asking again."""


def last_moment(caller: Caller) -> float | None:
    """The deadline of whatever is done for this caller."""
    return None if caller.deadline is None else caller.deadline + DEADLINE_SLACK_SECONDS


def limit_of(caller: Caller, arrived_at: float, retry_window: float) -> tuple[float, Failure]:
    """When to stop waiting, and with what error. The retry window runs from the call's arrival."""
    deadline = last_moment(caller) or math.inf
    bounded = retry_window and (caller.deadline is None or HAS_LEADER in caller.metadata)
    if bounded and arrived_at + retry_window < deadline:
        return arrived_at + retry_window, NO_MEMBER
    return deadline, DEADLINE_PASSED


def inquiry_limit(caller: Caller, arrived_at: float, retry_window: float, now: float) -> float:
    """When to stop asking what became of a write. One that fell into doubt late still gets a moment."""
    limit, _ = limit_of(caller, arrived_at, retry_window)
    return min(max(limit, now + _INQUIRY_SECONDS), last_moment(caller) or math.inf)


def has_given_up(caller: Caller, now: float) -> bool:
    return caller.deadline is not None and now >= caller.deadline


def why_cancelled(caller: Caller, now: float) -> Failure:
    return DEADLINE_PASSED if has_given_up(caller, now + _TIMER_ERROR_SECONDS) else CALLER_GAVE_UP
