"""What the proxy does for each command on the control socket. See `server.Handler` for their form."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._control.protocol import ControlError
from etcd_retry_proxy._control.server import Handler
from etcd_retry_proxy._control.top import samples
from etcd_retry_proxy._members import operating


class Commands:
    """Each public method is the command of that name."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy

    def top(self, depth: int, under: str, seconds: float) -> AsyncGenerator[Any, None]:
        return samples(
            self._proxy.meter, depth, bytes.fromhex(under), seconds, self._proxy.members.settings.timing
        )

    async def accept(self, endpoint: str) -> str:
        with _as_control_error():
            return operating.accept(self._proxy.members, endpoint)

    async def drain(self, endpoint: str, seconds: float) -> str:
        with _as_control_error():
            return await operating.drain(self._proxy.members, self._proxy.mover, endpoint, seconds)

    async def undrain(self, endpoint: str) -> str:
        with _as_control_error():
            return await operating.undrain(self._proxy.members, endpoint)


@contextlib.contextmanager
def _as_control_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ControlError(str(error)) from None


def handlers_of(commands: Commands) -> dict[str, Handler]:
    return {name: getattr(commands, name) for name in dir(commands) if not name.startswith("_")}
