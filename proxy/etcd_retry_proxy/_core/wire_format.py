"""Finds the fields of a protobuf message that is still arriving, or too long to parse."""

from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

_NUMBER: Final = 0
_SIZED: Final = 2


class Field(NamedTuple):
    number: int
    tag_at: int
    start: int
    stop: int
    """Of its content, which may not all have come."""
    value: int
    """For a number."""


def field_at(data: bytes, at: int) -> Field | None:
    """None if its tag and its size or value have not come. Raises DecodeError."""
    try:
        tag, start = varint_at(data, at)
        value, after = varint_at(data, start)
    except IndexError:
        return None
    if tag & 7 not in (_NUMBER, _SIZED):
        raise DecodeError("a field has a type that etcd does not use")
    if tag & 7 == _SIZED:
        return Field(tag >> 3, at, after, after + value, 0)
    return Field(tag >> 3, at, start, after, value)


def varint_at(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends. Raises IndexError if it has not all come, or DecodeError."""
    value = 0
    for place in range(10):
        digit = data[at + place]
        value |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return value, at + place + 1
    raise DecodeError("a number does not end")
