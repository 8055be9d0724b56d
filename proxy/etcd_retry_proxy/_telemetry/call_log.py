"""The lines about single calls: those that were slow and, at the debug level, all. None holds a key."""

from logging import DEBUG, WARNING
from typing import Any

from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._telemetry.call_counts import CODE_NAMES
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.repeats import Repeats


class CallLog:
    def __init__(self) -> None:
        self._repeats = Repeats()

    def any_call(self, call: CallEnded) -> None:
        log.at(DEBUG, "call" if call.seconds is not None else "stream", **_fields(call))

    def slow_call(self, call: CallEnded) -> None:
        # By method, so that a stream of slow lists cannot hide a slow write.
        if (suppressed := self._repeats.let_pass(call.method)) is not None:
            log.at(WARNING, "slow call", **_fields(call), **suppressed)


def _fields(call: CallEnded) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "method": call.method,
        "client": call.client or "unknown",
        "code": "OK" if call.failure is None else CODE_NAMES[call.failure.code],
        "request_bytes": call.request_bytes,
        "reply_bytes": call.reply_bytes,
    }
    if call.seconds is not None:
        # Attempts can overlap or be given up, so their own times do not add up to the wait for etcd.
        rest = max(call.seconds - call.held_seconds - call.relay_seconds, 0)
        queued = min(call.queued_seconds, rest)
        parts = {"": call.seconds, "queued_": queued, "held_": call.held_seconds, "etcd_": rest - queued}
        if call.relay_seconds:
            parts["relay_"] = call.relay_seconds
        fields |= {f"{name}seconds": round(seconds, 4) for name, seconds in parts.items()}
    if call.endpoints:
        fields["endpoints"] = ",".join(call.endpoints)
    if call.trouble:
        fields["reason"] = call.trouble
    return fields
