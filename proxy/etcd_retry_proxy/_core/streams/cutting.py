"""Cuts the whole revisions off a watch response that is still arriving, and is too long to hold.

etcd sends a watch that is behind up to 1,000 revisions in one message. A cut never falls inside a revision,
and a piece's header names its last revision, so a client that loses its stream resumes in the right place.
"""

from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.wire_format import Field, field_at
from etcd_retry_proxy._wire import etcd_pb2 as pb

_EVENTS: Final = pb.WatchResponse.EVENTS_FIELD_NUMBER
_KV: Final = pb.Event.KV_FIELD_NUMBER
_MOD_REVISION: Final = pb.KeyValue.MOD_REVISION_FIELD_NUMBER
# Gathered bit by bit, a revision of many events would be in memory for every watcher at the same time.
_LONG_REVISION_BYTES: Final = 256 << 10


class Cut(NamedTuple):
    piece: bytes | None
    """A whole response."""
    rest: bytes
    """The start of a response with the other events, which the bytes that are yet to come complete."""
    wanted: int | None
    """How many more bytes must come before another cut. None means that the rest is to stay whole."""


def cut_response(start: bytes) -> Cut:
    try:
        return _cut(start)
    except DecodeError:
        return Cut(None, start, None)


def _cut(start: bytes) -> Cut:
    if (event := _find(start, 0, _EVENTS)) is None:
        return Cut(None, start, None)
    first = event.tag_at
    head = pb.WatchResponse.FromString(start[:first])
    # A fragment is short already, and may end inside a revision.
    if head.fragment or head.created or head.canceled:
        return Cut(None, start, None)
    at = cut_at = first
    revision = 0
    is_long = False
    while event := field_at(start, at):
        if event.number != _EVENTS:
            raise DecodeError("another field follows the events")
        if (found := _revision_of(start, event)) is None:
            at = event.stop
            break
        if found != revision:
            cut_at, head.header.revision, revision = at, revision, found
        is_long = at - cut_at > _LONG_REVISION_BYTES
        at = event.stop
    wanted = None if is_long else max(at - len(start), 0)
    if cut_at == first:
        return Cut(None, start, wanted)
    piece = head.SerializeToString() + memoryview(start)[first:cut_at]
    return Cut(piece, start[:first] + start[cut_at:], wanted)


def _revision_of(data: bytes, event: Field) -> int | None:
    """None if too little of the event has come. It stands near the start, after the key."""
    kv = _find(data, event.start, _KV)
    if (field := kv and _find(data, kv.start, _MOD_REVISION)) is None:
        return None
    if field.stop > event.stop or not 0 < field.value < 1 << 63:
        raise DecodeError("an event has no revision")
    return field.value


def _find(data: bytes, at: int, number: int) -> Field | None:
    """None if it has not come. etcd writes fields in the order of their numbers."""
    while (field := field_at(data, at)) and field.number < number:
        at = field.stop
    if field and field.number != number:
        raise DecodeError("a field is missing")
    return field
