"""What the event loop last said of itself, for the admin thread to read."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final

from etcd_retry_proxy._core.incidents import Incident
from etcd_retry_proxy._core.records import (
    CertificateLoaded,
    CertificateRejected,
    ClusterSummary,
    Levels,
    MemberLevels,
    ReceiptSkipped,
    Record,
)

_BEAT_SECONDS: Final = 0.5
_STUCK_SECONDS: Final = 5.0
_SAMPLE_SECONDS: Final = 0.5


@dataclass(frozen=True, slots=True)
class Certificate:
    expires_at: float
    """Of the one in use."""
    rejected: str = ""
    """Why the files on disk are not in use, if they are not."""


def quota_used_ratio(member: MemberLevels) -> float | None:
    if member.database_bytes is None or member.quota_bytes is None or member.quota_bytes <= 0:
        return None
    return member.database_bytes / member.quota_bytes


class Snapshot:
    def __init__(self, history: Callable[[], tuple[Incident, ...]]) -> None:
        self.started = time.time()
        self.incidents: tuple[Incident, ...] = ()
        self.fallbacks: Counter[str] = Counter()
        """Writes that were sent without a receipt, by reason."""
        self._history = history
        self.summary: ClusterSummary | None = None
        self.levels: Levels | None = None
        self.certificates: dict[str, Certificate] = {}
        self.control_socket: dict[str, Any] = {}
        self.tasks = 0
        self._beat_at = time.monotonic()
        self._source: tuple[asyncio.AbstractEventLoop, Callable[[], Levels]] | None = None

    @property
    def loop_is_stuck(self) -> bool:
        return time.monotonic() - self._beat_at > _STUCK_SECONDS

    def record(self, record: Record) -> None:
        match record:
            case ClusterSummary():
                self.summary = record
            case ReceiptSkipped(reason):
                self.fallbacks[reason] += 1
            case CertificateLoaded(role, expires_at):
                self.certificates[role] = Certificate(expires_at)
            case CertificateRejected(role, error):
                self.certificates[role] = replace(self.certificates[role], rejected=error)

    async def beat(self, levels: Callable[[], Levels], on_beat: Callable[[float], None]) -> None:
        """Show that the loop runs. `on_beat` hears how late each beat was."""
        self._source = asyncio.get_running_loop(), levels
        while True:
            self._beat_at = time.monotonic()
            await asyncio.sleep(_BEAT_SECONDS)
            on_beat(max(time.monotonic() - self._beat_at - _BEAT_SECONDS, 0))

    def refresh(self) -> None:
        """From another thread: have the loop take a sample. A loop too busy to do so leaves the last one."""
        if self._source is None:
            return
        loop, levels = self._source
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def sample() -> None:
            self.levels, self.tasks = levels(), len(asyncio.all_tasks(loop))
            self.incidents = self._history()
            done.set_result(None)

        with contextlib.suppress(TimeoutError, RuntimeError):
            loop.call_soon_threadsafe(sample)
            done.result(_SAMPLE_SECONDS)
