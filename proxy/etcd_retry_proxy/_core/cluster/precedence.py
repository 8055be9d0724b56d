"""The one table that turns a member's verdicts into its state, and the rule for ejecting it."""

from collections.abc import Callable
from typing import Final, NamedTuple

from etcd_retry_proxy._core.cluster.history import Belonging
from etcd_retry_proxy._core.cluster.liveness import Health
from etcd_retry_proxy._core.cluster.member import Standing
from etcd_retry_proxy._core.cluster.report import State


class Verdicts(NamedTuple):
    history: Belonging
    liveness: Health
    is_learner: bool
    is_drained: bool
    is_slow: bool


# The first row that holds gives the state.
_PRECEDENCE: Final[tuple[tuple[State, Callable[[Verdicts], bool]], ...]] = (
    (State.FOREIGN, lambda it: it.history is Belonging.FOREIGN),
    (State.LEARNER, lambda it: it.is_learner),
    (State.SPLIT, lambda it: it.history is Belonging.SPLIT),
    (State.DIVERGED, lambda it: it.history is Belonging.DIVERGED),
    (State.REMOVED, lambda it: it.history is Belonging.REMOVED),
    (State.STALLED, lambda it: it.liveness is Health.STALLED),
    (State.NO_LEADER, lambda it: it.liveness is Health.NO_LEADER),
    (State.PROBING, lambda it: it.liveness is Health.UNPROVEN or it.history is Belonging.UNDECIDED),
    (State.DRAINED, lambda it: it.is_drained),
    (State.SLOW, lambda it: it.is_slow),
    (State.SERVING, lambda it: True),
)

USABLE: Final = (State.SERVING, State.SLOW, State.DRAINED)
"""It can take any call. They are in order of preference."""
RECOVERING: Final = (State.NO_LEADER, State.PROBING)
"""Every member goes through these in an election. Any other state that is not usable ejects it at once."""


def state_of(verdicts: Verdicts) -> State:
    return next(state for state, holds in _PRECEDENCE if holds(verdicts))


def standing_after(before: Standing, verdicts: Verdicts, *, left_behind: bool, now: float) -> Standing:
    """`left_behind` says that the cluster has gone on without it, so a recovering member is ejected too."""
    state, is_ours = state_of(verdicts), verdicts.history is Belonging.OURS
    if state in USABLE:
        return Standing(state, is_ours, usable_at=now)
    ejects = before.ejected_at is None and (left_behind or state not in RECOVERING)
    return Standing(state, is_ours, before.usable_at, now if ejects else before.ejected_at)
