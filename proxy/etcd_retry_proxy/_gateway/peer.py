"""A client's socket as something to await, with back-pressure both ways."""

import asyncio
import contextlib
from typing import Final

from etcd_retry_proxy._gateway.answers import BadHttp
from etcd_retry_proxy._gateway.limits import Limits
from etcd_retry_proxy._gateway.parsing import Head, RequestParser
from etcd_retry_proxy._share import Share

_PARSED_AT_ONCE: Final = 8 << 10
_SHORT_BYTES: Final = 1 << 10


class Peer:
    def __init__(self, transport: asyncio.Transport, limits: Limits, share: Share) -> None:
        self._transport = transport
        self._limits = limits
        self._share = share
        self._parser = RequestParser(limits.head_bytes)
        self._unparsed = bytearray()
        self._arrived = asyncio.Event()
        self._reading = True
        self.writable = asyncio.Event()
        self.writable.set()

    def received(self, data: bytes) -> None:
        self._unparsed += data
        self._arrived.set()
        if self._reading and len(self._unparsed) > self._limits.read_ahead_bytes:
            self._reading = False
            self._transport.pause_reading()

    async def has_input(self) -> None:
        while not (self._parser.events or self._unparsed):
            self._arrived.clear()
            await self._arrived.wait()

    async def next_event(self) -> Head | bytes | None:
        """A request's head, the parts of its body, and then None. Raises `BadHttp`."""
        while not self._parser.events:
            await self.has_input()
            # What is cheap waits for no turn, since only what is parsed counts toward the limit on memory.
            size = self._parser.plain_bytes or _SHORT_BYTES * self._parser.is_between_requests
            if not size and len(self._unparsed) > _SHORT_BYTES:
                await self._share.turn()
            self._parser.feed(self._take(size or _PARSED_AT_ONCE))
        event = self._parser.events.popleft()
        if isinstance(event, BadHttp):
            raise event
        return event

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def linger(self) -> None:
        """Discard input for a while. A close with input unread is a reset, which would destroy our answer."""
        if self._transport.can_write_eof():
            self._transport.write_eof()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.linger_seconds):
                while True:
                    self._parser.events.clear()
                    self._take(len(self._unparsed))
                    await self.has_input()

    def _take(self, size: int) -> bytes:
        taken = bytes(self._unparsed[:size])
        del self._unparsed[:size]
        # Only a socket that is being read shows that the client has gone.
        if not self._reading and len(self._unparsed) <= self._limits.read_ahead_bytes:
            self._reading = True
            self._transport.resume_reading()
        return taken
