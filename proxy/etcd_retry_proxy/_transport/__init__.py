"""The two transports behind `_ports`, and the TLS files that both use."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

from etcd_retry_proxy import _ports
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.records import Emit


class Transport(Protocol):
    """What each transport's package offers."""

    def dial(self, address: Address, pem: _ports.Pem | None, settings: Settings | None) -> _ports.Link: ...

    def Listener(
        self,
        service: _ports.Service,
        settings: Settings,
        pem: Callable[[], _ports.Pem],
        http1: _ports.Http1 | None = None,
        emit: Emit | None = None,
    ) -> _ports.Listener: ...

    async def why_unservable(self, pem: _ports.Pem, settings: Settings) -> str:
        """Why a listener that has these files could serve nobody, or nothing."""


def transport_of(settings: Settings) -> Transport:
    """Only the chosen one is imported: grpcio alone costs more time and memory than all the rest."""
    return cast(Transport, importlib.import_module(f"{__name__}.{settings.transport}"))
