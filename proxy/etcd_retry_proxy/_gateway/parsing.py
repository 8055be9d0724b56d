"""HTTP/1.1 requests as events: bytes go in, and heads, parts of bodies and ends come out."""

from collections import deque
from dataclasses import dataclass
from typing import Final
from urllib.parse import unquote

import httptools

from etcd_retry_proxy._gateway.answers import BadHttp

_FRAMING_HEADERS: Final = ("content-length", "transfer-encoding")
_BAD_CODING: Final = "Invalid `Transfer-Encoding`"  # httptools' words for a coding that follows chunked.
_ONLY_CHUNKED: Final = "the only transfer coding that is served is chunked"


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    path: str
    query: str
    headers: dict[str, str]
    """By lower-case name. Of a repeated header the first counts, as in etcd."""
    is_http_1_1: bool = True
    keep_alive: bool = False


Event = Head | bytes | BadHttp | None
"""None ends a request."""


class RequestParser:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, head_limit: int) -> None:
        self.events: deque[Event] = deque()
        self.is_between_requests = True
        self.plain_bytes = 0
        """What is missing of a body that is not in chunks, and so costs only a copy."""
        self._parser = httptools.HttpRequestParser(self)
        self._head_limit = head_limit
        self._bytes_since_event = 0
        self._target = b""
        self._headers: dict[str, str] = {}
        self._replaying_head = False

    def feed(self, data: bytes) -> None:
        """The limit on a head is checked between calls, so feed little at a time."""
        self._bytes_since_event += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__ or error
            if _BAD_CODING in str(error):
                cause = BadHttp(501, _ONLY_CHUNKED)
            if isinstance(cause, BadHttp):
                self.events.append(cause)
                return
            reason = "bad URL" if isinstance(cause, httptools.HttpParserInvalidURLError) else cause
            self.events.append(BadHttp(400, f"this is not an HTTP/1.1 request: {reason}"))
        if self._bytes_since_event > self._head_limit:
            self.events.append(BadHttp(431, f"the request's headers are over {self._head_limit} bytes"))

    def _decline_upgrade(self, rest: bytes) -> None:
        # Java's client and `curl --http2` offer an upgrade with an ordinary request. httptools stops at the
        # offer and skips the body, so a new parser is led to that same point by a head without one.
        headers = self._headers
        framing = "".join(f"{name}: {headers[name]}\r\n" for name in _FRAMING_HEADERS if name in headers)
        self._parser = httptools.HttpRequestParser(self)
        self._replaying_head = True
        self.feed(f"POST / HTTP/1.1\r\n{framing}\r\n".encode("latin-1") + rest)

    def _emit(self, event: Event) -> None:
        self._bytes_since_event = 0
        self.events.append(event)

    def on_message_begin(self) -> None:
        self._target, self._headers, self.is_between_requests = b"", {}, False

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        key = name.decode("latin-1").lower()
        if key == "host" and key in self._headers:
            raise BadHttp(400, "the host header is given twice")
        self._headers.setdefault(key, value.decode("latin-1").strip(" \t"))
        if key == "transfer-encoding" and self._headers[key].lower() != "chunked":
            raise BadHttp(501, _ONLY_CHUNKED)

    def on_headers_complete(self) -> None:
        if self._replaying_head:
            self._replaying_head = False
            return
        self.plain_bytes = int(self._headers.get("content-length", "").lstrip("0") or 0)
        url = httptools.parse_url(self._target)
        is_http_1_1 = self._parser.get_http_version() == "1.1"
        if is_http_1_1 and "host" not in self._headers:
            raise BadHttp(400, "the host header is missing")
        self._emit(
            Head(
                method=self._parser.get_method().decode(),
                path=unquote(url.path or b"/"),
                query=(url.query or b"").decode("latin-1"),
                headers=dict(self._headers),  # Trailers also come through `on_header`, and must not count.
                is_http_1_1=is_http_1_1,
                keep_alive=is_http_1_1 and self._parser.should_keep_alive(),
            )
        )

    def on_body(self, part: bytes) -> None:
        self.plain_bytes = max(0, self.plain_bytes - len(part))
        # A body in chunks of one byte must not cost an event for each.
        if self.events and isinstance(last := self.events[-1], bytes):
            self.events.pop()
            part = last + part
        self._emit(part)

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self.is_between_requests = True
            self._emit(None)
