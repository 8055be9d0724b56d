"""The bounds on an HTTP client. docs/clients.md lists them."""

from dataclasses import dataclass
from typing import Self

from etcd_retry_proxy._config.settings import Settings

_ROOM_FOR_NAMES = 64 << 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    message_bytes: int
    """One request, once it is turned into protobuf."""
    head_bytes: int = 64 << 10
    read_ahead_bytes: int = 64 << 10
    """Past this much unparsed input, the socket is not read. That bounds pipelining."""
    json_values: int = 100_000
    """Each costs far more time and memory than the two bytes that it takes to send."""
    idle_seconds: float = 600
    """Long, since a client whose request crosses our close sees an error."""
    next_request_seconds: float = 0.25
    """How long after a reply a shutdown waits for the next request, whose reply can announce the close."""
    request_seconds: float = 60
    stall_seconds: float = 60
    """How long a client may leave a reply unread. A stream may be left for ever, as on a member."""
    linger_seconds: float = 5

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(message_bytes=settings.max_request_bytes)

    @property
    def body_bytes(self) -> int:
        """Base64 spends four bytes on three."""
        return self.message_bytes * 4 // 3 + _ROOM_FOR_NAMES
