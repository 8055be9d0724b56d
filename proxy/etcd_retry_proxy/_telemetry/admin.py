"""/metrics, /livez, /readyz and /status.

They run on threads of their own, so they answer while the loop is stuck.
"""

import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._telemetry.snapshot import Snapshot
from etcd_retry_proxy._version import VERSION

_OK, _UNAVAILABLE = "200 OK", "503 Service Unavailable"


class _App:
    def __init__(self, snapshot: Snapshot, registry: CollectorRegistry) -> None:
        self._snapshot = snapshot
        self._metrics = make_wsgi_app(registry)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"].rstrip("/")
        if path in ("/metrics", "/readyz", "/status"):
            self._snapshot.refresh()
        if path == "/metrics":
            metrics: Iterable[bytes] = self._metrics(environ, start_response)
            return metrics
        status, body = self._answer(path)
        content_type = (
            "application/json" if (path, status) == ("/status", _OK) else "text/plain; charset=utf-8"
        )
        start_response(status, [("Content-Type", content_type), ("X-Content-Type-Options", "nosniff")])
        return [f"{body}\n".encode()]

    def _answer(self, path: str) -> tuple[str, str]:
        levels, view = self._snapshot.levels, self._snapshot.view
        if path not in ("/livez", "/readyz", "/status"):
            return "404 Not Found", "try /metrics, /livez, /readyz or /status"
        if self._snapshot.loop_is_stuck:
            return _UNAVAILABLE, "the event loop is stuck"
        if path == "/livez":
            return _OK, "ok"
        if levels is None or view is None:
            return _UNAVAILABLE, "starting"
        if path == "/readyz":
            return (_UNAVAILABLE, levels.not_ready) if levels.not_ready else (_OK, "ok")
        return _OK, json.dumps(
            {
                "version": VERSION,
                "ready": not levels.not_ready,
                "reason": levels.not_ready,
                "cluster_id": view.cluster_id,
                "leader_id": view.leader_id,
                "term": view.term,
                "held_calls": levels.held_calls,
                "open_streams": sum(levels.open_streams.values()),
                "endpoints": [asdict(endpoint) for endpoint in view.endpoints],
            },
            indent=2,
        )


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def serve_admin(address: Address, snapshot: Snapshot, registry: CollectorRegistry) -> Iterator[None]:
    """Raises OSError, with a message for the user, if the address cannot be had."""

    class Server(socketserver.ThreadingMixIn, WSGIServer):
        daemon_threads = True
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

        def server_bind(self) -> None:
            # HTTPServer's own looks the host's name up, which can hold start-up for as long as DNS is down.
            socketserver.TCPServer.server_bind(self)
            self.server_name, self.server_port = address.host, address.port
            self.setup_environ()

        def handle_error(self, request: object, client_address: object) -> None:
            pass  # A scraper that hangs up is not worth a traceback in the log.

    try:
        server = Server((address.host, address.port), _Handler)
    except OSError as error:
        raise OSError(f"cannot serve metrics on '{address.authority}': {error.strerror}") from None
    server.set_app(_App(snapshot, registry))
    with server:
        threading.Thread(target=server.serve_forever, name="admin", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
