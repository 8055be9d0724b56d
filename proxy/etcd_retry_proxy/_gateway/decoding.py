"""Requests, from JSON to protobuf.

Python's protobuf guesses where etcd refuses: it drops the characters of a key that are not base64, reads `[]`
as an empty message and rounds 64-bit numbers. A guess could write the wrong key, so each value is first held
to etcd's rules here.
"""

import json
import re
from decimal import Decimal
from functools import cache
from typing import Any, Final

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._gateway.answers import refusal

_NUMBER: Final = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BASE64: Final = re.compile(r"([A-Za-z0-9+/]*+|[A-Za-z0-9_-]*+)(={0,2})")
_STRUCTURE: Final = re.compile(rb'\\.|["{}]', re.DOTALL)
_MAX_DIGITS: Final = 20


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, which keeps a repeated name in sight."""


def _not_json(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER: Final = json.JSONDecoder(
    object_pairs_hook=_Object, parse_float=Decimal, parse_int=Decimal, parse_constant=_not_json
)


def decode(kind: type[Message], body: bytearray, max_values: int) -> bytes:
    """As in etcd, no JSON at all is an empty request, and what follows the first value is ignored.

    Raises `RpcError`.
    """
    if body.count(b",") + body.count(b"[") > max_values:
        raise refusal(Code.RESOURCE_EXHAUSTED, f"the request has more than {max_values} JSON values")
    try:
        if not (text := body.decode().lstrip(" \t\r\n")):
            return b""
        document, _ = _DECODER.raw_decode(text)
        message = json_format.ParseDict(_checked_object(document, kind.DESCRIPTOR, "the request"), kind())
    except (ValueError, json_format.ParseError) as error:
        raise refusal(Code.INVALID_ARGUMENT, f"bad JSON: {error}") from None
    except (RecursionError, ArithmeticError):
        raise refusal(Code.INVALID_ARGUMENT, "bad JSON: it nests too deeply, or a number is absurd") from None
    return message.SerializeToString()


@cache
def _fields_by_spelling(descriptor: Any) -> dict[str, FieldDescriptor]:
    return {name: field for field in descriptor.fields for name in (field.name, field.json_name)}


def _checked_object(document: object, descriptor: Any, where: str) -> dict[str, object]:
    if not isinstance(document, _Object):
        raise ValueError(f"{where} must be an object")
    fields = _fields_by_spelling(descriptor)
    checked: dict[str, object] = {}
    for name, value in document:
        if (field := fields.get(name)) is None:
            continue
        if field.name in checked:
            raise ValueError(f'"{field.name}" is given twice')
        if value is None:
            checked[field.name] = None
        elif not field.is_repeated:
            checked[field.name] = _checked_value(value, field)
        elif type(value) is list:
            items = (_checked_value(item, field) for item in value)
            checked[field.name] = [item for item in items if item is not None]
        else:
            raise ValueError(f'"{field.name}" must be a list')
    return checked


def _checked_value(value: object, field: FieldDescriptor) -> object:
    """None for an enum name that is not known, which etcd skips as it does an unknown field."""
    where = f'"{field.name}"'
    if field.message_type is not None:
        return _checked_object(value, field.message_type, where)
    if field.enum_type is not None and isinstance(value, str):
        return value if value in field.enum_type.values_by_name else None
    if field.type == field.TYPE_BOOL:
        valid, expected = isinstance(value, bool), "true or false"
    elif field.type == field.TYPE_STRING:
        valid, expected = isinstance(value, str), "a string"
    elif field.type == field.TYPE_BYTES:
        if isinstance(value, str):
            value = value.replace("\r", "").replace("\n", "") if _is_base64(value) else None
        valid, expected = isinstance(value, str), "base64"
    else:
        value = _whole_number(value)
        valid, expected = value is not None, "a whole number"
    if not valid:
        raise ValueError(f"{where} must be {expected}")
    return value


def _is_base64(text: str) -> bool:
    """In one alphabet. Line breaks are skipped, but count toward the length that says if padding is due."""
    match = _BASE64.fullmatch(text.replace("\r", "").replace("\n", ""))
    if match is None:
        return False
    digits, padding = match.end(1), len(match[2])
    return (digits + padding) % 4 == 0 if len(text) % 4 == 0 else not padding and digits % 4 != 1


def _whole_number(value: object) -> int | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = Decimal(value)
    if isinstance(value, Decimal) and value.adjusted() < _MAX_DIGITS and value == value.to_integral_value():
        return int(value)
    return None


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
