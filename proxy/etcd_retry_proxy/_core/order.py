"""Keeps a watch from "now" ahead of the writes that follow it.

On one connection, a create reaches the member before a later write does. Here the create waits for one
member while the write goes to another. So the first write after a create fixes the latest revision at which
that watch may start: the highest seen before the write was sent.

That write makes a quorum read first. Otherwise the limit could lie before writes that have not passed through
this proxy, and the watch would replay them. For the same reason a write fixes no limit for a watch that came
after it, since its read may be older than that watch.
"""

from dataclasses import dataclass
from typing import Final

_MAX_LIMITS: Final = 256
"""They pile up while no write can be sent. Later watches share the last, and may start a little early."""


@dataclass(slots=True)
class StartLimit:
    """Shared by the watches from "now" that were asked for between two writes."""

    uncreated: int = 0
    revision: int | None = None
    """None until a later write is sent."""

    @property
    def is_awaited(self) -> bool:
        return self.uncreated > 0 and self.revision is None

    def write_sent(self, seen_revision: int) -> None:
        if self.revision is None:
            self.revision = seen_revision

    def start_after(self, member_revision: int) -> int:
        """One of the watches was created at this revision. Returns the one after which it must start."""
        self.uncreated -= 1
        return member_revision if self.revision is None else min(member_revision, self.revision)


class WatchOrder:
    def __init__(self) -> None:
        self.limits: tuple[StartLimit, ...] = ()
        self._write_came = False

    def watch_asked(self) -> StartLimit:
        if self._write_came:
            self._forget_unawaited()
        if not self.limits or (self._write_came and len(self.limits) < _MAX_LIMITS):
            self.limits += (StartLimit(),)
            self._write_came = False
        self.limits[-1].uncreated += 1
        return self.limits[-1]

    def write_came(self) -> tuple[StartLimit, ...]:
        """Returns the limits that it must fix, unless another write is sent first."""
        self._write_came = True
        self._forget_unawaited()
        return self.limits

    def _forget_unawaited(self) -> None:
        self.limits = tuple(limit for limit in self.limits if limit.is_awaited)
