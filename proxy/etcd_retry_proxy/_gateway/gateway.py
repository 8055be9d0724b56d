"""The HTTP side of the proxy: its connections, and which part answers which path."""

import asyncio
import contextlib
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._gateway import answers, health, json_api
from etcd_retry_proxy._gateway.answers import Answer
from etcd_retry_proxy._gateway.connection import Connection
from etcd_retry_proxy._gateway.exchange import Exchange
from etcd_retry_proxy._gateway.health import ReportingService
from etcd_retry_proxy._gateway.limits import Limits
from etcd_retry_proxy._share import Share

_DRAIN_POLL_SECONDS: Final = 0.02
_FLUSH_SECONDS: Final = 0.5


class Gateway:
    def __init__(self, service: ReportingService, settings: Settings, limits: Limits | None = None) -> None:
        self._service = service
        self._limits = limits or Limits.of(settings)
        self._share = Share()
        self._connections: set[Connection] = set()

    @property
    def connections(self) -> int:
        return len(self._connections)

    def protocol(self, trusted: bool) -> asyncio.Protocol:
        return Connection(self._answer, trusted, self._limits, self._share, self._connections)

    def stop_accepting(self) -> None:
        """Have each connection close after its next reply."""
        for connection in self._connections:
            connection.stop_after_next_reply()

    async def drain(self) -> None:
        """Return when every client has its reply, but for streams and waiting locks."""
        while any(connection.owes_a_reply for connection in self._connections):  # noqa: ASYNC110 - only at shutdown.
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        """End what is still open as a call of unknown outcome."""
        connections = list(self._connections)
        for connection in connections:
            connection.stop_now()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                for connection in connections:
                    await connection.closed.wait()

    async def _answer(self, exchange: Exchange) -> None:
        head = exchange.head
        if "websocket" in head.headers.get("upgrade", "").lower():
            raise answers.refusal(Code.UNIMPLEMENTED, "WebSocket is not served; use POST or gRPC")
        if "origin" in head.headers:
            # Any web page can make a browser post to a loopback port, where we would lend it our access.
            raise answers.refusal(Code.PERMISSION_DENIED, "requests with an Origin header are not served")
        if head.method != "OPTIONS" and head.path.startswith(json_api.PREFIXES):
            await json_api.answer(self._service, exchange)
            return
        await exchange.body.read_all()
        if head.method == "OPTIONS":
            exchange.response.send(Answer(200))
        else:
            exchange.response.send(await health.answer(self._service, head, exchange.trusted))
