"""The one object through which `serve` reports."""

import contextlib
from collections.abc import Callable

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.records import CallEnded, Levels, Record, ViewChanged
from etcd_retry_proxy._telemetry.admin import serve_admin
from etcd_retry_proxy._telemetry.logs import Logs, log
from etcd_retry_proxy._telemetry.metrics import Metrics
from etcd_retry_proxy._telemetry.snapshot import Snapshot
from etcd_retry_proxy._version import VERSION


class Telemetry:
    """Turns records into logs, metrics and what the admin port shows. Use it on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._snapshot = Snapshot()
        self._logs = Logs()
        self._metrics = Metrics(self._snapshot)

    def emit(self, record: Record) -> None:
        if type(record) is CallEnded:
            self._metrics.call_ended(record)
            self._logs.call_ended(record)
            return
        if type(record) is ViewChanged:
            self._snapshot.view = record
        self._metrics.record(record)
        self._logs.record(record)

    def admin_port(self) -> contextlib.AbstractContextManager[None]:
        """Serves the admin routes while it is entered. Raises OSError, with a message for the user."""
        if self._settings.metrics_listen is None:
            return contextlib.nullcontext()
        return serve_admin(self._settings.metrics_listen, self._snapshot, self._metrics.registry)

    async def run(self, levels: Callable[[], Levels]) -> None:
        """Start this once the listeners are up. It says so, and then samples the proxy until cancelled."""
        settings = self._settings
        log.info(
            "listening",
            listen=",".join(map(str, settings.listen)),
            endpoints=",".join(map(str, settings.endpoints)),
            exactly_once=settings.exactly_once,
            version=VERSION,
        )

        def sample() -> Levels:
            self._metrics.catch_up()
            return levels()

        await self._snapshot.beat(sample, self._metrics.loop_lag.observe)
