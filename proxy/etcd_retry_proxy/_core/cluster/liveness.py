"""Whether one member answers, and whether it has a quorum."""

from enum import Enum, StrEnum, auto
from typing import Final

from etcd_retry_proxy._core.timing import NEVER, Timing

_STALL_RATIO: Final = 4


class Probe(StrEnum):
    """Status says who leads, and a linearizable read proves that the member can serve. Both are needed."""

    STATUS = auto()
    READ = auto()


class Health(Enum):
    STALLED = auto()
    """It leaves a probe unanswered while another member answers."""
    NO_LEADER = auto()
    UNPROVEN = auto()
    """It has passed no read since it connected, or since its last bad sign."""
    PASSING = auto()


class Liveness:
    def __init__(self, timing: Timing, *, has_leader: bool) -> None:
        self._timing = timing
        self._has_leader = has_leader
        self._read_refused = False
        self._stalled = False
        self._probe_again_from = NEVER
        self._confirm_from = self._removal_at = NEVER
        self.asked_at: dict[Probe, float] = {}
        """When each unanswered probe was sent."""
        self.status_sent_at = NEVER
        self.read_sent_at = NEVER
        """When the latest answered Status, and the latest passed read, were sent."""
        self.passing_since: float | None = None
        """The start of an unbroken run of quick, passed reads."""
        self.leaderless_at = NEVER
        """When its Status last named no leader."""
        self.replaced = False
        """It led, and has passed no read since another took over without its knowledge."""
        self.calls_link_silent = False
        """The connection for calls keeps a cheap question waiting."""

    # Events

    def asked(self, probe: Probe, now: float) -> None:
        self.asked_at[probe] = now

    def status_answered(self, *, has_leader: bool, now: float) -> None:
        self.status_sent_at, self._has_leader = self.asked_at.pop(Probe.STATUS), has_leader
        if not has_leader:
            self.passing_since, self.leaderless_at = None, now

    def read_passed(self, *, others_serve: bool, now: float) -> None:
        self.read_sent_at = self.asked_at.pop(Probe.READ)
        self._read_refused = self.replaced = False
        quick = now - self.read_sent_at < self._timing.stall
        if self.passing_since is None or not quick:
            self.passing_since = now
        self._stalled &= others_serve and not quick

    def read_failed(self, *, by_new_leader: bool) -> None:
        """A new leader fails the reads that were waiting, which says nothing against the member."""
        del self.asked_at[Probe.READ]
        self._read_refused, self.passing_since = not by_new_leader, None

    def overtaken(self, probe: Probe, *, took: float, usual: float, now: float) -> None:
        """Another member has just answered this probe in `took` seconds, and lately needed up to `usual`.

        Judging by another member, not by a timer, means that a busy cluster or a busy proxy ejects nobody.
        """
        waited = self.waited(probe, now)
        self._stalled |= waited - took >= self._timing.stall and waited >= _STALL_RATIO * max(took, usual)

    def lost_the_lead_unawares(self, now: float) -> None:
        """If it has passed no read for a while either, it is cut off or frozen: there is no need to wait."""
        if now - self.read_sent_at >= self._timing.stall:
            self.replaced = True
            self._stalled |= self.verdict is Health.PASSING

    def surprised_a_call(self, now: float) -> None:
        """A call found it other than we thought. It gets no more until both probes are back."""
        self._probe_again_from = now

    def may_have_lost_quorum(self, since: float) -> None:
        self._confirm_from = max(self._confirm_from, since)

    def may_be_removed(self, at: float) -> None:
        """A MemberRemove is about to go out, or has just ended. `NEVER` says that etcd refused it."""
        self._removal_at = at

    def calls_link_changed(self, *, silent: bool) -> None:
        self.calls_link_silent = silent

    # Verdicts

    @property
    def verdict(self) -> Health:
        if self._stalled:
            return Health.STALLED
        if self._read_refused or not self._has_leader:
            return Health.NO_LEADER
        return Health.UNPROVEN if self.passing_since is None else Health.PASSING

    @property
    def awaits_probes(self) -> bool:
        return min(self.status_sent_at, self.read_sent_at) < self._probe_again_from

    def answers_status(self, within: float, now: float) -> bool:
        return self.waited(Probe.STATUS, now) < within and self.status_sent_at >= self._probe_again_from

    def is_confirmed(self, overdue: float, now: float) -> bool:
        """Whether nothing suggests that a write sent to it now would end as unknown."""
        return (
            self.read_sent_at > self._confirm_from
            and self.waited(Probe.READ, now) < overdue
            and not self.calls_link_silent
        )

    def is_spared(self, now: float) -> bool:
        """Whether to send it no Status: etcd panics in one once it has applied its own removal.

        It is never spared for long, or a caller who keeps asking would hide that it has come to lead.
        """
        removal = self._timing.removal
        return now - self._removal_at < removal and now - self.status_sent_at < 2 * removal

    def is_steady(self, now: float) -> bool:
        return self.passing_for(now) >= self._timing.steady

    def passing_for(self, now: float) -> float:
        return NEVER if self.passing_since is None else now - self.passing_since

    def waited(self, probe: Probe, now: float) -> float:
        return now - self.asked_at.get(probe, now)

    def longest_wait(self, now: float) -> float:
        return now - min(self.asked_at.values(), default=now)
