"""What is logged: one line for each change of state, and a summary for each failover."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime
from logging import DEBUG, INFO, WARNING
from typing import Any, Final

from etcd_retry_proxy._core import records as r
from etcd_retry_proxy._core.cluster.member import State
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.snapshot import quota_used_ratio

_REPEAT_SECONDS: Final = 5.0
_PROBLEM_REPEAT_SECONDS: Final = 86_400.0
_SUMMARY_DELAY_SECONDS: Final = 2.0
_MAX_REMEMBERED: Final = 1000
_QUOTA_WARNING_RATIO: Final = 0.8


class EventLog:
    def __init__(self) -> None:
        self._summary: r.ClusterSummary | None = None
        self._leader_id = ""
        self._shedding = False
        self._last_logged: dict[object, float] = {}
        self._suppressed: Counter[object] = Counter()
        self._unwritable_since: float | None = None
        self._unwritable_seconds = 0.0
        self._tally: Counter[str] = Counter()
        """What has happened since the last summary."""

    def troubled_call_ended(self, call: r.CallEnded) -> None:
        failure = call.failure
        if failure is None:
            self._tally["absorbed"] += bool(call.trouble)
        elif failure is not outcomes.CALLER_GAVE_UP and (reason := outcomes.reason_of(failure)) != "answer":
            self._tally["errors"] += 1
            # The message is left out: one that we do not know could quote a key.
            self._limited(
                WARNING, "call failed", method=call.method, reason=reason, origin=failure.origin.value
            )

    def record(self, record: r.Record) -> None:
        match record:
            case r.Retried():
                self._tally["retries"] += 1
                where: dict[str, Any] = {"endpoint": record.endpoint} if record.endpoint else {}
                self._limited(INFO, "retrying", method=record.method, reason=record.reason, **where)
            case r.StreamResumed():
                self._tally["streams_resumed"] += 1
                self._limited(
                    INFO,
                    "stream resumed",
                    method=record.method,
                    reason=str(record.reason),
                    endpoint=record.endpoint,
                )
            case r.Hedged():
                self._limited(INFO, "read was overdue; also asking a second member", method=record.method)
            case r.Shed():
                self._limited(WARNING, "hold queue is full; refusing calls", limit=record.limit)
            case r.Overloaded():
                self._tally["errors"] += record.calls
                self._limited(WARNING, "calls come faster than the proxy can work; refusing some")
            case r.BudgetExhausted():
                self._limited(WARNING, "retry budget is exhausted", method=record.method)
            case r.WriteDoubted():
                level = WARNING if record.resolution is r.Resolution.UNRESOLVED else INFO
                self._limited(
                    level, "write was in doubt", method=record.method, resolution=record.resolution.value
                )
            case r.ReceiptSkipped():
                self._limited(DEBUG, "write sent without a receipt", reason=str(record.reason))
            case r.ClusterSummary():
                self._summary_changed(record)
            case r.Restored():
                log.warning(
                    "etcd's history was replaced, as by a restore; cancelling watches",
                    revision=record.revision,
                    previous_revision=record.lost_revision,
                )
            case r.CertificateLoaded():
                expires = datetime.fromtimestamp(record.expires_at, UTC).isoformat()
                log.info("certificate loaded", role=record.role, expires=expires)
            case r.CertificateRejected():
                log.warning(
                    "certificate not reloaded; keeping the last good one",
                    role=record.role,
                    error=record.error,
                )
            case r.Problem():
                self._limited(WARNING, record.what, _PROBLEM_REPEAT_SECONDS, detail=record.detail)

    def levels(self, levels: r.Levels) -> None:
        if levels.shedding and not self._shedding:
            log.warning("shedding load; calls have been refused for some seconds on end")
        elif self._shedding and not levels.shedding:
            log.info("no longer shedding load")
        self._shedding = levels.shedding
        for member in levels.members:
            if (ratio := quota_used_ratio(member) or 0) > _QUOTA_WARNING_RATIO:
                self._limited(
                    WARNING,
                    "database is near its quota",
                    _PROBLEM_REPEAT_SECONDS,
                    endpoint=member.endpoint,
                    used=f"{ratio:.0%}",
                )

    def _limited(self, level: int, event: str, every: float = _REPEAT_SECONDS, **fields: Any) -> None:
        key, now = (event, *fields.values()), time.monotonic()
        if key in self._last_logged and now - self._last_logged[key] < every:
            self._suppressed[key] += 1
            return
        if len(self._last_logged) >= _MAX_REMEMBERED:
            self._last_logged.clear()
            self._suppressed.clear()
        self._last_logged[key] = now
        if suppressed := self._suppressed.pop(key, 0):
            fields["suppressed"] = suppressed
        log.at(level, event, **fields)

    def _summary_changed(self, summary: r.ClusterSummary) -> None:
        before, self._summary = self._summary, summary
        known = {endpoint.endpoint: endpoint for endpoint in before.endpoints} if before else {}
        for endpoint in summary.endpoints:
            self._endpoint_changed(known.pop(endpoint.endpoint, None), endpoint)
        for name in known:
            log.info("endpoint dropped", endpoint=name)
        if before and summary.cluster_id != before.cluster_id:
            log.info("serving cluster", cluster_id=summary.cluster_id)
        was_slow = before is not None and before.leader_is_slow
        if summary.leader_is_slow and not was_slow:
            log.warning("leader is slow", leader_id=summary.leader_id)
        elif was_slow and not summary.leader_is_slow:
            log.info("leader is no longer slow")
        for advice in summary.advice:
            if before is None or advice not in before.advice:
                self._limited(WARNING, "advice", 60, advice=advice)

        now = time.monotonic()
        if not summary.writable and self._unwritable_since is None:
            self._unwritable_since = now
        elif summary.writable and self._unwritable_since is not None:
            self._unwritable_seconds, self._unwritable_since = now - self._unwritable_since, None
        if summary.leader_id not in ("", self._leader_id):
            log.info("leader changed" if self._leader_id else "leader found", leader_id=summary.leader_id)
            if self._leader_id:
                # The calls that the failover touched end a little after it.
                loop = asyncio.get_running_loop()
                loop.call_later(_SUMMARY_DELAY_SECONDS, self._summarise, self._leader_id, summary.leader_id)
            self._leader_id = summary.leader_id

    def _endpoint_changed(self, before: r.EndpointSummary | None, now: r.EndpointSummary) -> None:
        for alarm in now.alarms:
            if before is None or alarm not in before.alarms:
                log.warning("etcd alarm", endpoint=now.endpoint, alarm=alarm)
        if before is not None and before.serves != now.serves and now.serves:
            self._limited(INFO, "endpoint serves", endpoint=now.endpoint, calls=",".join(now.serves))
        fields = {"member_id": now.member_id, "cluster_id": now.cluster_id, "why": now.detail}
        fields = {"endpoint": now.endpoint, "state": now.state.value} | {k: v for k, v in fields.items() if v}
        level = INFO if now.state in (State.SERVING, State.LEARNER, State.PROBING) else WARNING
        if before is not None and before.state is now.state:
            if before.detail != now.detail:
                self._limited(level, "endpoint state", 60, **fields)
        elif now.state is not State.PROBING:
            log.at(level, "endpoint state", **fields)

    def _summarise(self, old_leader_id: str, leader_id: str) -> None:
        log.info(
            "failover summary",
            old_leader_id=old_leader_id,
            leader_id=leader_id,
            writes_held_seconds=round(self._unwritable_seconds, 3),
            **{name: self._tally[name] for name in ("retries", "absorbed", "errors", "streams_resumed")},
        )
        self._tally.clear()
        self._unwritable_seconds = 0
