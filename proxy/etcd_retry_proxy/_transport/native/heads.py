"""gRPC's headers and trailers (PROTOCOL-HTTP2.md in the gRPC repository), to and from our own values."""

import base64
import binascii
import contextlib
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Final
from urllib.parse import quote, unquote_to_bytes

from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, Origin
from etcd_retry_proxy._transport.native import limits
from etcd_retry_proxy._transport.native.hpack import Field, literal

_CONTENT_TYPE: Final = b"\x0f\x10\x10application/grpc"  # The name is entry 31 of HPACK's static table.
_POST: Final = b"\x83"
_SCHEMES: Final = {False: b"\x86", True: b"\x87"}

REPLY_HEAD: Final = b"\x88" + _CONTENT_TYPE
OK_TRAILERS: Final = literal(b"grpc-status", b"0")

_NOT_METADATA: Final = frozenset(
    (
        *(b"content-type", b"content-length", b"host", b"te", b"trailer", b"date", b"user-agent"),
        *(b"grpc-timeout", b"grpc-encoding", b"grpc-accept-encoding", b"grpc-message-type"),
        *(b"grpc-status", b"grpc-message"),
    )
)
_HTTP1_ONLY: Final = (b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade")
_REQUEST_PSEUDO_HEADERS: Final = (b":method", b":scheme", b":path", b":authority")
_NAME: Final = re.compile(rb"[a-z0-9!#$%&'*+.^_`|~-]+")
_FORBIDDEN_IN_VALUE: Final = re.compile(rb"[\0\r\n]")
_GRPC: Final = re.compile(rb"application/grpc($|[+;])", re.IGNORECASE)
_INTERIM: Final = re.compile(rb"1(?!01)[0-9][0-9]")  # HTTP/2 has no 101.
# etcd reads no metadata but ASCII, and a token that is changed in this way stays invalid.
_PRINTABLE: Final = bytes([byte if 0x20 <= byte < 0x7F else ord("?") for byte in range(256)])
_SAFE_IN_MESSAGE: Final = bytes(range(0x20, 0x7F)).replace(b"%", b"")

_UNIT_SECONDS: Final = dict(zip(b"HMSmun", (3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9), strict=True))
_LARGEST_TIMEOUT: Final = 99_999_999
_BYTES_PER_FIELD: Final = 32
_FIXED_FIELDS_BYTES: Final = 7 * _BYTES_PER_FIELD + 64
"""What HTTP/2 adds for the fields of every request, the timeout, and the words that we send as indexes."""


class MalformedError(Exception):
    """The headers break a rule of HTTP/2 (RFC 9113, section 8.1.1)."""


@dataclass(frozen=True, slots=True)
class Request:
    """A request's headers, less the timeout, which is all that differs from one call to the next."""

    path: str
    metadata: Metadata
    encoding: str
    size: int
    content_length: bytes | None
    http_status: int = 200
    """Any other means that the request is not a gRPC call."""
    refusal: Failure | None = None


def read_request(fields: list[Field]) -> Request:
    """Raises MalformedError."""
    pseudo_count = next((at for at, field in enumerate(fields) if field[0][:1] != b":"), len(fields))
    check_regular(fields[pseudo_count:])
    named = {name: value for name, value, _ in fields}
    pseudo = {name for name, _, _ in fields[:pseudo_count]}
    if len(pseudo) < pseudo_count or not pseudo.issubset(_REQUEST_PSEUDO_HEADERS):
        raise MalformedError
    if not all(named.get(name) for name in _REQUEST_PSEUDO_HEADERS[:3]):
        raise MalformedError
    if any(_FORBIDDEN_IN_VALUE.search(named[name]) for name in pseudo):
        raise MalformedError

    http_status = 200
    if not _GRPC.match(named.get(b"content-type", b"")):
        http_status = 415
    elif named[b":method"] != b"POST":
        http_status = 405
    refusal = None
    encoding = _text(named.get(b"grpc-encoding", b"")) or "identity"
    if encoding not in ("identity", "gzip"):
        words = f'grpc: Decompressor is not installed for grpc-encoding "{encoding[:64]}"'
        refusal = Failure(Code.UNIMPLEMENTED, words, Origin.PROXY)
    metadata: Metadata = ()
    if (size := _size_of(fields)) > limits.METADATA_BYTES:
        words = f"etcd-retry-proxy: the metadata is larger than {limits.METADATA_BYTES} bytes"
        refusal = Failure(Code.RESOURCE_EXHAUSTED, words, Origin.PROXY)
    else:
        try:
            metadata = _metadata_of(fields[pseudo_count:])
        except binascii.Error:
            refusal = Failure(Code.INTERNAL, "malformed binary metadata", Origin.PROXY)
    path = _text(named[b":path"])
    return Request(path, metadata, encoding, size, named.get(b"content-length"), http_status, refusal)


def check_regular(fields: list[Field]) -> None:
    """Raises MalformedError, also for a pseudo-header."""
    for name, value, _ in fields:
        if not _NAME.fullmatch(name) or _FORBIDDEN_IN_VALUE.search(value) or name in _HTTP1_ONLY:
            raise MalformedError
        if name == b"te" and value.lower() != b"trailers":
            raise MalformedError


def read_timeout(value: bytes) -> float | None:
    """In seconds, or None if it is malformed."""
    digits = value[:-1]
    if digits.isdigit() and len(digits) <= 8 and value[-1] in _UNIT_SECONDS:
        return int(digits) * _UNIT_SECONDS[value[-1]]
    return None


def request_block(tls: bool, authority: str, path: str, metadata: Metadata) -> bytes:
    return b"".join(
        (
            *(_POST, _SCHEMES[tls], literal(b":path", path.encode())),
            *(literal(b":authority", authority.encode()), _CONTENT_TYPE, literal(b"te", b"trailers")),
            _metadata_block(metadata),
        )
    )


def request_bytes(block: bytes, metadata: Metadata) -> int:
    """No less than the size of `request_block` and a timeout, by the measure of MAX_HEADER_LIST_SIZE."""
    return len(block) + _BYTES_PER_FIELD * len(metadata) + _FIXED_FIELDS_BYTES


def timeout_field(seconds: float) -> bytes:
    """It is rounded up, so that the member never gives up before we do."""
    if seconds < _LARGEST_TIMEOUT // 1000:
        return _timeout_field(int(seconds * 1000) + 1, b"m")
    return _timeout_field(math.ceil(min(seconds, _LARGEST_TIMEOUT)), b"S")


@lru_cache(maxsize=256)
def _timeout_field(number: int, unit: bytes) -> bytes:
    return literal(b"grpc-timeout", b"%d%b" % (number, unit))


def is_interim(fields: list[Field]) -> bool:
    """Whether these are the headers of a 1xx response, which the real ones follow."""
    return any(name == b":status" and _INTERIM.fullmatch(value) for name, value, _ in fields)


def why_not_grpc(fields: list[Field]) -> str | None:
    """Judge the headers that begin a reply."""
    named = {name: value for name, value, _ in fields}
    status = _text(named.get(b":status", b"no status")[:16])
    if status == "200" and _GRPC.match(named.get(b"content-type", b"")):
        return None
    return f"the server answered with HTTP {status} and not with gRPC"


def read_status(fields: list[Field]) -> Failure | None:
    """None means OK."""
    codes = [value for name, value, _ in fields if name == b"grpc-status"]
    if codes == [b"0"]:
        return None
    if len(codes) != 1 or not codes[0].isdigit() or len(codes[0]) > 9 or not int(codes[0]):
        return Failure(Code.UNAVAILABLE, "the call ended without a valid status", Origin.PROXY)
    number = int(codes[0])
    message = next((value for name, value, _ in fields if name == b"grpc-message"), b"")
    trailers: Metadata = ()
    if _size_of(fields) <= limits.METADATA_BYTES:
        with contextlib.suppress(binascii.Error):
            trailers = _metadata_of([field for field in fields if _NAME.fullmatch(field[0])])
    code = Code(number) if number <= Code.UNAUTHENTICATED else Code.UNKNOWN
    return Failure(code, unquote_to_bytes(message).decode(errors="replace"), trailers=trailers)


def trailers_block(failure: Failure) -> bytes:
    # HTTP/2 allows no space at either end of a value.
    message = re.sub("^ | $", "%20", quote(failure.message, _SAFE_IN_MESSAGE, errors="replace"))
    return (
        literal(b"grpc-status", b"%d" % failure.code)
        + literal(b"grpc-message", message.encode())
        + _metadata_block(failure.trailers)
    )


def plain_reply_block(http_status: int) -> bytes:
    return literal(b":status", b"%d" % http_status) + literal(b"content-type", b"text/plain")


def _text(value: bytes) -> str:
    return value.translate(_PRINTABLE).decode()


def _size_of(fields: list[Field]) -> int:
    """By HTTP/2's measure, once each of the values that commas join in a binary field has its own name."""
    return sum(
        (len(name) + _BYTES_PER_FIELD) * (value.count(b",") + 1 if name.endswith(b"-bin") else 1) + len(value)
        for name, value, _ in fields
    )


def _metadata_of(fields: list[Field]) -> Metadata:
    metadata: list[tuple[str, str | bytes]] = []
    for name, value, _ in fields:
        if name.endswith(b"-bin"):
            metadata += [(name.decode(), _from_base64(part.strip())) for part in value.split(b",")]
        elif name not in _NOT_METADATA:
            metadata.append((name.decode(), _text(value)))
    return tuple(metadata)


def _from_base64(text: bytes) -> bytes:
    return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)


def _metadata_block(metadata: Metadata) -> bytes:
    return b"".join([literal(name.encode(), _on_the_wire(value)) for name, value in metadata])


def _on_the_wire(value: str | bytes) -> bytes:
    if isinstance(value, bytes):
        return base64.b64encode(value).rstrip(b"=")
    return value.encode(errors="replace").translate(_PRINTABLE)
