"""What is logged: one line for each change of state, and a summary for each incident."""

from dataclasses import asdict
from datetime import UTC, datetime
from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any, Final

from etcd_retry_proxy._core import records as r
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.incidents import Incident, is_error
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.repeats import REPEAT_SECONDS, Repeats
from etcd_retry_proxy._telemetry.snapshot import quota_used_ratio

_PROBLEM_REPEAT_SECONDS: Final = 86_400.0
_QUOTA_WARNING_RATIO: Final = 0.8
_QUORUM_EVENTS: Final = {
    r.Quorum.HELD: (INFO, "quorum is safe"),
    r.Quorum.AT_RISK: (WARNING, "quorum at risk"),
    r.Quorum.LOST: (ERROR, "quorum lost"),
    r.Quorum.OUT_OF_SIGHT: (WARNING, "no voter answers"),
}


class EventLog:
    def __init__(self) -> None:
        self._summary: r.ClusterSummary | None = None
        self._leader_id = ""
        self._shedding = False
        self._ready = False
        self._receipts_off = self._quorum_trouble = ""
        self._repeats = Repeats()

    def troubled_call_ended(self, call: r.CallEnded) -> None:
        if (failure := call.failure) is not None and is_error(call):
            reason = outcomes.reason_of(failure)
            # The message is left out: one that we do not know could quote a key.
            self._limited(
                WARNING, "call failed", method=call.method, reason=reason, origin=failure.origin.value
            )

    def record(self, record: r.Record) -> None:
        match record:
            case r.Retried():
                where: dict[str, Any] = {"endpoint": record.endpoint} if record.endpoint else {}
                self._limited(INFO, "retrying", method=record.method, reason=record.reason, **where)
            case r.StreamResumed():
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
            case r.LeaderMoved():
                log.info(
                    "moved the lead",
                    reason=str(record.reason),
                    old=record.old_endpoint,
                    new=record.new_endpoint,
                )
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
                every = record.repeat_seconds or _PROBLEM_REPEAT_SECONDS
                self._limited(WARNING, record.what, every, detail=record.detail)

    def levels(self, levels: r.Levels) -> None:
        if self._ready and levels.not_ready:
            self._ready = False
            log.warning("not ready", reason=levels.not_ready)
        elif not (self._ready or levels.not_ready):
            self._ready = True
            log.info("ready")
        if levels.receipts_off != self._receipts_off:
            self._receipts_off = levels.receipts_off
            if levels.receipts_off:
                log.warning("exactly-once is not in effect", reason=levels.receipts_off)
            else:
                log.info("exactly-once is in effect again")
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

    def incident_ended(self, incident: Incident) -> None:
        effects = asdict(incident.effects)
        effects["longest_wait_seconds"] = round(incident.effects.longest_wait_seconds, 3)
        if incident.leaders is not None:
            old_leader_id, leader_id = incident.leaders
            log.info("failover summary", old_leader_id=old_leader_id, leader_id=leader_id, **effects)
        log.info(
            "incident",
            kind=incident.kind.value,
            began=datetime.fromtimestamp(incident.time, UTC).isoformat(timespec="seconds"),
            seconds=round(incident.troubled_at - incident.began_at, 3),
            **effects,
            events="; ".join(f"{event.kind}: {event.detail}" for event in incident.events),
        )

    def _limited(self, level: int, event: str, every: float = REPEAT_SECONDS, **fields: Any) -> None:
        if (suppressed := self._repeats.let_pass((event, *fields.values()), every)) is not None:
            log.at(level, event, **fields, **suppressed)

    def _summary_changed(self, summary: r.ClusterSummary) -> None:
        before, self._summary = self._summary, summary
        known = {endpoint.endpoint: endpoint for endpoint in before.endpoints} if before else {}
        for endpoint in summary.endpoints:
            self._endpoint_changed(known.pop(endpoint.endpoint, None), endpoint)
        for name in known:
            log.info("endpoint dropped", endpoint=name)
        if before and summary.cluster_id != before.cluster_id:
            log.info("serving cluster", cluster_id=summary.cluster_id)
        if summary.voters and summary.quorum is not r.Quorum.ELECTING:
            self._quorum_changed(summary.voters)
        was_slow = before is not None and before.leader_is_slow
        if summary.leader_is_slow and not was_slow:
            log.warning("leader is slow", leader_id=summary.leader_id)
        elif was_slow and not summary.leader_is_slow:
            log.info("leader is no longer slow")
        for advice in summary.advice:
            if before is None or advice not in before.advice:
                self._limited(WARNING, "advice", 60, advice=advice)
        if summary.leader_id not in ("", self._leader_id):
            log.info("leader changed" if self._leader_id else "leader found", leader_id=summary.leader_id)
            self._leader_id = summary.leader_id

    def _quorum_changed(self, voters: r.Voters) -> None:
        before, self._quorum_trouble = self._quorum_trouble, voters.trouble
        if voters.trouble != before:
            level, event = _QUORUM_EVENTS[voters.quorum]
            log.at(level, event, voters=voters.total, up=voters.up)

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
