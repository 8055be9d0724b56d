"""Which calls start now, which wait and which are refused, when they come faster than one core can work.

A *turn* is one pass over all that the transport has ready. Starting only a few calls in each keeps turns
short, and so keeps probes and streams moving. No count of calls in flight could do that: it cannot tell a
busy proxy from a slow etcd.
"""

import math
from collections import defaultdict, deque
from typing import Final, Generic, TypeVar

Call = TypeVar("Call")

CALLS_PER_TURN: Final = 64
# A stream passes a message in two turns, however long they are, and each write can bring it one.
_TURNS_PER_MESSAGE: Final = 2
# Few enough that a rush is noticed at once. With 1, each call of a trickle would have to time a turn.
_CALLS_BESIDE_STREAMS: Final = 4
_PATIENT_SECONDS: Final = 64.0
_HOPELESS_SECONDS: Final = 0.25


class Admission(Generic[Call]):
    """Calls with similar timeouts share a lane, and the lanes take turns.

    So kube-apiserver's health reads, which allow 2 s, do not queue behind its requests, which allow 60.
    """

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._lanes: dict[int, deque[tuple[Call, float]]] = defaultdict(deque)
        """Each call, with the time after which it is refused."""
        self.waiting = 0
        self._excess: list[Call] = []
        self._allowance = CALLS_PER_TURN
        self._turn = 0
        self._started_in = 0
        self._streamed_in = -math.inf

    @property
    def spent(self) -> bool:
        """Whether no call may start until `turn_ended`."""
        return not self._allowance

    def start(self) -> None:
        self._allowance -= 1
        self._started_in = self._turn

    def wait(self, call: Call, timeout: float | None, now: float) -> None:
        """Queue a call. If that is one too many, the last of the longest lane is refused at the turn's end.

        Refusals cost much less in a row than one by one among other work.
        """
        timeout = math.inf if timeout is None else timeout
        lane = self._lanes[int(min(timeout, _PATIENT_SECONDS)).bit_length()]
        full = self.waiting >= self._max_waiting
        if full and 2 * len(lane) >= self.waiting:
            self._excess.append(call)  # No other lane can be longer.
            return
        # Were calls started with no time left to finish, a long queue would leave no call answered.
        lane.append((call, now + max(timeout - _HOPELESS_SECONDS, timeout / 2)))
        if full:
            self._excess.append(max(self._lanes.values(), key=len).pop()[0])
        else:
            self.waiting += 1

    def streamed(self) -> None:
        """A stream has passed a message, and may have more."""
        self._streamed_in = self._turn

    def turn_ended(self, now: float) -> tuple[list[Call], list[Call]]:
        """The waiting calls to start, and those to refuse."""
        if self._turn - self._streamed_in >= _TURNS_PER_MESSAGE:
            self._allowance = CALLS_PER_TURN
        elif self.waiting:
            # Fewer calls than messages, or a watch would fall further and further behind the writes.
            self._allowance = int(self._turn - self._started_in >= _TURNS_PER_MESSAGE)
        else:
            self._allowance = _CALLS_BESIDE_STREAMS
        self._turn += 1

        started = []
        refused, self._excess = self._excess, []
        while self.waiting and self._allowance:
            name = next(iter(self._lanes))
            lane = self._lanes.pop(name)
            if not lane:
                continue
            self._lanes[name] = lane
            call, refuse_after = lane.popleft()
            self.waiting -= 1
            if now > refuse_after:
                refused.append(call)
            else:
                started.append(call)
                self.start()
        return started, refused
