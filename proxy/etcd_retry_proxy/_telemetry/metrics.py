"""Prometheus metrics. Every label comes from a fixed set, or names an endpoint."""

from collections.abc import Iterator
from functools import cache
from typing import Final

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from etcd_retry_proxy._core import records as r
from etcd_retry_proxy._core.cluster.member import State
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._telemetry.snapshot import Snapshot
from etcd_retry_proxy._version import VERSION

_PREFIX: Final = "etcd_retry_proxy_"
_CALL_BUCKETS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60)
_OVERHEAD_BUCKETS: Final = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1)
# As go-grpc-prometheus spells them, so that they join with kube-apiserver's own.
_CODE_NAMES: Final = {code: code.name.title().replace("_", "") for code in Code} | {
    Code.OK: "OK",
    Code.CANCELLED: "Canceled",
}
_BULK: Final = 32
_WRITES: Final = ("KV/Put", "KV/DeleteRange", "KV/Txn")


class Metrics:
    def __init__(self, snapshot: Snapshot) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Sampled(snapshot))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(_PREFIX + name, text, labels, registry=registry, buckets=buckets)

        self._calls = cache(counter("calls", "Calls and streams that have ended.", "method", "code").labels)
        self._duration = cache(
            histogram("call_duration_seconds", "Time to answer a unary call.", _CALL_BUCKETS, "method").labels
        )
        self._overhead = histogram(
            "overhead_seconds",
            "Time of an untroubled unary call that was not spent upstream.",
            _OVERHEAD_BUCKETS,
        )
        self._retries = counter("retries", "Attempts after a call's first.", "method", "reason")
        self._absorbed = counter(
            "absorbed", "Calls that succeeded after a retry or a hold.", "method", "reason"
        )
        self._errors = counter("errors", "Errors that reached a client.", "method", "reason", "origin")
        self._hold = histogram(
            "hold_seconds", "Time that a held call waited with no attempt open.", _CALL_BUCKETS
        )
        self._shed = counter("shed", "Calls refused because too many were waiting.", "reason")
        self._exhausted = counter("retry_budget_exhausted", "Retries given up for want of budget.")
        self._unknown = counter(
            "unknown_writes", "Writes whose outcome was in doubt.", "method", "resolution"
        )
        self._fallbacks = counter("receipt_fallbacks", "Writes sent without a receipt.", "reason")
        self._resumes = counter(
            "stream_resumes", "Streams continued on a new upstream stream.", "method", "reason"
        )
        self._leader_changes = counter("leader_changes", "Changes of leader that the proxy has seen.")
        self._restores = counter("restores", "Times that etcd's history was replaced.")
        self.loop_lag = histogram(
            "event_loop_lag_seconds", "How late the event loop ran a timer.", _CALL_BUCKETS
        )
        self._expiry = Gauge(
            _PREFIX + "certificate_expiry_timestamp_seconds",
            "When the certificate in use expires.",
            ["role"],
            registry=registry,
        )
        self._rejected = counter("certificate_reload_failures", "Changed files that were not usable.", "role")
        build = Gauge(_PREFIX + "build_info", "The proxy's version.", ["version"], registry=registry)
        build.labels(VERSION).set(1)
        self._leader_id = ""
        self._ended: list[r.CallEnded] = []

        # `increase` misses the first event of a series that is born at 1, and alerts hang on these.
        for limit in ("held_calls", "held_bytes", "overload"):
            self._shed.labels(limit)
        for method in _WRITES:
            for resolution in r.Resolution:
                self._unknown.labels(method, resolution)

    def call_ended(self, call: r.CallEnded) -> None:
        # Counting in bulk is cheaper, and keeps the work from standing between a reply and its caller.
        self._ended.append(call)
        if len(self._ended) >= _BULK:
            self.catch_up()

    def catch_up(self) -> None:
        """Call on the event loop, before a scrape."""
        ended, self._ended = self._ended, []
        for call in ended:
            self._count(call)

    def _count(self, call: r.CallEnded) -> None:
        failure = call.failure
        self._calls(call.method, _CODE_NAMES[failure.code if failure else Code.OK]).inc()
        if call.seconds is not None:
            self._duration(call.method).observe(call.seconds)
            if not call.trouble and call.upstream_seconds and failure is None:
                self._overhead.observe(max(call.seconds - call.upstream_seconds, 0))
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
            case r.Shed():
                self._shed.labels(record.limit).inc()
            case r.Overloaded(method, calls):
                failure = outcomes.HOLD_FULL
                self._shed.labels("overload").inc(calls)
                self._calls(method, _CODE_NAMES[failure.code]).inc(calls)
                self._errors.labels(method, failure.reason, failure.origin).inc(calls)
            case r.BudgetExhausted():
                self._exhausted.inc()
            case r.WriteDoubted():
                self._unknown.labels(record.method, record.resolution).inc()
            case r.ReceiptSkipped():
                self._fallbacks.labels(record.reason).inc()
            case r.StreamResumed():
                self._resumes.labels(record.method, record.reason).inc()
            case r.ViewChanged() if record.leader_id not in ("", self._leader_id):
                self._leader_changes.inc(bool(self._leader_id))
                self._leader_id = record.leader_id
            case r.Restored():
                self._restores.inc()
            case r.CertificateLoaded():
                self._expiry.labels(record.role).set(record.expires_at)
                self._rejected.labels(record.role)
            case r.CertificateRejected():
                self._rejected.labels(record.role).inc()


class _Sampled(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        levels, view = self._snapshot.levels, self._snapshot.view
        if levels is None or view is None:
            return
        usable = {endpoint.member_id for endpoint in view.endpoints if endpoint.state is State.SERVING}
        for name, text, value in (
            ("ready", "1 while /readyz answers 200.", not levels.not_ready),
            ("usable_members", "Distinct members that are serving.", len(usable)),
            ("held_calls", "Calls that wait with no attempt open.", levels.held_calls),
            ("held_bytes", "Request bytes of the held calls.", levels.held_bytes),
            ("held_calls_limit", "--max-held-calls.", levels.held_calls_limit),
            ("held_bytes_limit", "--max-held-bytes.", levels.held_bytes_limit),
            ("retry_budget_tokens", "Retries that the budget allows now.", levels.retry_budget_tokens),
            ("receipt_slots", "Receipt keys that this process holds in etcd.", levels.receipt_slots),
            ("tasks", "Tasks on the event loop.", self._snapshot.tasks),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value=value)

        streams = GaugeMetricFamily(
            _PREFIX + "open_streams", "Client streams that are open.", labels=["method"]
        )
        for method, count in ({"Watch/Watch": 0, "Lease/LeaseKeepAlive": 0} | levels.open_streams).items():
            streams.add_metric([method], count)
        states = GaugeMetricFamily(
            _PREFIX + "endpoint_state",
            "1 for the state that an endpoint is in.",
            labels=["endpoint", "state"],
        )
        leader = GaugeMetricFamily(_PREFIX + "endpoint_is_leader", "1 for the leader.", labels=["endpoint"])
        for endpoint in view.endpoints:
            leader.add_metric([endpoint.endpoint], endpoint.is_leader)
            for state in State:
                states.add_metric([endpoint.endpoint, state], endpoint.state is state)
        yield from (streams, states, leader)
