"""One request and its response."""

import asyncio
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from typing import Final

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._gateway import answers
from etcd_retry_proxy._gateway.answers import Answer, BadHttp
from etcd_retry_proxy._gateway.limits import Limits
from etcd_retry_proxy._gateway.parsing import Head
from etcd_retry_proxy._gateway.peer import Peer
from etcd_retry_proxy._share import Share

_PHRASES: Final = {status.value: status.phrase for status in HTTPStatus}


class Body:
    """What has arrived of a request's body, less what was dropped. It is a `Sender` with one `Upload`."""

    def __init__(self, head: Head, peer: Peer, limits: Limits) -> None:
        self._now = asyncio.get_running_loop().time
        self.data = bytearray()
        self.complete = False
        self.was_served = False
        """Set once its stream is open. The client may then add requests when it likes."""
        self._heard_at = self._now()
        self._due_at = self._heard_at + limits.request_seconds
        self._peer, self._limits = peer, limits
        self._declared_size = int(head.headers.get("content-length", "").lstrip("0") or 0)
        self._awaits_go_ahead = head.is_http_1_1 and head.headers.get("expect", "").lower() == "100-continue"
        self._waiting: asyncio.Timeout | None = None
        self._crowded_out = False
        account.arrivals.senders.add(self)

    def close(self) -> None:
        self.drop()
        account.arrivals.senders.discard(self)

    async def read_more(self) -> None:
        """Add to `data`, or set `complete`. Raises `RpcError` or `BadHttp`."""
        self._check(self._declared_size)
        if self._awaits_go_ahead:
            self._awaits_go_ahead = False
            self._peer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout_at(None if self.was_served else self._due_at) as self._waiting:
                part = await self._peer.next_event()
        except TimeoutError:
            self._check(0)
            raise BadHttp(408, "the request's body took too long to arrive") from None
        finally:
            self._waiting = None
        if isinstance(part, bytes):
            self._check(len(self.data) + len(part))
            self.data += part
            self._heard_at = self._now()
            account.arrivals.bytes += len(part)
            if account.arrivals.bytes > (limit := account.arriving_limit(self._limits.message_bytes)):
                account.arrivals.make_room(limit, self._heard_at)
        else:
            self.complete = True
        self._check(0)

    async def read_all(self) -> None:
        while not self.complete:
            await self.read_more()

    def drop(self, size: int | None = None) -> None:
        """Forget the first `size` bytes, or all of them."""
        before = len(self.data)
        del self.data[:size]
        account.arrivals.bytes -= before - len(self.data)

    def _check(self, size: int) -> None:
        if self._crowded_out:
            raise RpcError(outcomes.HOLD_FULL)
        if size > self._limits.body_bytes:
            raise too_large(size, self._limits.body_bytes)

    # For the account

    def uploads(self) -> "list[Body]":
        return [] if self.complete else [self]

    @property
    def held_bytes(self) -> int:
        return len(self.data)

    def is_stalled(self, now: float) -> bool:
        return account.has_stalled(self._heard_at, now)

    def crowd_out(self) -> None:
        self._crowded_out = True
        self.drop()
        if self._waiting is not None and not self._waiting.expired():
            self._waiting.reschedule(self._now())


def too_large(size: int, limit: int) -> RpcError:
    return answers.refusal(
        Code.RESOURCE_EXHAUSTED,
        f"the request is larger than --max-request-bytes allows ({size} vs. {limit})",
    )


class Response:
    """Either one whole answer, or a 200 whose body follows in chunks."""

    def __init__(self, head: Head, peer: Peer) -> None:
        self.keep_alive = head.keep_alive
        self.is_stream = False
        """Its body is a series of lines, so an error can still be told after the first."""
        self.is_open_ended = False
        """A stream or a wait for a lock, which a shutdown does not wait for."""
        self._head, self._peer = head, peer
        self._begun = self._ended = self._in_chunk = False

    def announce_close(self) -> None:
        """Make this the connection's last reply, unless its head has already promised another."""
        if not self._begun:
            self.keep_alive = False

    def send(self, answer: Answer) -> None:
        head = self._head_of(answer, f"Content-Length: {len(answer.body)}")
        self._peer.write(head if self._head.method == "HEAD" else head + answer.body)
        self._begun = self._ended = True

    def send_chunk(self, data: bytes) -> None:
        self._begin_chunks()
        self._peer.write(b"%x\r\n%b\r\n" % (len(data), data) if self._head.is_http_1_1 else data)

    def begin_chunk(self, size: int) -> None:
        """For one that is too long to give the socket at once. `add_to_chunk` and `end_chunk` follow."""
        self._begin_chunks()
        self._in_chunk = True
        if self._head.is_http_1_1:
            self._peer.write(b"%x\r\n" % size)

    def add_to_chunk(self, data: bytes) -> None:
        self._peer.write(data)

    def end_chunk(self) -> None:
        self._in_chunk = False
        if self._head.is_http_1_1:
            self._peer.write(b"\r\n")

    def end_chunks(self) -> None:
        self._begin_chunks()
        if self._head.is_http_1_1:
            self._peer.write(b"0\r\n\r\n")
        self._ended = True

    def fail(self, failure: Failure) -> None:
        """Tell the client in whatever way is still open."""
        answer = answers.stream_error(failure) if self.is_stream else answers.error(failure)
        if not self._begun:
            self.send(answer)
        elif self.is_stream and not self._ended and not self._in_chunk:
            self.send_chunk(answer.body)
            self.end_chunks()
        else:
            self.keep_alive = False  # Without its last chunk, half a reply cannot pass for a whole one.

    def give_up(self, answer: Answer) -> None:
        """End the connection, with `answer` unless another has begun."""
        self.keep_alive = False
        if not self._begun:
            self.send(answer)

    @property
    def is_drained(self) -> bool:
        return self._peer.writable.is_set()

    async def drained(self, timeout: float | None) -> None:
        """Wait until the client has caught up. Raises `TimeoutError`."""
        if not self.is_drained:
            async with asyncio.timeout(timeout):
                await self._peer.writable.wait()

    def _begin_chunks(self) -> None:
        if not self._begun:
            self._begun = True
            framing = ("Transfer-Encoding: chunked",) if self._head.is_http_1_1 else ()
            self._peer.write(self._head_of(Answer(200), *framing))

    def _head_of(self, answer: Answer, *framing: str) -> bytes:
        lines = [
            f"HTTP/1.1 {answer.status} {_PHRASES.get(answer.status, '')}",
            f"Content-Type: {answer.content_type}",
            f"Date: {formatdate(usegmt=True)}",
            *(f"{name}: {value}" for name, value in answer.headers),
            *framing,
            *(() if self.keep_alive else ("Connection: close",)),
        ]
        return "\r\n".join((*lines, "", "")).encode()


@dataclass(frozen=True, slots=True)
class Exchange:
    head: Head
    body: Body
    response: Response
    trusted: bool
    limits: Limits
    share: Share
    client: str
