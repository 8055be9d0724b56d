"""What both ends of the control socket agree on: its name, who is at the other end, and the messages.

The socket is in Linux's abstract namespace, so it needs no writable folder, and is shared by exactly those
who share the metrics port's network. Such a name has no owner, and goes to whoever asks first. So it ends in
a random ID, which the proxy publishes in /status only once the name is its own.

Each message is a line of JSON. The command sends `{"command": NAME, "arguments": {...}}`. The proxy sends any
number of `{"result": ...}`, and then `{"done": true}` or `{"error": TEXT}`.
"""

import json
from pathlib import Path
from typing import Any, Final

ROOT: Final = 0
_ALL_USERS_MAPPED: Final = ["0", "0", "4294967295"]
_USUAL_OVERFLOW_UID: Final = 65534


class ControlError(Exception):
    """A command's failure. Its message is one line for the user."""


def socket_name(metrics_port: int, socket_id: str) -> str:
    """With the port in the name, whoever answers on one port cannot point a command at another's proxy."""
    return f"\0etcd-retry-proxy/{metrics_port}/{socket_id}"


def encode(**message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def uid_of_outsiders() -> int | None:
    """In a user namespace, every user outside it shows as this one, so it proves nothing."""
    try:
        if Path("/proc/self/uid_map").read_text().split() == _ALL_USERS_MAPPED:
            return None
        return int(Path("/proc/sys/kernel/overflowuid").read_text())
    except (OSError, ValueError):
        return _USUAL_OVERFLOW_UID
