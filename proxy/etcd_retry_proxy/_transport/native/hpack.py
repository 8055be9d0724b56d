"""Header compression (RFC 7541). jh2 decodes. We encode with literals alone, which need no state."""

from typing import Final, cast

# jh2 offers its Rust decoder under no public name. pyproject.toml bounds the version, and tests pin its ways.
from jh2 import _hazmat

from etcd_retry_proxy._transport.native import limits
from etcd_retry_proxy._transport.native.frames import Error, ProtocolError

Field = tuple[bytes, bytes, bool]
"""A name, a value, and whether the sender marked it as never to be indexed."""

EMPTY_TABLE: Final = b"\x20"
"""At the start of a block, says that our dynamic table has the size 0."""

_SECRETS: Final = (b"token", b"authorization")
_REMEMBERED_BLOCKS: Final = 16
_REMEMBERED_FIELDS: Final = 8


def literal(name: bytes, value: bytes) -> bytes:
    return (b"\x10" if name in _SECRETS else b"\0") + _string(name) + _string(value)


def _string(text: bytes) -> bytes:
    size = len(text)
    if size < 0x7F:
        return size.to_bytes() + text
    digits = bytearray(b"\x7f")
    size -= 0x7F
    while size >= 0x80:
        digits.append(size & 0x7F | 0x80)
        size >>= 7
    digits.append(size)
    return bytes(digits) + text


class Decoder:
    def __init__(self) -> None:
        self._decode = _hazmat.Decoder(limits.HEADER_LIST_BYTES).decode
        # A member's headers and trailers are the same few indexes, call after call.
        self._known: dict[bytes, list[Field]] = {}

    def decode(self, block: bytes) -> list[Field]:
        """The caller must not change the list. Raises ProtocolError."""
        if (fields := self._known.get(block)) is not None:
            return fields
        try:
            only_indexes = _check(block)
            fields = cast("list[Field]", self._decode(block, True))
        except _hazmat.OversizedHeaderListError:
            cause = f"the headers are larger than {limits.HEADER_LIST_BYTES} bytes"
            raise ProtocolError(cause, Error.ENHANCE_YOUR_CALM) from None
        except (_hazmat.HPACKError, IndexError):
            raise ProtocolError("the headers cannot be decoded", Error.COMPRESSION_ERROR) from None
        if not only_indexes:
            self._known.clear()  # The table may have changed.
        elif len(self._known) < _REMEMBERED_BLOCKS and len(block) <= _REMEMBERED_FIELDS:
            self._known[block] = fields
        return fields


def _check(block: bytes) -> bool:
    """Whether a block holds nothing but indexes. Raises IndexError if its shape is wrong.

    jh2 panics on a block that stops before a string, takes a table size after a field, and needs time in
    proportion to the block's size for each field.
    """
    at = fields = 0
    end, most_fields = len(block), limits.HEADER_FIELDS
    only_indexes = True
    while at < end:
        first = block[at]
        at += 1
        fields += 1
        if fields > most_fields:
            raise ProtocolError(f"there are over {most_fields} headers", Error.ENHANCE_YOUR_CALM)
        if first >= 0x80:
            if first == 0xFF:
                at = _rest_of_number(block, at)[1]
            continue
        only_indexes = False
        if 0x20 <= first < 0x40:
            # A block may begin with two table sizes.
            if fields > 2 or not 0x20 <= block[0] < 0x40:
                raise IndexError
            if first == 0x3F:
                at = _rest_of_number(block, at)[1]
            continue
        if first in (0x7F, 0x0F, 0x1F):
            at = _rest_of_number(block, at)[1]
        elif first in (0x40, 0x00, 0x10):
            at = _after_string(block, at)
        at = _after_string(block, at)
    if at > end:
        raise IndexError
    return only_indexes


def _after_string(block: bytes, at: int) -> int:
    size = block[at] & 0x7F
    if size < 0x7F:
        return at + 1 + size
    rest, at = _rest_of_number(block, at + 1)
    return at + size + rest


def _rest_of_number(block: bytes, at: int) -> tuple[int, int]:
    """What a number adds to its full prefix, and where it ends."""
    value = 0
    for shift in (0, 7, 14, 21):
        digit = block[at]
        at += 1
        value |= (digit & 0x7F) << shift
        if digit < 0x80:
            return value, at
    raise IndexError
