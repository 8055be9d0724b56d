"""The vocabulary of a gRPC call, free of any gRPC library."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Self

Metadata = tuple[tuple[str, str | bytes], ...]


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Origin(StrEnum):
    """Who worded an error."""

    ETCD = "etcd"
    PROXY = "proxy"


@dataclass(slots=True)
class Reply:
    """A call's answer, when its status is OK."""

    body: bytes


class Unfinished(bytes):
    """The start of a stream's message that is too long to hold. It ends between two fields."""

    missing: int
    """The bytes that are yet to come."""

    def __new__(cls, start: bytes, missing: int) -> Self:
        unfinished = super().__new__(cls, start)
        unfinished.missing = missing
        return unfinished


@dataclass(frozen=True, slots=True)
class Failure:
    """A call's status, when it is not OK."""

    code: Code
    message: str
    origin: Origin = Origin.ETCD
    trailers: Metadata = ()
    never_sent: bool = False
    """The request provably did not leave this process."""
    reason: str = ""
    """The metric label of an error that the proxy worded."""


@dataclass(slots=True)
class Caller:
    """What a client said about its call, besides the messages."""

    metadata: Metadata = ()
    deadline: float | None = None
    """On the event loop's clock."""
    trusted: bool = True
    """May act as the proxy's client certificate when it has no token."""
    client: str = ""
    """Its process, address or certificate's name, for logs and `top`. It grants nothing."""
    has_left: bool = False
    """Nothing more may be sent for it, but the proxy still wants the outcome of what has been sent."""


class RpcError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(f"{failure.code.name}: {failure.message}")
        self.failure = failure
