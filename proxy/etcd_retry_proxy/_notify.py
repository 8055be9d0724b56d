"""Telling systemd how the proxy is doing (sd_notify(3)). Without `NOTIFY_SOCKET`, nothing is sent."""

import asyncio
import contextlib
import os
import socket
from typing import Final

# More often than systemd's advice of twice, so that a short stall cannot pass for a hang.
_PINGS_PER_PERIOD: Final = 8


def notify(state: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        abstract = "\0" + path[1:] if path.startswith("@") else None
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), socket.MSG_DONTWAIT, abstract or path)


async def feed_watchdog() -> None:
    """It runs on the event loop, so the pings stop if that hangs. They do not depend on etcd."""
    period, ours = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if period.isdecimal() and int(period) and os.environ.get("WATCHDOG_PID", ours) == ours:
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(int(period) / 1e6 / _PINGS_PER_PERIOD)
