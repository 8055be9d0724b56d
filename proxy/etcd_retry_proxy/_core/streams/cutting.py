"""Cuts pieces off a watch response that is still arriving, and is too long to hold.

etcd sends a watch that is behind up to 1,000 revisions in one message. A cut falls between two of them if it
can, and the piece's header names its last revision, so a client that loses its stream resumes in the right
place. A long revision, such as the delete of a large prefix, is cut between events into `Unfinished` pieces.
"""

from bisect import bisect_left
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.rpc import Unfinished
from etcd_retry_proxy._core.wire_format import Field, field_at, varint_at
from etcd_retry_proxy._wire import etcd_pb2 as pb

_EVENTS: Final = pb.WatchResponse.EVENTS_FIELD_NUMBER
_EVENT_TAG: Final = _EVENTS << 3 | 2
_KV: Final = pb.Event.KV_FIELD_NUMBER
_MOD_REVISION: Final = pb.KeyValue.MOD_REVISION_FIELD_NUMBER
_LONG_REVISION_BYTES: Final = 256 << 10
# It is costly to pass an unfinished revision on apart from those after it. Shorter ones are gathered instead.
_GATHERED_BYTES = 4 << 20


class Cut(NamedTuple):
    piece: bytes | None
    """A response that can be parsed."""
    rest: bytes
    """The start of a response with the other events, which the bytes that are yet to come complete."""
    wanted: int | None
    """How many more bytes must come before another cut. None means that the rest is to stay whole."""


def cut_response(start: bytes, missing: int) -> Cut:
    try:
        return _cut(start, missing)
    except DecodeError:
        return Cut(None, start, None)


def without_head(response: bytes, through: int = 0) -> bytes:
    """Its events, or those up to a revision. They can follow the events of another response."""
    first = _find(response, 0, _EVENTS)
    assert first is not None
    if not through:
        return response[first.tag_at :]
    events, stop = _events_from(response, first.tag_at)
    count = bisect_left(events, through + 1, key=lambda at: _revision_at(response, at))
    return response[first.tag_at : [*events, stop][count]]


def _cut(start: bytes, missing: int) -> Cut:
    if (event := _find(start, 0, _EVENTS)) is None:
        return Cut(None, start, None)
    first = event.tag_at
    head = pb.WatchResponse.FromString(start[:first])
    # A fragment is short already, and may end inside a revision.
    if head.fragment or head.created or head.canceled:
        return Cut(None, start, None)
    events, stop = _events_from(start, first)
    wanted = max(stop - len(start), 0)
    if not _revision_at(start, events[-1]):
        events.pop()
    if not events:
        return Cut(None, start, wanted)
    revision = _revision_at(start, events[-1])
    earlier = bisect_left(events, revision, key=lambda at: _revision_at(start, at))
    cut_at = events[earlier]
    gathered = events[-1] - cut_at
    is_long = gathered > _LONG_REVISION_BYTES
    if is_long and revision != head.header.revision and gathered <= _GATHERED_BYTES:
        # Gathered bit by bit, it would be in memory for every watcher at the same time.
        is_long, wanted = False, max(wanted, _GATHERED_BYTES - gathered)
    if earlier:
        head.header.revision = _revision_at(start, events[earlier - 1])
        piece = head.SerializeToString() + start[first:cut_at]
    elif is_long:
        cut_at = events[-1]
        piece = Unfinished(start[:cut_at], len(start) - cut_at + missing)
    else:
        return Cut(None, start, wanted)
    return Cut(piece, start[:first] + start[cut_at:], wanted)


def _events_from(data: bytes, at: int) -> tuple[list[int], int]:
    """Where each event begins whose size has come, and where the last one ends."""
    events: list[int] = []
    while at < len(data):
        if data[at] != _EVENT_TAG:
            raise DecodeError("another field follows the events")
        try:
            size, content = varint_at(data, at + 1)
        except IndexError:
            break
        events.append(at)
        at = content + size
    return events, at


def _revision_at(data: bytes, at: int) -> int:
    """0 if too little of the event has come. It stands near the start, after the key."""
    event = field_at(data, at)
    assert event is not None
    kv = _find(data, event.start, _KV)
    field = None if kv is None else _find(data, kv.start, _MOD_REVISION)
    if field is None and event.stop > len(data):
        return 0
    if field is None or field.stop > event.stop or not 0 < field.value < 1 << 63:
        raise DecodeError("an event has no revision")
    return field.value


def _find(data: bytes, at: int, number: int) -> Field | None:
    """None if it has not come. etcd writes fields in the order of their numbers."""
    while (field := field_at(data, at)) and field.number < number:
        at = field.stop
    if field and field.number != number:
        raise DecodeError("a field is missing")
    return field
