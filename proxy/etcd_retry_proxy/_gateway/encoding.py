"""Replies, from protobuf to JSON. A long one is done field by field as its parts arrive."""

from binascii import b2a_base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Final

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError
from etcd_retry_proxy._core.wire_format import field_at
from etcd_retry_proxy._gateway import api_pb2 as api
from etcd_retry_proxy._gateway.answers import dump

PIECE_BYTES: Final = 16 << 10

_UNREADABLE: Final = Failure(Code.INTERNAL, "etcd-retry-proxy: the reply has no JSON form", Origin.PROXY)
# etcd nests these deeper than the 100 levels that protobuf's parser takes, and a level needs two bytes.
_NESTING: Final = (api.TxnReply.DESCRIPTOR, api.OpResult.DESCRIPTOR)
_SHALLOW_BYTES: Final = 128
_BASE64_AT_ONCE: Final = 3 * PIECE_BYTES


def encode_short(kind: type[Message], reply: bytes) -> bytes:
    """Raises `RpcError`."""
    try:
        return _object(kind.FromString(reply))
    except DecodeError:
        encoder = Encoder(kind, len(reply), in_order=False)
    text = b"".join(encoder.feed(reply))
    encoder.check_finished()
    return text


@dataclass(slots=True)
class _Level:
    """A message whose JSON object is open."""

    descriptor: Any
    stop: int
    """Where it ends in the reply."""
    comma: bytes = b""
    open_list: FieldDescriptor | None = None
    singles: bytearray = field(default_factory=bytearray)
    """Short fields that are not lists, yet to be written."""


class Encoder:
    """For a reply of `size` bytes.

    Unless it is `in_order`, as etcd writes it, a later field may replace an earlier one, so those come last.
    """

    def __init__(self, kind: type[Message], size: int, *, in_order: bool) -> None:
        self._levels = [_Level(kind.DESCRIPTOR, size)]
        self._in_order = in_order
        self._rest = b""
        self._offset = 0
        """Of `_rest` in the reply."""
        self._value_stop: int | None = None
        """Where the long value ends whose base64 is open."""
        self._json = bytearray(b"{")

    def feed(self, part: bytes) -> Iterator[bytes]:
        """Pieces of about `PIECE_BYTES`, and a shorter one at the reply's end. Raises `RpcError`."""
        data, at = self._rest + part, 0
        try:
            while self._levels and (after := self._step(data, at)) is not None:
                at = after
                if len(self._json) >= PIECE_BYTES or not self._levels:
                    yield bytes(self._json)
                    self._json.clear()
        except DecodeError:
            raise RpcError(_UNREADABLE) from None
        self._rest, self._offset = data[at:], self._offset + at

    def check_finished(self) -> None:
        if self._levels or self._rest:
            raise RpcError(_UNREADABLE)

    def _step(self, data: bytes, at: int) -> int | None:
        """Write what stands at `at`, and return where the next thing does. None if too little has come."""
        if self._value_stop is not None:
            return self._go_on_with_value(data, at, self._value_stop - self._offset)
        level = self._levels[-1]
        if self._offset + at == level.stop:
            self._close_list(level)
            self._write_singles(level)
            self._json += b"}"
            self._levels.pop()
            return at
        if (found := field_at(data, at)) is None:
            return None
        if (stop := self._offset + found.stop) > level.stop:
            raise DecodeError("a field runs past its message")
        known, size = level.descriptor.fields_by_number.get(found.number), found.stop - found.start
        kind = known and known.message_type
        if kind and size > (_SHALLOW_BYTES if kind in _NESTING else PIECE_BYTES):
            self._begin(level, known, b"{")
            self._levels.append(_Level(kind, stop))
            return found.start
        if known and known.type == known.TYPE_BYTES and size > PIECE_BYTES:
            self._begin(level, known, b'"')
            self._value_stop = stop
            return found.start
        if found.stop > len(data):
            return None
        if known and known.is_repeated:
            for item in getattr(_parse(level.descriptor, data[at : found.stop]), known.name):
                self._begin(level, known, _writer_of_value(known)(item))
        elif known:
            level.singles += data[at : found.stop]
        return found.stop

    def _go_on_with_value(self, data: bytes, at: int, stop: int) -> int | None:
        end = min(stop, len(data), at + _BASE64_AT_ONCE)
        if end < stop and (end := end - (end - at) % 3) == at:
            return None
        self._json += b2a_base64(data[at:end], newline=False)
        if end == stop:
            self._json += b'"'
            self._value_stop = None
        return end

    def _begin(self, level: _Level, known: FieldDescriptor, start: bytes) -> None:
        """Write the start of a field's value, or of the next in its list."""
        if known is level.open_list:
            self._json += b"," + start
            return
        self._close_list(level)
        if self._in_order:
            self._write_singles(level)
        self._json += b"%b%b:%b%b" % (level.comma, dump(known.name), b"[" * known.is_repeated, start)
        level.comma, level.open_list = b",", known if known.is_repeated else None

    def _close_list(self, level: _Level) -> None:
        if level.open_list is not None:
            self._json += b"]"
            level.open_list = None

    def _write_singles(self, level: _Level) -> None:
        if pairs := _object(_parse(level.descriptor, bytes(level.singles)))[1:-1]:
            self._json += level.comma + pairs
            level.comma = b","
        level.singles.clear()


def _parse(descriptor: Any, data: bytes) -> Message:
    return GetMessageClass(descriptor).FromString(data)


# protobuf's own `json_format` takes several times as long, which every watcher pays for every event.


def _object(message: Message) -> bytes:
    return b"{%b}" % b",".join([_writer_of(known)(value) for known, value in message.ListFields()])


@cache
def _writer_of(known: FieldDescriptor) -> Callable[[Any], bytes]:
    name, write = dump(known.name), _writer_of_value(known)
    if known.is_repeated:
        return lambda items: b"%b:[%b]" % (name, b",".join(map(write, items)))
    if known.type in (known.TYPE_INT64, known.TYPE_UINT64):
        return (name + b':"%d"').__mod__
    return lambda value: b"%b:%b" % (name, write(value))


@cache
def _writer_of_value(known: FieldDescriptor) -> Callable[[Any], bytes]:
    if known.message_type is not None:
        return _object
    if known.enum_type is not None:
        names = {value.number: value.name for value in known.enum_type.values}
        return lambda number: dump(names.get(number, number))
    if known.type == known.TYPE_BYTES:
        return lambda value: b'"%b"' % b2a_base64(value, newline=False)
    return b'"%d"'.__mod__ if known.type in (known.TYPE_INT64, known.TYPE_UINT64) else dump
