"""Whether another history may take the place of the served one. Every change passes these guards.

Following the wrong one loses acknowledged writes, or tells Kubernetes that everything was deleted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.timing import Timing


class Refusal(Enum):
    TIE = auto()
    PINNED = auto()
    EMPTY = auto()
    WAS_EMPTY = auto()
    LEFT = auto()
    BLIND = auto()
    SEEN_BESIDE = auto()
    ONE_OF_SEVERAL = auto()
    OLD_ANSWERS = auto()
    TOO_SOON = auto()
    OUTVOTED = auto()
    """Of a provisional choice, against an empty majority. Either may be the mistake, so neither is served."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """What is known of a group of members that have a quorum, agree with each other, and are not served."""

    share: float
    """Its share of the voters."""
    rivals: int
    """How many other such groups there are."""
    seconds: float
    """How long it has been known."""
    nothing_served: bool
    breaks_pin: bool
    is_empty: bool | None
    """It holds nothing but receipts, though the served history was written to. None until it is asked."""
    was_empty: bool
    was_left: bool
    was_seen_beside: bool
    """It had a quorum while the served history had one, so it is no restore of it."""
    is_blind: bool
    """It has the served cluster ID, and etcd's auth hides the member lists that tell two sides apart."""
    has_our_members: bool
    """It has the served member list. Two quorums of one list overlap, so there is no second cluster."""
    old_is_provisional: bool
    old_may_answer: bool
    """A member of the served history is connected, or some endpoint is still on its first dial."""
    old_answers: bool
    old_quorum_seconds: float
    """How long ago the served history last had a quorum."""

    @property
    def is_majority(self) -> bool:
        return self.share > 0.5

    @property
    def overrules(self) -> bool:
        return self.is_majority and self.old_is_provisional


def _must_wait(claim: Claim, timing: Timing) -> bool:
    if claim.is_empty is None:
        return True
    if not claim.is_majority:
        return claim.seconds < timing.silence or claim.old_quorum_seconds < timing.disaster
    # The old members get time to show that they live on, which makes this one `SEEN_BESIDE`.
    may_live_on = claim.old_may_answer and not (claim.has_our_members or claim.overrules)
    return may_live_on and claim.seconds < timing.silence


_GUARDS: Final[tuple[tuple[Refusal, Callable[[Claim, Timing], bool]], ...]] = (
    (Refusal.TIE, lambda claim, _: claim.nothing_served),
    (Refusal.PINNED, lambda claim, _: claim.breaks_pin),
    (Refusal.EMPTY, lambda claim, _: bool(claim.is_empty)),
    (Refusal.WAS_EMPTY, lambda claim, _: claim.was_empty),
    (Refusal.LEFT, lambda claim, _: claim.was_left),
    # When every voter has it, no other side can be left over.
    (Refusal.BLIND, lambda claim, _: claim.is_blind and claim.share < 1),
    (Refusal.SEEN_BESIDE, lambda claim, _: claim.was_seen_beside and not claim.overrules),
    (Refusal.ONE_OF_SEVERAL, lambda claim, _: claim.rivals > 0 and not claim.is_majority),
    (Refusal.OLD_ANSWERS, lambda claim, _: claim.old_answers and not claim.is_majority),
    (Refusal.TOO_SOON, _must_wait),
)


def refusal_of(claim: Claim, timing: Timing) -> Refusal | None:
    """The first guard that it fails."""
    return next((refusal for refusal, fails in _GUARDS if fails(claim, timing)), None)


def side_of(member: Member, others: Sequence[Member]) -> list[Member]:
    """Those of `others` that hold the same history as it does, as far as anything shows."""
    ours = member.report.roster

    def is_with_it(other: Member) -> bool:
        theirs = other.report.roster
        return (
            other.report.cluster_id == member.report.cluster_id
            and not (ours and theirs and (ours.splits_from(theirs) or theirs.splits_from(ours)))
            and not member.revisions.disputes(other.revisions)
        )

    return [other for other in others if is_with_it(other)]


def sides(members: Sequence[Member]) -> list[list[Member]]:
    found, rest = [], list(members)
    while rest:
        found.append(side_of(rest[0], rest))
        rest = [member for member in rest if member not in found[-1]]
    return found
