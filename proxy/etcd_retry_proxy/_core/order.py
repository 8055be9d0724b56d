"""Keeps a watch from "now" ahead of the writes that follow it.

On one connection, a create reaches the member before a later write does. Here the create waits for one
member while the write goes to another. So the first write after a create fixes the latest revision at which
that watch may start: the highest seen before the write was sent.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class StartLimit:
    """Shared by the watches from "now" that were asked for between two writes."""

    uncreated: int = 0
    """While any is, the write makes a quorum read first. Otherwise the limit could lie before writes that
    have not passed through this proxy, and the watch would replay them."""
    revision: int | None = None
    """None until the write is sent."""

    def start_after(self, member_revision: int) -> int:
        """One of the watches was created at this revision. Returns the one after which it must start."""
        self.uncreated -= 1
        return member_revision if self.revision is None else min(member_revision, self.revision)


class WatchOrder:
    def __init__(self) -> None:
        self.limit: StartLimit | None = None
        """What the next write must fix."""

    def watch_asked(self) -> StartLimit:
        limit = self.limit = self.limit or StartLimit()
        limit.uncreated += 1
        return limit

    def write_sent(self, seen_revision: int) -> None:
        if self.limit is not None:
            self.limit.revision, self.limit = seen_revision, None
