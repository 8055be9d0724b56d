"""/metrics, /livez, /readyz and /status.

They run on threads of their own, so they answer while the loop is stuck.
"""

import json
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._telemetry.snapshot import Snapshot
from etcd_retry_proxy._telemetry.status_page import status_page

_OK, _UNAVAILABLE = "200 OK", "503 Service Unavailable"


class AdminRoutes:
    """A WSGI application."""

    def __init__(self, settings: Settings, snapshot: Snapshot, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._snapshot = snapshot
        self._metrics = make_wsgi_app(registry)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].rstrip("/")
        if path in ("/metrics", "/readyz", "/status"):
            self._snapshot.refresh()
        if path == "/metrics":
            metrics: Iterable[bytes] = self._metrics(environ, start_response)
            return metrics
        status, body = self._answer(path, environ.get("QUERY_STRING", ""))
        content_type = (
            "application/json" if (path, status) == ("/status", _OK) else "text/plain; charset=utf-8"
        )
        start_response(status, [("Content-Type", content_type), ("X-Content-Type-Options", "nosniff")])
        return [f"{body}\n".encode()]

    def _answer(self, path: str, query: str) -> tuple[str, str]:
        levels, summary = self._snapshot.levels, self._snapshot.summary
        if path not in ("/livez", "/readyz", "/status"):
            return "404 Not Found", "try /metrics, /livez, /readyz or /status"
        if self._snapshot.loop_is_stuck:
            return _UNAVAILABLE, "the event loop is stuck"
        if path == "/livez":
            return _OK, "ok"
        if levels is None or summary is None:
            return _UNAVAILABLE, "starting"
        if path == "/readyz":
            return (_UNAVAILABLE, levels.not_ready) if levels.not_ready else (_OK, "ok")
        page = status_page(self._settings, summary, levels, self._snapshot, history=query == "history")
        return _OK, json.dumps(page, indent=2)
