"""One request and its response."""

import asyncio
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from typing import Final

from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._gateway import answers
from etcd_retry_proxy._gateway.answers import Answer, BadHttp
from etcd_retry_proxy._gateway.limits import Allowance, Limits
from etcd_retry_proxy._gateway.parsing import Head
from etcd_retry_proxy._gateway.peer import Peer

_PHRASES: Final = {status.value: status.phrase for status in HTTPStatus}


class Body:
    """What has arrived of a request's body, less what was dropped."""

    def __init__(self, head: Head, peer: Peer, limits: Limits, allowance: Allowance) -> None:
        self.data = bytearray()
        self.complete = False
        self.due_at: float | None = asyncio.get_running_loop().time() + limits.request_seconds
        self._peer, self._limits, self._allowance = peer, limits, allowance
        self._declared_size = int(head.headers.get("content-length", "").lstrip("0") or 0)
        self._awaits_go_ahead = head.is_http_1_1 and head.headers.get("expect", "").lower() == "100-continue"

    async def read_more(self) -> None:
        """Add to `data`, or set `complete`. Raises `RpcError` or `BadHttp`."""
        self._check_size(self._declared_size)
        if self._awaits_go_ahead:
            self._awaits_go_ahead = False
            self._peer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout_at(self.due_at):
                part = await self._peer.next_event()
        except TimeoutError:
            raise BadHttp(408, "the request's body took too long to arrive") from None
        if not isinstance(part, bytes):
            self.complete = True
            return
        self._check_size(len(self.data) + len(part))
        if not self._allowance.take(len(part)):
            raise RpcError(outcomes.HOLD_FULL)
        self.data += part

    async def read_all(self) -> None:
        while not self.complete:
            await self.read_more()

    def drop(self, size: int | None = None) -> None:
        """Forget the first `size` bytes, or all of them."""
        before = len(self.data)
        del self.data[:size]
        self._allowance.give_back(before - len(self.data))

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise too_large(size, self._limits.body_bytes)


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
        self._begun = self._ended = False

    def send(self, answer: Answer) -> None:
        head = self._head_of(answer, f"Content-Length: {len(answer.body)}")
        self._peer.write(head if self._head.method == "HEAD" else head + answer.body)
        self._begun = self._ended = True

    def send_chunk(self, data: bytes) -> None:
        self._begin_chunks()
        self._peer.write(b"%x\r\n%b\r\n" % (len(data), data) if self._head.is_http_1_1 else data)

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
        elif self.is_stream and not self._ended:
            self.send_chunk(answer.body)
            self.end_chunks()
        else:
            self.keep_alive = False  # Without its last chunk, half a reply cannot pass for a whole one.

    def give_up(self, answer: Answer) -> None:
        """End the connection, with `answer` unless another has begun."""
        self.keep_alive = False
        if not self._begun:
            self.send(answer)

    async def drained(self, timeout: float | None) -> None:
        """Wait until the client has caught up, and give other connections a turn. Raises `TimeoutError`."""
        await asyncio.sleep(0)
        if not self._peer.writable.is_set():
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
    client: str
