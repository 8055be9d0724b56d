"""The one object through which `serve` reports."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address, parse_shown
from etcd_retry_proxy._core.incidents import WAIT_BY_DESIGN, Incidents
from etcd_retry_proxy._core.records import CallEnded, Levels, Record
from etcd_retry_proxy._telemetry.admin import AdminRoutes
from etcd_retry_proxy._telemetry.build import COMPILED
from etcd_retry_proxy._telemetry.call_log import CallLog
from etcd_retry_proxy._telemetry.events import EventLog
from etcd_retry_proxy._telemetry.http_server import serve_http
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.metrics import Metrics
from etcd_retry_proxy._telemetry.snapshot import Snapshot
from etcd_retry_proxy._version import VERSION


class Telemetry:
    """Turns records into logs, metrics and what the admin port shows. Use it on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._incidents = Incidents(time.time, settings.timing)
        self._snapshot = Snapshot(self._incidents.history)
        self._call_log = CallLog()
        self._events = EventLog()
        self._metrics = Metrics(self._snapshot)
        self._count = self._metrics.calls.count
        self._logs_every_call = settings.log_level == "debug"
        self._slow_seconds = settings.slow_call or math.inf
        self._notable_seconds = -1.0
        """A call that took no longer is neither logged nor the longest since the last beat."""
        for warning in settings.warnings:
            log.warning("check the environment", detail=warning)

    def emit(self, record: Record) -> None:
        if type(record) is CallEnded:
            self._count(record)
            if record.failure is not None or record.trouble or record.held_seconds:
                self._metrics.troubled_call_ended(record)
                self._events.troubled_call_ended(record)
                self._incidents.record(record, time.monotonic())
            if (record.seconds or 0.0) > self._notable_seconds:
                self._notable_call_ended(record)
            return
        self._snapshot.record(record)
        self._metrics.record(record)
        self._events.record(record)
        self._incidents.record(record, time.monotonic())

    def _notable_call_ended(self, call: CallEnded) -> None:
        if self._logs_every_call:
            self._call_log.any_call(call)
        if call.seconds is None or call.method in WAIT_BY_DESIGN:
            return
        self._incidents.waited(call.seconds - call.relay_seconds)
        if call.seconds > self._slow_seconds:
            self._call_log.slow_call(call)
        if not self._logs_every_call:
            self._notable_seconds = min(call.seconds - call.relay_seconds, self._slow_seconds)

    def endpoints(self) -> list[Address]:
        """The endpoints as last reported, which includes those that were discovered."""
        summary = self._snapshot.summary
        return [parse_shown(endpoint.endpoint) for endpoint in summary.endpoints] if summary else []

    def admin_port(
        self, address: Address, control_socket: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Serves the admin routes while it is entered. Raises OSError, with a message for the user."""
        self._snapshot.control_socket = control_socket
        return serve_http(address, AdminRoutes(self._settings, self._snapshot, self._metrics.registry))

    async def run(self, levels: Callable[[], Levels]) -> None:
        """Start this once the listeners are up. It says so, and then samples the proxy until cancelled."""
        settings = self._settings
        log.info(
            "listening",
            listen=",".join(map(str, settings.listen)),
            endpoints=",".join(map(str, settings.endpoints)),
            exactly_once=settings.exactly_once,
            version=VERSION,
            compiled=COMPILED,
        )

        def on_beat(lag_seconds: float) -> None:
            self._metrics.loop_lag.observe(lag_seconds)
            self._events.levels(sample := levels())
            self._notable_seconds = -1.0
            if incident := self._incidents.tick(sample, time.monotonic()):
                self._events.incident_ended(incident)

        await self._snapshot.beat(levels, on_beat)
