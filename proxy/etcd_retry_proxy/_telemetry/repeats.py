"""Keeps a line that comes again and again from flooding the log."""

import time
from collections import Counter
from typing import Final

REPEAT_SECONDS: Final = 5.0
_MAX_REMEMBERED: Final = 1000


class Repeats:
    def __init__(self) -> None:
        self._last_logged: dict[object, float] = {}
        self._suppressed: Counter[object] = Counter()

    def let_pass(self, kind: object, every: float = REPEAT_SECONDS) -> dict[str, int] | None:
        """None if a line of this kind must be left out. Otherwise the field that counts those that were."""
        now = time.monotonic()
        if kind in self._last_logged and now - self._last_logged[kind] < every:
            self._suppressed[kind] += 1
            return None
        if len(self._last_logged) >= _MAX_REMEMBERED:
            self._last_logged.clear()
            self._suppressed.clear()
        self._last_logged[kind] = now
        suppressed = self._suppressed.pop(kind, 0)
        return {"suppressed": suppressed} if suppressed else {}
