"""Requests, from JSON to protobuf, in steps that are short whatever the request.

Python's protobuf guesses where etcd refuses: it drops the characters of a key that are not base64, reads `[]`
as an empty message and rounds 64-bit numbers. A guess could write the wrong key, so each value is held to
etcd's rules here.
"""

import json
import re
from binascii import a2b_base64
from collections.abc import Generator
from decimal import Decimal
from functools import cache
from typing import Any, Final, NamedTuple, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import EncodeError, Message

from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._gateway.answers import refusal

T = TypeVar("T")
Steps = Generator[None, None, T]

_NUMBER: Final = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_STRUCTURE: Final = re.compile(rb'\\.|["{}]', re.DOTALL)
_MAX_DIGITS: Final = 20
_LONGEST_NUMBER: Final = 1_000
_BYTES_PER_STEP: Final = 256 << 10
_PLAIN_BYTES: Final = 16 << 10
_FIELDS_PER_STEP: Final = 64
_ESCAPES_PER_VALUE: Final = 10
"""This many cost the JSON parser about as much as one value."""
_TO_STANDARD_BASE64: Final = str.maketrans("-_+/", "+/!!")


class _Number(str):
    """A JSON number as it was written. Most are never needed, and a long one is slow to convert."""

    __slots__ = ()


def _not_json(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


# An object becomes a tuple of its pairs, which keeps a repeated name in sight.
_DECODER: Final = json.JSONDecoder(
    object_pairs_hook=tuple, parse_float=_Number, parse_int=_Number, parse_constant=_not_json
)


def decode(kind: type[Message], body: bytearray, max_values: int) -> Steps[bytes]:
    """As in etcd, no JSON at all is an empty request, and what follows the first value is ignored.

    Raises `RpcError`.
    """
    values, start = 0, None
    for at in range(0, len(body), _BYTES_PER_STEP):
        # The parser takes the whole text in one step, so its work is bounded beforehand.
        part = body[at : at + _BYTES_PER_STEP]
        values += sum(map(part.count, b",[{")) + part.count(b"\\") // _ESCAPES_PER_VALUE
        if values > max_values:
            raise refusal(Code.RESOURCE_EXHAUSTED, f"the request has more than {max_values} JSON values")
        if start is None and (rest := part.lstrip(b" \t\r\n")):
            start = at + len(part) - len(rest)
        yield
    if start is None:
        return b""
    try:
        text = body.decode()
        yield
        document, _ = _DECODER.raw_decode(text, start)
        del text
        yield from _fill(message := kind(), document, "the request")
        del document
        yield
        return message.SerializeToString()
    except ValueError as error:
        raise refusal(Code.INVALID_ARGUMENT, f"bad JSON: {error}") from None
    except (RecursionError, ArithmeticError, EncodeError):
        raise refusal(Code.INVALID_ARGUMENT, "bad JSON: it nests too deeply, or a number is absurd") from None


class _Field(NamedTuple):
    """A descriptor's own attributes are slow to read."""

    name: str
    is_list: bool
    is_message: bool
    is_bytes: bool
    oneof: str | None
    descriptor: FieldDescriptor


@cache
def _fields_by_spelling(descriptor: Any) -> dict[str, _Field]:
    return {
        spelling: _Field(
            name=field.name,
            is_list=field.is_repeated,
            is_message=field.message_type is not None,
            is_bytes=field.type == field.TYPE_BYTES,
            oneof=field.containing_oneof and field.containing_oneof.name,
            descriptor=field,
        )
        for field in descriptor.fields
        for spelling in (field.name, field.json_name)
    }


def _fill(message: Message, document: object, where: str) -> Steps[None]:
    if type(document) is not tuple:
        raise ValueError(f"{where} must be an object")
    message.SetInParent()
    fields = _fields_by_spelling(message.DESCRIPTOR)
    seen: set[str] = set()
    for position, (spelling, value) in enumerate(document, 1):
        if not position % _FIELDS_PER_STEP:
            yield
        if (field := fields.get(spelling)) is None:
            continue
        name, is_list, is_message, is_bytes, oneof, descriptor = field
        if name in seen:
            raise ValueError(f'"{name}" is given twice')
        if value is None:
            pass
        elif is_list:
            if type(value) is not list:
                raise ValueError(f'"{name}" must be a list')
            items = getattr(message, name)
            for item in value:
                yield
                if is_message:
                    yield from _fill(items.add(), item, f'"{name}"')
                elif (scalar := (yield from _scalar(item, descriptor))) is not None:
                    items.append(scalar)
        elif oneof and seen and (other := message.WhichOneof(oneof)):
            raise ValueError(f'"{name}" cannot be given with "{other}"')
        elif is_message:
            yield from _fill(getattr(message, name), value, f'"{name}"')
        elif is_bytes and (plain := _from_plain_base64(value)):
            setattr(message, name, plain)
        elif (scalar := (yield from _scalar(value, descriptor))) is not None:
            setattr(message, name, scalar)  # It raises ValueError for a number out of range.
        seen.add(name)


def _from_plain_base64(text: object) -> bytes | None:
    """Nearly every key and value is short, padded and in the standard alphabet. None for any other."""
    if type(text) is not str or len(text) > _PLAIN_BYTES or len(text) % 4 or text.endswith("==="):
        return None
    try:
        return a2b_base64(text, strict_mode=True)
    except ValueError:
        return None


def _scalar(value: object, field: FieldDescriptor) -> Steps[object]:
    """None for an enum name that is not known, which etcd skips as it does an unknown field."""
    result: object
    if field.type == field.TYPE_BYTES:
        result, expected = (yield from _from_base64(value)) if type(value) is str else None, "base64"
    elif field.enum_type is not None and type(value) is str:
        named = field.enum_type.values_by_name.get(value)
        return named and named.number
    elif field.type == field.TYPE_BOOL:
        result, expected = value if type(value) is bool else None, "true or false"
    elif field.type == field.TYPE_STRING:
        result, expected = value if type(value) is str else None, "a string"
    else:
        result, expected = _whole_number(value), "a whole number"
    if result is None:
        raise ValueError(f'"{field.name}" must be {expected}')
    return result


def _from_base64(text: str) -> Steps[bytes | None]:
    """In one alphabet. Line breaks are skipped, but count toward the length that says if padding is due."""
    for_urls = "-" in text or "_" in text
    parts, digits = [], ""
    try:
        for at in range(0, len(text), _BYTES_PER_STEP):
            part = text[at : at + _BYTES_PER_STEP].replace("\r", "").replace("\n", "")
            digits += part.translate(_TO_STANDARD_BASE64) if for_urls else part
            if at + _BYTES_PER_STEP < len(text):
                whole = max(0, len(digits) - 1) // 4 * 4  # The last group stays, since it may be padded.
                if "=" in digits[:whole]:
                    return None
                parts.append(a2b_base64(digits[:whole], strict_mode=True))
                digits = digits[whole:]
                yield
        if len(text) % 4:
            if "=" in digits:
                return None
            digits += "=" * (-len(digits) % 4)
        if len(digits) % 4 or "=" in digits[:-2]:
            return None
        parts.append(a2b_base64(digits, strict_mode=True))
    except ValueError:
        return None
    return b"".join(parts)


def _whole_number(value: object) -> int | None:
    if not (isinstance(value, str) and len(value) <= _LONGEST_NUMBER and _NUMBER.fullmatch(value)):
        return None
    number = Decimal(value)
    return int(number) if number.adjusted() < _MAX_DIGITS and number == number.to_integral_value() else None


class ObjectFinder:
    """Finds where each JSON object ends, in a body that holds several and is still arriving."""

    def __init__(self) -> None:
        self._scanned = 0
        self._depth = 0
        self._in_string = False

    def end_of_first(self, data: bytearray) -> int | None:
        """Between calls, `data` may grow. Once an end is found, the caller removes the bytes up to it."""
        for token in _STRUCTURE.finditer(data, self._scanned):
            self._scanned = token.end()
            if token[0] == b'"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if token[0] == b"{" else -1
                if self._depth <= 0:
                    self._scanned = self._depth = 0
                    return token.end()
        # The last byte may be a backslash whose other half is yet to come.
        self._scanned = max(self._scanned, len(data) - 1)
        return None
