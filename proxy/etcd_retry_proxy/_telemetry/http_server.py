"""The admin port's server: a bounded number of threads, which idle connections cannot use up."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from typing import Any, Final
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import WSGIApplication

from etcd_retry_proxy._core.address import Address

MAX_THREADS: Final = 16
_PAUSE_SECONDS: Final = 0.05


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._address = address
        self._free_threads = threading.Semaphore(MAX_THREADS)
        self._reading: dict[socket.socket, None] = {}
        """The connections that may still send, oldest first."""
        self._lock = threading.Lock()
        self._closing = False
        super().__init__((address.host, address.port), _Handler)

    def server_bind(self) -> None:
        # HTTPServer's own looks the host's name up, which can hold start-up for as long as DNS is down.
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self._address.host, self._address.port
        self.setup_environ()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            # With no descriptor to spare, the connection stays in the queue and would wake us again at once.
            time.sleep(0 if self._closing else _PAUSE_SECONDS)
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        # Waiting for idle connections to time out would fail the liveness probe, and restart the proxy.
        timeout = 0.0
        while not self._free_threads.acquire(timeout=timeout):
            if self._closing:
                self.close_request(request)
                return
            self._stop_reading_the_oldest()
            timeout = _PAUSE_SECONDS
        with self._lock:
            self._reading[request] = None
        super().process_request(request, client_address)

    def _stop_reading_the_oldest(self) -> None:
        """A request that has already arrived on it is still answered."""
        with self._lock, contextlib.suppress(OSError):
            if oldest := next(iter(self._reading), None):
                del self._reading[oldest]
                oldest.shutdown(socket.SHUT_RD)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._reading.pop(request, None)
        super().shutdown_request(request)
        self._free_threads.release()

    def shutdown(self) -> None:
        self._closing = True
        # This wakes the serving thread, whose next poll could hold up a restart by half a second.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        super().shutdown()

    def handle_error(self, request: object, client_address: object) -> None:
        pass  # A scraper that hangs up is not worth a traceback in the log.


@contextlib.contextmanager
def serve_http(address: Address, application: WSGIApplication) -> Iterator[None]:
    """Raises OSError, with a message for the user, if the address cannot be had."""
    try:
        server = _Server(address)
    except OSError as error:
        raise OSError(f"cannot serve metrics on '{address.authority}': {error.strerror}") from None
    server.set_app(application)
    with server:
        threading.Thread(target=server.serve_forever, name="admin", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
