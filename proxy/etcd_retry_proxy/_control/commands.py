"""What the proxy does for each command on the control socket. See `server.Handler` for their form."""

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._control.server import Handler
from etcd_retry_proxy._telemetry.telemetry import Telemetry


class Commands:
    """Each public method is the command of that name."""

    def __init__(self, proxy: Proxy, telemetry: Telemetry) -> None:
        self._proxy = proxy
        self._telemetry = telemetry


def handlers_of(commands: Commands) -> dict[str, Handler]:
    return {name: getattr(commands, name) for name in dir(commands) if not name.startswith("_")}
