"""The metrics that are read from the snapshot at each scrape."""

from collections.abc import Iterable, Iterator
from typing import Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from etcd_retry_proxy._core.cluster.precedence import USABLE
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.records import ClusterSummary, EndpointSummary, Levels, MemberLevels, Quorum
from etcd_retry_proxy._telemetry.call_counts import PREFIX
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.snapshot import Certificate, Snapshot, quota_used_ratio
from etcd_retry_proxy._version import COMMIT, VERSION

_CALLS: Final = ("reads", "writes", "watches")
_ALARMS: Final = ("NOSPACE", "CORRUPT")

_Series = Iterable[tuple[tuple[str, ...], float | None]]


class Gauges(Collector):
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        yield _gauge(
            "build_info", "The proxy's version and commit.", "version commit", [((VERSION, COMMIT), 1)]
        )
        yield CounterMetricFamily(
            PREFIX + "log_lines_dropped", "Log lines that stderr did not take in time.", log.dropped_lines
        )
        yield from _certificates(snapshot.certificates.copy())
        levels, summary = snapshot.levels, snapshot.summary
        if levels is not None and summary is not None:
            yield from _proxy(levels, summary, snapshot.tasks)
            yield from _endpoints(summary.endpoints)
            yield from _members(levels.members)


def _gauge(name: str, text: str, labels: str, series: _Series) -> Metric:
    """A figure that is not known has no series."""
    family = GaugeMetricFamily(PREFIX + name, text, labels=labels.split())
    for label_values, value in series:
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _certificates(certificates: dict[str, Certificate]) -> Iterator[Metric]:
    yield _gauge(
        "certificate_expiry_timestamp_seconds",
        "When the certificate in use expires; for a CA bundle, the last in it. The role is its flag.",
        "role",
        (((role,), c.expires_at) for role, c in certificates.items()),
    )
    yield _gauge(
        "certificate_rejected",
        "1 while the files on disk are not the ones in use.",
        "role",
        (((role,), bool(c.rejected)) for role, c in certificates.items()),
    )


def _proxy(levels: Levels, summary: ClusterSummary, tasks: int) -> Iterator[Metric]:
    usable = {endpoint.member_id for endpoint in summary.endpoints if endpoint.state in USABLE}
    for name, text, value in (
        ("ready", "1 while /readyz answers 200.", not levels.not_ready),
        ("usable_members", "Distinct members that are serving, slow ones included.", len(usable)),
        ("leader_is_slow", "1 while the leader slows every write.", summary.leader_is_slow),
        ("quorum_lost", "1 while the members that answer have no quorum.", summary.quorum is Quorum.LOST),
        (
            "quorum_at_risk",
            "1 while one more failure would lose the quorum.",
            summary.quorum is Quorum.AT_RISK,
        ),
        (
            "leader_is_stalled",
            "1 while the leader keeps the lead and renews no lease.",
            summary.leader_is_stalled,
        ),
        ("advice", "Steps that `status` asks an operator to take.", len(summary.advice)),
        ("shedding", "1 while calls have been refused as overload for some seconds on end.", levels.shedding),
        ("held_calls", "Calls that wait with no attempt open.", levels.held_calls),
        ("held_bytes", "Request bytes of the held calls.", levels.held_bytes),
        ("held_calls_limit", "--max-held-calls.", levels.held_calls_limit),
        ("held_bytes_limit", "--max-held-bytes.", levels.held_bytes_limit),
        ("retry_budget_tokens", "Retries that the budget allows now.", levels.retry_budget_tokens),
        ("receipt_slots", "Receipt keys that this process holds in etcd.", levels.receipt_slots),
        ("receipts_off", "1 while --exactly-once is set but not in effect.", bool(levels.receipts_off)),
        ("tasks", "Tasks on the event loop.", tasks),
    ):
        yield GaugeMetricFamily(PREFIX + name, text, value=value)
    voters = summary.voters
    yield _gauge(
        "voters",
        "Voters in etcd's member list, if the proxy may read it.",
        "",
        [((), voters.total if voters else None)],
    )
    yield _gauge(
        "voters_up", "Voters that are not known to be missing.", "", [((), voters.up if voters else None)]
    )
    yield _gauge("open_connections", "Clients' open connections.", "", [((), levels.open_connections)])
    for place, (name, text) in enumerate((("request", "from"), ("reply", "to"))):
        family = CounterMetricFamily(
            f"{PREFIX}{name}_bytes", f"Bytes of the messages {text} clients.", labels=["method"]
        )
        for method, counts in levels.bytes_by_method.items():
            family.add_metric([method], counts[place])
        yield family
    streams = {"Watch/Watch": 0, "Lease/LeaseKeepAlive": 0} | levels.open_streams
    yield _gauge(
        "open_streams",
        "Client streams that are open.",
        "method",
        (((method,), count) for method, count in streams.items()),
    )


def _endpoints(endpoints: tuple[EndpointSummary, ...]) -> Iterator[Metric]:
    yield _gauge(
        "endpoint_state",
        "1 for the state that an endpoint is in.",
        "endpoint state",
        (((e.endpoint, state), e.state is state) for e in endpoints for state in State),
    )
    yield _gauge(
        "endpoint_is_leader",
        "1 for the leader.",
        "endpoint",
        (((e.endpoint,), e.is_leader) for e in endpoints),
    )
    yield _gauge(
        "endpoint_serves",
        "1 for the endpoint that gets these calls now.",
        "endpoint calls",
        (((e.endpoint, calls), calls in e.serves) for e in endpoints for calls in _CALLS),
    )
    yield _gauge(
        "endpoint_alarm",
        "1 while the member reports this alarm.",
        "endpoint alarm",
        (((e.endpoint, alarm), alarm in e.alarms) for e in endpoints for alarm in _ALARMS),
    )


def _members(members: tuple[MemberLevels, ...]) -> Iterator[Metric]:
    for name, text, values in (
        ("state_seconds", "How long the endpoint has been in its state.", [m.state_seconds for m in members]),
        (
            "raft_lag_entries",
            "How many raft entries the member is behind the leader.",
            [m.raft_lag for m in members],
        ),
        ("database_bytes", "The size of the member's database.", [m.database_bytes for m in members]),
        (
            "quota_bytes",
            "The size at which the member refuses writes, from etcd 3.6 on.",
            [m.quota_bytes for m in members],
        ),
        (
            "quota_used_ratio",
            "The share of the member's quota that is used.",
            [quota_used_ratio(m) for m in members],
        ),
    ):
        yield _gauge(
            f"endpoint_{name}", text, "endpoint", zip([(m.endpoint,) for m in members], values, strict=True)
        )
    yield _gauge(
        "endpoint_latency_seconds",
        "The usual time of a small read, or of a write, over the last few seconds.",
        "endpoint calls",
        (
            ((m.endpoint, calls), seconds)
            for m in members
            for calls, seconds in (("reads", m.read_seconds), ("writes", m.write_seconds))
        ),
    )
    errors = CounterMetricFamily(
        PREFIX + "endpoint_errors", "Attempts that have failed on the endpoint.", labels=["endpoint"]
    )
    for member in members:
        errors.add_metric([member.endpoint], member.errors)
    yield errors
