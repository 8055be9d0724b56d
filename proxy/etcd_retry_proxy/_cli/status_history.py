"""How `status` shows incidents."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from etcd_retry_proxy._cli.params import printable

_COUNTS = {"absorbed": "absorbed", "errors": "failed", "streams_resumed": "resumed"}


def headline(incident: dict[str, Any]) -> str:
    seconds = incident["seconds"]
    length = f" for {age(seconds)}" if seconds >= 5 else ""
    wait = incident["longest_wait_seconds"]
    effects = [f"waited {wait:.2f}s" if wait else "no calls"]
    effects += [f"{incident[name]} {words}" for name, words in _COUNTS.items() if incident[name]]
    ongoing = " (ongoing)" if incident["ongoing"] else ""
    return printable(f"{when(incident['time'])} {incident['kind']}{length}{ongoing}: {', '.join(effects)}")


def details(incident: dict[str, Any]) -> Iterator[str]:
    for event in incident["events"]:
        yield printable(f"{event['kind']}: {event['detail']}")


def when(time: str) -> str:
    """In UTC, as the log is."""
    return datetime.fromisoformat(time).strftime("%Y-%m-%d %H:%M:%SZ")


def age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"
