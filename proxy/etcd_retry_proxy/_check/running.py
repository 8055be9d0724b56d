"""Asking a running proxy for its status."""

import http.client
import json
import time
import urllib.request
from collections.abc import Mapping
from typing import Any, Final

from etcd_retry_proxy._check.findings import Finding, ok, problem
from etcd_retry_proxy._core.address import Address

_TIMEOUT_SECONDS: Final = 5
_POLL_SECONDS: Final = 0.2


def fetch_status(address: Address, *, history: bool = False) -> dict[str, Any]:
    """Raises OSError, with a message for the user."""
    query = "?history" if history else ""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}/status{query}", timeout=_TIMEOUT_SECONDS) as response:
            status = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
    else:
        if isinstance(status, dict) and "ready" in status:
            return status
        cause = "another program answers there"
    raise OSError(f"no proxy's status at '{address.authority}': {cause}")


def check_running(address: Address, expected: Mapping[str, str], seconds: float) -> Finding:
    """Wait for a proxy that is ready and has the `expected` settings: its predecessor may still be there."""
    deadline = time.monotonic() + seconds
    while (why := _why_not(address, expected)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return (
        problem(why)
        if why
        else ok(f"the proxy at {address.authority} runs with these settings, and is ready")
    )


def _why_not(address: Address, expected: Mapping[str, str]) -> str:
    try:
        status = fetch_status(address)
    except OSError as error:
        return f"{error}; if it should be running, read its log (on a node: `crictl ps -a`, `crictl logs ID`)"
    proxy = f"the proxy at {address.authority}"
    # The first release does not show its settings.
    actual = status.get("settings", expected)
    if other := sorted(
        f"--{name}" for name in {*actual, *expected} if actual.get(name) != expected.get(name)
    ):
        return f"{proxy} runs with another {', '.join(other)}; restart it with these settings"
    return "" if status["ready"] else f"{proxy} is not ready: {status.get('reason')}"
