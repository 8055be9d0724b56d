"""Finds the key in a request or a watch event without parsing it, so a large value costs nothing."""

from typing import Final

MAX_KEY_BYTES: Final = 256
"""A longer key is cut."""
NO_KEY: Final = b""

_EVENTS: Final = 11
_KV: Final = 2
_KEY: Final = 1
_LAST_OF_A_TXN: Final = 3
_NESTED_TXN: Final = 4
_MAX_NESTING: Final = 4
# Reaching a key takes a few fields. The bound keeps a long request of tiny ones from holding up the loop.
_MAX_FIELDS: Final = 16

# How many messages deep the key is. In each of them it is under field 1.
_DEPTHS: Final = {
    **dict.fromkeys(
        ("KV/Range", "KV/RangeStream", "KV/Put", "KV/DeleteRange", "Lock/Lock", "Lock/Unlock"), 1
    ),
    **dict.fromkeys(("Election/Campaign", "Election/Leader", "Election/Observe"), 1),
    **dict.fromkeys(("Watch/Watch", "Election/Proclaim", "Election/Resign"), 2),
}


class Reader:
    """Steps over a message's fields. Whatever is malformed reads as the end."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.start = 0
        self.stop = 0
        """The content of the current field is `data[start:stop]`."""
        self.end = len(data)
        """Of the message that holds it."""

    def next(self) -> int:
        """Move to the next field, and return its number. 0 is the end."""
        tag = self._varint()
        value = self._varint()
        self.start = self.stop
        if tag & 7 == 2:
            self.stop += value
        elif tag & 7:
            return 0
        return tag >> 3 if self.stop <= self.end else 0

    def enter(self) -> None:
        self.end, self.stop = self.stop, self.start

    def find(self, number: int) -> bool:
        for _ in range(_MAX_FIELDS):
            found = self.next()
            if found in (number, 0):
                return found != 0
        return False

    def key_in(self, number: int) -> bytes:
        return (
            self.data[self.start : min(self.stop, self.start + MAX_KEY_BYTES)]
            if self.find(number)
            else NO_KEY
        )

    def next_event(self) -> bytes | None:
        """In a watch response: the next event's key, or None after the last. The event ends at `stop`."""
        if not self.find(_EVENTS):
            return None
        stop, end, key = self.stop, self.end, NO_KEY
        self.enter()
        if self.find(_KV):
            self.enter()
            key = self.key_in(_KEY)
        self.stop, self.end = stop, end
        return key

    def _varint(self) -> int:
        """Only sizes and tags are read, so the bits of a larger number are dropped."""
        value = shift = 0
        while self.stop < self.end and shift < 70:
            digit = self.data[self.stop]
            self.stop += 1
            if shift < 35:
                value |= (digit & 0x7F) << shift
            if digit < 0x80:
                return value
            shift += 7
        self.stop = self.end + 1
        return 0


def key_of(method: str, request: bytes) -> bytes:
    """The first key that a request names. A user's name or password is never taken for one."""
    reader = Reader(request)
    if method == "KV/Txn":
        return _key_of_txn(reader)
    depth = _DEPTHS.get(method, 0)
    if depth == 2:
        if not reader.find(_KEY):
            return NO_KEY
        reader.enter()
    return reader.key_in(_KEY) if depth else NO_KEY


def _key_of_txn(reader: Reader) -> bytes:
    for _ in range(_MAX_NESTING):
        part = reader.next()
        if not 0 < part <= _LAST_OF_A_TXN:
            break
        reader.enter()
        if part == 1:  # A compare.
            return reader.key_in(3)
        operation = reader.next()
        if not operation:
            break
        reader.enter()
        if operation != _NESTED_TXN:
            return reader.key_in(_KEY)
    return NO_KEY


def prefix_of(key: bytes, depth: int) -> bytes:
    """The first `depth` parts. A leading slash ends no part."""
    at = 0
    for _ in range(depth):
        at = key.find(b"/", at + 1)
        if at < 0:
            return key
    return key[:at]
