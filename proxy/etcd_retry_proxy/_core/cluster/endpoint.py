"""One address, and what is remembered of it from one connection to the next."""

from dataclasses import dataclass, field
from typing import Final

from etcd_retry_proxy._core.cluster.member import NEVER, Member, Report, State

_FIRST_PENALTY_SECONDS: Final = 5.0
_LONGEST_PENALTY_SECONDS: Final = 300.0
_RELAPSE_SECONDS: Final = 60.0


class Penalty:
    """Time for which an endpoint is avoided. It doubles at each relapse, so that nothing flaps with it."""

    def __init__(self) -> None:
        self.ends_at = NEVER
        self._seconds = 0.0
        self._warned_at = NEVER

    def lasts(self, now: float) -> bool:
        return now < self.ends_at

    def impose(self, now: float) -> None:
        """Begin it or, if it lasts, count it from now."""
        if not self.lasts(now):
            relapsed = now - self.ends_at < max(_RELAPSE_SECONDS, 2 * self._seconds)
            doubled = min(2 * self._seconds, _LONGEST_PENALTY_SECONDS)
            self._seconds = doubled if relapsed else _FIRST_PENALTY_SECONDS
        self.ends_at = now + self._seconds

    def warn(self, now: float) -> None:
        """For a fault that can happen to any member once. The second soon after is penalised."""
        if now - max(self._warned_at, self.ends_at) < _RELAPSE_SECONDS:
            self.impose(now)
        self._warned_at = now


@dataclass(eq=False, slots=True)
class Endpoint:
    url: str
    state_since: float
    state: State = State.PROBING
    member: Member | None = None
    """None while there is no connection."""
    last_report: Report | None = None
    """Of the member that was last connected here."""
    error: str = ""
    """Why there is no connection. Empty until the first try has ended."""
    diverged_id: int | None = None
    """The ID of the member that was last connected here, if it had diverged."""
    failed_attempts: int = 0
    slow: Penalty = field(default_factory=Penalty)
    """While it lasts, reads and watches go elsewhere."""
    path_in_doubt: bool = False
    """A connection has died in silence, and no large message has come through since."""
    unreachable: Penalty = field(default_factory=Penalty)
    """While it lasts, the endpoint is not dialled."""

    def enter(self, state: State, now: float) -> None:
        if state is not self.state:
            self.state, self.state_since = state, now
