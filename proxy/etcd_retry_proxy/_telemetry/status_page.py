"""The content of /status. Released fields keep their names and meanings."""

from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Any

from etcd_retry_proxy._config.describing import describe
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.records import ClusterSummary, EndpointSummary, Levels, MemberLevels
from etcd_retry_proxy._telemetry.build import COMPILED
from etcd_retry_proxy._telemetry.snapshot import Snapshot, quota_used_ratio
from etcd_retry_proxy._version import VERSION


def status_page(
    settings: Settings, summary: ClusterSummary, levels: Levels, snapshot: Snapshot
) -> dict[str, Any]:
    members = {member.endpoint: member for member in levels.members}
    return {
        "version": VERSION,
        "compiled": COMPILED,
        "ready": not levels.not_ready,
        "reason": levels.not_ready,
        "cluster_id": summary.cluster_id,
        "leader_id": summary.leader_id,
        "term": summary.term,
        "leader_is_slow": summary.leader_is_slow,
        "shedding": levels.shedding,
        "held_calls": levels.held_calls,
        "open_streams": sum(levels.open_streams.values()),
        "advice": summary.advice,
        "warnings": settings.warnings,
        "endpoints": [_endpoint(endpoint, members.get(endpoint.endpoint)) for endpoint in summary.endpoints],
        "certificates": [
            {
                "role": role,
                "expires": datetime.fromtimestamp(certificate.expires_at, UTC).isoformat(),
                "rejected": certificate.rejected,
            }
            for role, certificate in snapshot.certificates.copy().items()
        ],
        "settings": describe(settings),
        "control_socket": snapshot.control_socket,
    }


def _endpoint(summary: EndpointSummary, levels: MemberLevels | None) -> dict[str, Any]:
    row = asdict(summary)
    for field in fields(MemberLevels):
        row.setdefault(field.name, getattr(levels, field.name, None))
    return row | {"quota_used_ratio": levels and quota_used_ratio(levels)}
