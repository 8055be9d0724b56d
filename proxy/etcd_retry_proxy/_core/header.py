"""Reads the header of an etcd reply, and nothing else of it: a list is never parsed."""

from typing import Final

from etcd_retry_proxy._wire import etcd_pb2 as pb

_FIELD_ONE: Final = 0x0A
_parse: Final = pb.Header.FromString


def header_of(reply: bytes) -> pb.Header | None:
    """etcd writes the header first, and it is short enough for its size to fit in one byte."""
    if len(reply) < 2 or reply[0] != _FIELD_ONE or reply[1] > 0x7F:
        return None
    return _parse(reply[2 : 2 + reply[1]])
