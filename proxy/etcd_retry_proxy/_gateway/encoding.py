"""Replies, from protobuf to JSON. A large one is done in pieces, so that other calls get turns in between."""

from collections.abc import Iterator
from typing import Final

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError
from etcd_retry_proxy._gateway.answers import dump

PIECE_BYTES: Final = 16 << 10

_UNREADABLE: Final = Failure(Code.INTERNAL, "etcd-retry-proxy: the reply has no JSON form", Origin.PROXY)


def encode(kind: type[Message], reply: bytes) -> Iterator[bytes]:
    """The JSON, in pieces of at least `PIECE_BYTES` but for the last. Raises `RpcError`."""
    try:
        message = kind.FromString(reply)
    except DecodeError:
        raise RpcError(_UNREADABLE) from None
    piece = bytearray()
    for part in _parts(message, len(reply)):
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def _parts(message: Message, size: int) -> Iterator[bytes]:
    if size < PIECE_BYTES or not (fields := message.ListFields()):
        yield _whole(message)
        return
    for index, (field, value) in enumerate(fields):
        yield b"," if index else b"{"
        if field.message_type is None:
            yield _whole(type(message)(**{field.name: value}))[1:-1]
        elif field.is_repeated:
            for position, item in enumerate(value):
                yield b"," if position else b"%b:[" % dump(field.name)
                yield from _parts(item, item.ByteSize())
            yield b"]"
        else:
            yield b"%b:" % dump(field.name)
            yield from _parts(value, value.ByteSize())
    yield b"}"


def _whole(message: Message) -> bytes:
    return dump(json_format.MessageToDict(message, preserving_proto_field_name=True))
