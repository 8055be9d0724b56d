"""Which calls start now, which wait and which are refused, when they come faster than one core can work.

A *turn* is one pass over all that the transport has ready. Starting only so many calls in each keeps turns
short, and so keeps probes and streams moving. No cap on the calls in flight could do that: it cannot tell a
busy proxy from a slow etcd. Their count only slows the turns down, and never stops them.
"""

import math
from collections import defaultdict, deque
from enum import Enum, auto
from typing import Final, Generic, TypeVar

from etcd_retry_proxy._core.timing import Timing

_T = TypeVar("_T")

CALLS_PER_TURN: Final = 64
_MOST_CALLS_PER_TURN: Final = 512
MANY_IN_FLIGHT: Final = 2_048


class Start(Enum):
    NOW = auto()
    AS_THE_LAST = auto()
    """It spends the turn's allowance, so call `turn_ended`. A trickle of calls pays nothing for timing."""


class Admission(Generic[_T]):
    """Calls with similar timeouts share a lane, and the lanes take turns.

    So kube-apiserver's health reads, which allow 2 s, do not queue behind its requests, which allow 60.
    """

    def __init__(self, max_waiting: int, timing: Timing) -> None:
        self._timing = timing
        self._max_waiting = max_waiting
        self._lanes: dict[int, deque[tuple[_T, float]]] = defaultdict(deque)
        """Each call, with the time after which it is refused."""
        self._waiting = 0
        self._excess: list[_T] = []
        self._allowance = CALLS_PER_TURN
        """How many more calls may start. At 0, they wait until `turn_ended`."""
        self._refusing_since = self._refused_at = -math.inf

    def arrived(self, call: _T, deadline: float | None, now: float) -> Start | None:
        """None means that it waits, and comes out of a `turn_ended`."""
        if not self._allowance:
            self._wait(call, math.inf if deadline is None else deadline - now, now)
            return None
        self._allowance -= 1
        return Start.NOW if self._allowance else Start.AS_THE_LAST

    def _wait(self, call: _T, timeout: float, now: float) -> None:
        """Queue a call. If that is one too many, the last of the longest lane is refused at the turn's end.

        Refusals cost much less in a row than one by one among other work.
        """
        lane = self._lanes[int(min(max(timeout, 0), self._timing.patient)).bit_length()]
        full = self._waiting >= self._max_waiting
        if full and 2 * len(lane) >= self._waiting:
            self._excess.append(call)  # No other lane can be longer.
            return
        # Were calls started with no time left to finish, a long queue would leave no call answered.
        lane.append((call, now + max(timeout - self._timing.hopeless, timeout / 2)))
        if full:
            self._excess.append(max(self._lanes.values(), key=len).pop()[0])
        else:
            self._waiting += 1

    def pause_seconds(self, unanswered: int) -> float:
        """How long to put off the end of a turn whose allowance is spent.

        When etcd falls behind, more calls only make it slower, and there a health read cannot pass them.
        """
        return self._timing.turn_pause if unanswered - self._waiting >= MANY_IN_FLIGHT else 0.0

    def turn_ended(self, turn_seconds: float, now: float) -> tuple[list[_T], list[_T], bool]:
        """The waiting calls to start, those to refuse, and whether this turn's allowance is spent too."""
        # Busy watches make turns long. That is no overload by calls, which keep their share of the time.
        share = int(turn_seconds / self._timing.turn_per_call)
        self._allowance = min(max(share, CALLS_PER_TURN), _MOST_CALLS_PER_TURN)
        started = []
        refused, self._excess = self._excess, []
        while self._waiting and self._allowance:
            name = next(iter(self._lanes))
            lane = self._lanes.pop(name)
            if not lane:
                continue
            self._lanes[name] = lane
            call, refuse_after = lane.popleft()
            self._waiting -= 1
            if now > refuse_after:
                refused.append(call)
            else:
                started.append(call)
                self._allowance -= 1
        if refused:
            if now - self._refused_at > self._timing.shedding_calm:
                self._refusing_since = now
            self._refused_at = now
        return started, refused, not self._allowance

    def is_shedding(self, now: float) -> bool:
        """Whether calls have been refused for some seconds on end, and still are."""
        lasted = self._refused_at - self._refusing_since
        return now - self._refused_at <= self._timing.shedding_calm and lasted >= self._timing.shedding
