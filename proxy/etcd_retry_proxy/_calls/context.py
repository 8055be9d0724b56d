"""What every driver shares."""

import asyncio
from dataclasses import dataclass
from random import Random
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.records import Emit
from etcd_retry_proxy._core.retry.limits import HoldQueue, RetryBudget
from etcd_retry_proxy._members.members import Members

_LONGEST_ELECTION_SECONDS: Final = 10.0
_BETWEEN_PROBES_SECONDS: Final = 2.0


@dataclass(slots=True)
class Context:
    settings: Settings
    members: Members
    emit: Emit
    budget: RetryBudget
    holds: HoldQueue
    loop: asyncio.AbstractEventLoop
    random: Random

    @property
    def has_leader(self) -> bool:
        """Whether a leader has been proven within the retry window."""
        window = max(self.settings.retry_window or _LONGEST_ELECTION_SECONDS, _BETWEEN_PROBES_SECONDS)
        return self.members.cluster.has_leader(self.loop.time(), window)
