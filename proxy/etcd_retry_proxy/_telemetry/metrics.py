"""Prometheus metrics. Every label comes from a fixed set, or names an endpoint."""

from typing import Final

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

from etcd_retry_proxy._core import records as r
from etcd_retry_proxy._core.cluster.handover import Reason
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._telemetry.call_counts import CALL_BUCKETS, PREFIX, CallCounts
from etcd_retry_proxy._telemetry.gauges import Gauges
from etcd_retry_proxy._telemetry.snapshot import Snapshot

_WRITES: Final = ("KV/Put", "KV/DeleteRange", "KV/Txn")


class Metrics:
    def __init__(self, snapshot: Snapshot) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(Gauges(snapshot))
        self.calls = CallCounts()
        registry.register(self.calls)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(PREFIX + name, text, labels, registry=registry, buckets=buckets)

        self._hedges = counter("hedges", "Overdue reads that were also sent to a second member.", "method")
        self._retries = counter("retries", "Attempts after a call's first.", "method", "reason")
        self._absorbed = counter(
            "absorbed", "Calls that succeeded after a retry or a hold.", "method", "reason"
        )
        self._errors = counter(
            "errors",
            "Errors that reached a client. The origin is etcd or proxy.",
            "method",
            "reason",
            "origin",
        )
        self._hold = histogram(
            "hold_seconds", "Time that a held call waited with no attempt open.", CALL_BUCKETS
        )
        self._shed = counter(
            "shed", "Calls refused for overload, or at the limit held_calls or held_bytes.", "reason"
        )
        self._exhausted = counter("retry_budget_exhausted", "Retries given up for want of budget.")
        self._unknown = counter(
            "unknown_writes",
            "Writes that were in doubt, and ended applied, not_applied or unresolved.",
            "method",
            "resolution",
        )
        self._fallbacks = counter(
            "receipt_fallbacks", "Writes sent without a receipt, despite --exactly-once.", "reason"
        )
        self._resumes = counter(
            "stream_resumes", "Streams continued on a new upstream stream.", "method", "reason"
        )
        self._leader_changes = counter("leader_changes", "Changes of leader that the proxy has seen.")
        self._moves = counter("leader_moves", "Times that this proxy had the leader hand over.", "reason")
        self._restores = counter("restores", "Times that etcd's history was replaced.")
        self.loop_lag = histogram(
            "event_loop_lag_seconds",
            "How late the event loop ran a timer. Every call waits as long.",
            CALL_BUCKETS,
        )
        self._rejected = counter("certificate_reload_failures", "Changed files that were not usable.", "role")
        self._leader_id = ""

        # `increase` misses the first event of a series that is born at 1, and alerts hang on these.
        for limit in ("held_calls", "held_bytes", "overload"):
            self._shed.labels(limit)
        for reason in Reason:
            self._moves.labels(reason)
        for method in _WRITES:
            for resolution in r.Resolution:
                self._unknown.labels(method, resolution)

    def troubled_call_ended(self, call: r.CallEnded) -> None:
        """Adds to what `calls` has counted of it."""
        failure = call.failure
        if call.held_seconds:
            self._hold.observe(call.held_seconds)
        if failure is None:
            if call.trouble:
                self._absorbed.labels(call.method, call.trouble).inc()
        elif failure is not outcomes.CALLER_GAVE_UP:
            self._errors.labels(call.method, outcomes.reason_of(failure), failure.origin).inc()

    def record(self, record: r.Record) -> None:
        match record:
            case r.Retried():
                self._retries.labels(record.method, record.reason).inc()
            case r.Hedged():
                self._hedges.labels(record.method).inc()
            case r.Shed():
                self._shed.labels(record.limit).inc()
            case r.Overloaded(method, calls):
                failure = outcomes.HOLD_FULL
                self._shed.labels("overload").inc(calls)
                self.calls.count_refused(method, failure.code, calls)
                self._errors.labels(method, failure.reason, failure.origin).inc(calls)
            case r.BudgetExhausted():
                self._exhausted.inc()
            case r.WriteDoubted():
                self._unknown.labels(record.method, record.resolution).inc()
            case r.ReceiptSkipped():
                self._fallbacks.labels(record.reason).inc()
            case r.StreamResumed():
                self._resumes.labels(record.method, record.reason).inc()
            case r.ClusterSummary() if record.leader_id not in ("", self._leader_id):
                self._leader_changes.inc(bool(self._leader_id))
                self._leader_id = record.leader_id
            case r.LeaderMoved():
                self._moves.labels(record.reason).inc()
            case r.Restored():
                self._restores.inc()
            case r.CertificateLoaded():
                self._rejected.labels(record.role)
            case r.CertificateRejected():
                self._rejected.labels(record.role).inc()
