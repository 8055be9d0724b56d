"""Whole HTTP answers, and etcd's way of wording a gRPC status as one."""

import json
from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError

JSON: Final = "application/json"
TEXT: Final = "text/plain; charset=utf-8"

# A code that is not listed gives 500.
_STATUS_BY_CODE: Final = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.ABORTED: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    body: bytes = b""
    content_type: str = JSON
    headers: tuple[tuple[str, str], ...] = ()


class BadHttp(Exception):
    """The connection cannot be read any further."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.answer = text(status, f"etcd-retry-proxy: {reason}")


def refusal(code: Code, reason: str) -> RpcError:
    """The error for a request that never became a call."""
    return RpcError(Failure(code, f"etcd-retry-proxy: {reason}", Origin.PROXY, never_sent=True))


def dump(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def text(status: int, line: str, *headers: tuple[str, str]) -> Answer:
    return Answer(status, f"{line}\n".encode(), TEXT, (("X-Content-Type-Options", "nosniff"), *headers))


def error(failure: Failure) -> Answer:
    status = _STATUS_BY_CODE.get(failure.code, 500)
    # As a header's value, only printable ASCII is safe.
    challenge = (("WWW-Authenticate", ascii(failure.message)[1:-1]),) if status == 401 else ()
    return Answer(status, dump({"code": failure.code, "message": failure.message}), headers=challenge)


def stream_error(failure: Failure) -> Answer:
    """The last line of a stream that failed. Its status counts only if no line came before."""
    plain = error(failure)
    return Answer(plain.status, b'{"error":%s}\n' % plain.body)
