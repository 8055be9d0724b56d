"""The memory that messages take on their way through the proxy, whichever protocol a client speaks.

Memory belongs to the process, so every link, listener and HTTP connection in it draws on these.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Protocol

ARRIVING_BYTES = 64 << 20
"""All requests that the service has yet to get. It is at least twice `--max-request-bytes`."""
_STALLED_SECONDS: Final = 1.0


@dataclass(slots=True)
class Tally:
    """Bytes that several streams hold between them."""

    bytes: int = 0


class Upload(Protocol):
    """A call with bytes that the service has yet to get."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def was_served(self) -> bool:
        """Whether the service knows of the call, as it does of a stream from the start."""

    def is_stalled(self, now: float) -> bool: ...

    def crowd_out(self) -> None:
        """End the call, and give its bytes back at once."""


class Sender(Protocol):
    """A client's connection."""

    def uploads(self) -> Sequence[Upload]:
        """Oldest first."""


def has_stalled(heard_at: float, now: float) -> bool:
    return now - heard_at >= _STALLED_SECONDS


def arriving_limit(max_request_bytes: int) -> int:
    return max(ARRIVING_BYTES, 2 * max_request_bytes)


class Arrivals:
    """The requests that are still arriving. Whoever takes `bytes` past the limit calls `make_room`."""

    def __init__(self) -> None:
        self.bytes = 0
        self.senders: set[Sender] = set()

    def make_room(self, limit: int, now: float) -> None:
        """End the stalled uploads first, and then the newest of the sender that holds the most."""
        by_sender = [[each for each in sender.uploads() if each.held_bytes] for sender in self.senders]
        by_sender.sort(key=lambda uploads: -sum(each.held_bytes for each in uploads))
        order = [
            each
            for uploads in by_sender
            for each in sorted(uploads, key=lambda each: not each.was_served)[::-1]
        ]
        for upload in sorted(order, key=lambda each: each.was_served or not each.is_stalled(now)):
            upload.crowd_out()
            if self.bytes <= limit * 7 // 8:
                return


arrivals: Final = Arrivals()
replies: Final = Tally()
"""Received from members or queued for clients. When it is high, replies go in parts and watches are cut."""
