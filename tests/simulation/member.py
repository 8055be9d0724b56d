"""One member of a simulated cluster: what it has applied, whom it follows, and what ails it."""

import math
from typing import NamedTuple

from tests.simulation.auth import Auth


class Entry(NamedTuple):
    revision: int
    auth: Auth


class Member:
    leader = None
    """Whom it takes for the leader."""
    listed = ()
    """The number of changes in the member list that it last saw, and that list."""
    version = "3.6.17"
    path_bytes = math.inf
    """The largest message that gets through between it and the proxy."""
    distance = 0
    """The seconds that a message takes either way, beyond the network's own."""
    dead = frozen = isolated = overloaded = slow_disk = False
    lagging = False
    """It follows the leader, and applies nothing."""
    closing = False
    """It is shutting down, and takes no new connections."""
    off = False
    """It stays dead until a story starts it."""
    off_at = 0
    healthy = True
    """Neither dead, frozen nor isolated. `Etcd.changed` keeps it so."""
    stale_reads = 0
    """How many of its next linearizable reads are old, as they can be before etcd 3.6.9."""
    expired = frozenset()
    """The tokens that it has forgotten, though other members may still know them."""

    def __init__(self, etcd, id_, machine):
        self.etcd, self.id, self.machine = etcd, id_, machine
        self.term, self.store = etcd.term, etcd.store
        self.sessions = {}
        """By open stream."""
        self.drift = 0
        """How far its revision is from that of the others at the same entry."""
        self.was_mute, self.mute_at = False, etcd.loop.time()
        """When it began, or last was dead, frozen or closing."""
        self.has_applied(0)

    def __repr__(self):
        return f"m{self.machine}"

    @property
    def diverged(self):
        return self.store is not self.etcd.store

    @property
    def mute(self):
        return self.dead or self.frozen or self.closing

    def answers_since(self, when):
        return not self.mute and self.mute_at < when

    def has_applied(self, index):
        revision, self.auth = self.etcd.entries[index]
        self.index, self.revision = index, revision + self.drift
