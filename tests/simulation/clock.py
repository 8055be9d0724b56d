"""An event loop whose clock jumps to the next timer."""

import asyncio
import selectors

# Time passes on every turn, as it does on a real clock. With a clock that stands still between timers, code
# that wakes a rounding error early and sleeps again for the rest would spin for ever.
_TURN_SECONDS = 1e-6


class _Jumping(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("deadlock: every task waits, and no timer is set")
        self.now += timeout + _TURN_SECONDS
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Jumping()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now
