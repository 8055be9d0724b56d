"""Finds where a chunk of a streamed list ends, by stepping over its keys and values without decoding them."""

from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.wire_format import varint_at
from etcd_retry_proxy._wire import etcd_pb2 as pb

# The tags of fields 1 and 2, when they have a size.
_FIRST: Final = 0x0A
_SECOND: Final = 0x12
_NUMBER: Final = 0
_SIZED: Final = 2


class Outline:
    def __init__(self, keys: int, last_key: bytes, header: pb.Header | None) -> None:
        self.keys = keys
        self.last_key = last_key
        self.header = header
        """Only the last chunk has one."""


def outline_of(chunk: bytes) -> Outline:
    """Raises `DecodeError`."""
    try:
        return _outline_of(chunk)
    except IndexError:
        raise DecodeError("the chunk ends inside a field") from None


def _outline_of(chunk: bytes) -> Outline:
    at, stop = _first_field(chunk, 0)
    keys = last_at = 0
    header = None
    while at < stop:
        if chunk[at] == _SECOND:
            # This runs for each key, so it makes no call for the sizes that nearly all of them have.
            size = chunk[at + 1]
            if size < 0x80:
                last_at = at + 2
            elif chunk[at + 2] < 0x80:
                size, last_at = size - 0x80 + chunk[at + 2] * 0x80, at + 3
            else:
                size, last_at = varint_at(chunk, at + 1)
            at = last_at + size
            keys += 1
            continue
        tag, at = varint_at(chunk, at)
        size, at = varint_at(chunk, at)
        if tag == _FIRST:
            header = pb.Header.FromString(chunk[at : at + size])
        if tag & 7 == _SIZED:
            at += size
        elif tag & 7 != _NUMBER:
            raise DecodeError("a field has a type that etcd does not use")
    if at != stop:
        raise DecodeError("a field runs past the end of the chunk")
    key_at, key_stop = _first_field(chunk, last_at) if keys else (0, 0)
    return Outline(keys, chunk[key_at:key_stop], header)


def _first_field(data: bytes, at: int) -> tuple[int, int]:
    """Where the content of field 1 starts and stops. etcd writes fields in the order of their numbers."""
    size, start = varint_at(data, at + 1)
    if data[at] != _FIRST or start + size > len(data):
        raise DecodeError("a message does not start with its first field")
    return start, start + size
