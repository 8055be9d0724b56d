"""What is held against other histories, and what of it outlasts a restart of the proxy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Final

from etcd_retry_proxy._core.cluster.report import Roster

WHOLE_CLUSTER: Final = 0

Name = tuple[int, int]
"""A cluster ID and a member ID, which etcd never gives out again. Another cluster is `WHOLE_CLUSTER`."""


class Mark(StrEnum):
    """A mark is on a name, so no new connection or restart ends it. Serving that name again ends them all."""

    LEFT = auto()
    """The proxy served it, and then followed another history. No member that lists it is admitted."""
    EMPTY = auto()
    """It was seen with no data. No restore begins so. It is not followed, nor admitted with no witness."""
    BESIDE = auto()
    """It had a quorum while the served history had one. It is not followed, nor admitted with no witness."""
    OUTSIDER = auto()
    """It had a quorum and could not be admitted. It gets no call while nobody has a quorum."""
    OUTVOTED = auto()
    """An empty majority appeared while it was a provisional choice. It gets no call until it is confirmed."""


@dataclass(frozen=True, slots=True)
class Memory:
    cluster_id: int
    roster: Roster | None = None
    revision: int = 0
    """One that the history had reached, or 0 if only the cluster ID is known."""
    term: int = 0
    marks: Mapping[Mark, frozenset[Name]] = field(default_factory=dict)
    provisional: bool = False
