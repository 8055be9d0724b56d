"""What every driver shares."""

import asyncio
import traceback
from random import Random

from etcd_retry_proxy._calls.meter import Meter
from etcd_retry_proxy._calls.open_calls import OpenCalls
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.records import Emit, Problem
from etcd_retry_proxy._core.retry.budget import HoldQueue, RetryBudget
from etcd_retry_proxy._core.retry.delivery import World
from etcd_retry_proxy._core.retry.fallbacks import Fallbacks
from etcd_retry_proxy._core.retry.outcomes import BUG, Verdict
from etcd_retry_proxy._core.retry.patience import Patience
from etcd_retry_proxy._core.retry.steps import Report
from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._members.members import Members


class Context:
    __slots__ = (
        *("calls", "emit", "loop", "members", "meter", "now", "random"),
        *("fallbacks", "patience", "request_bytes", "settings", "unanswered", "world"),
    )

    def __init__(self, settings: Settings, members: Members, emit: Emit, random: Random) -> None:
        self.settings = settings
        self.members = members
        self.emit = emit
        self.meter = Meter(emit)
        self.fallbacks = Fallbacks(settings.timing)
        self.random = random
        self.loop = asyncio.get_running_loop()
        self.now = self.loop.time
        holds = HoldQueue(settings.max_held_calls, settings.max_held_bytes)
        budget = RetryBudget(settings.timing, self.now())
        self.patience = Patience(settings.retry_window, settings.timing)
        self.world = World(members.cluster, budget, holds, self.patience, emit, random.random)
        self.calls = OpenCalls(members)
        self.unanswered = 0
        """Clients' unary calls that have not ended, but for those that block by design."""
        self.request_bytes = 0
        """The requests of clients' unary calls that have not ended, be they queued, held or in flight."""

    @property
    def has_leader(self) -> bool:
        """Whether a leader has been proven within the retry window."""
        timing = self.settings.timing
        window = max(self.settings.retry_window or timing.longest_election, timing.longest_overdue)
        return self.now() - self.members.cluster.view.quorum_at < window

    def report(self, step: Report) -> None:
        if step.finding is None:
            self.members.answered_stale(step.member)
        elif isinstance(step.finding, Verdict):
            self.members.attempt_failed(step.member, step.finding)
        else:
            self.members.answered(step.member, step.finding, None)

    def report_bug(self, error: Exception, where: str) -> Failure:
        """A bug ends one call, with the returned failure, and not the connection that the call shares."""
        # The exception's own text could quote a request.
        trace = "".join(traceback.format_tb(error.__traceback__))
        self.emit(Problem("internal error", f"{type(error).__name__} in {where}\n{trace}"))
        return BUG
