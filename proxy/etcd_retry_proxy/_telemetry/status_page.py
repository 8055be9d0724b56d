"""The content of /status. Released fields keep their names and meanings."""

from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Any, Final

from etcd_retry_proxy._config.describing import describe
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.incidents import Incident
from etcd_retry_proxy._core.records import ClusterSummary, EndpointSummary, Levels, MemberLevels
from etcd_retry_proxy._telemetry.build import COMPILED
from etcd_retry_proxy._telemetry.snapshot import Snapshot, quota_used_ratio
from etcd_retry_proxy._version import VERSION

_LAST_FEW: Final = 3


def status_page(
    settings: Settings, summary: ClusterSummary, levels: Levels, snapshot: Snapshot, *, history: bool
) -> dict[str, Any]:
    members = {member.endpoint: member for member in levels.members}
    incidents = snapshot.incidents
    return {
        "version": VERSION,
        "compiled": COMPILED,
        "ready": not levels.not_ready,
        "reason": levels.not_ready,
        "cluster_id": summary.cluster_id,
        "leader_id": summary.leader_id,
        "term": summary.term,
        "voters": summary.voters and asdict(summary.voters) | {"trouble": summary.voters.trouble},
        "leader_is_slow": summary.leader_is_slow,
        "leader_is_stalled": summary.leader_is_stalled,
        "shedding": levels.shedding,
        "held_calls": levels.held_calls,
        "open_streams": sum(levels.open_streams.values()),
        "receipts_off": levels.receipts_off,
        "receipt_fallbacks": dict(snapshot.fallbacks),
        "advice": summary.advice,
        "warnings": settings.warnings,
        "endpoints": [_endpoint(endpoint, members.get(endpoint.endpoint)) for endpoint in summary.endpoints],
        "certificates": [
            {
                "role": role,
                "expires": _time(certificate.expires_at),
                "rejected": certificate.rejected,
            }
            for role, certificate in snapshot.certificates.copy().items()
        ],
        "started": _time(snapshot.started),
        "incidents_kept": len(incidents),
        "incidents": [_incident(incident) for incident in (incidents if history else incidents[-_LAST_FEW:])],
        "settings": describe(settings),
        "control_socket": snapshot.control_socket,
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _incident(incident: Incident) -> dict[str, Any]:
    return {
        "time": _time(incident.time),
        "kind": incident.kind,
        "seconds": round(incident.troubled_at - incident.began_at, 3),
        "ongoing": incident.ongoing,
        **{name: round(figure, 3) for name, figure in asdict(incident.effects).items()},
        "events": [{"kind": event.kind, "detail": event.detail} for event in incident.events],
    }


def _endpoint(summary: EndpointSummary, levels: MemberLevels | None) -> dict[str, Any]:
    row = asdict(summary)
    for field in fields(MemberLevels):
        row.setdefault(field.name, getattr(levels, field.name, None))
    return row | {"quota_used_ratio": levels and quota_used_ratio(levels)}
