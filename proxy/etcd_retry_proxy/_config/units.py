"""Durations and sizes, as people write them."""

import re
from typing import Final

import durationpy

_SIZE: Final = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?(?:([kmg])(i?))?b?")


def parse_duration(typed: str) -> float:
    """Read a Go duration as seconds. Raises ValueError."""
    text = re.sub(r"(?<=[a-z]) +| +(?=[a-z])", "", typed.strip().lower())
    try:
        seconds: float = durationpy.from_str(text).total_seconds()
    except (durationpy.DurationError, OverflowError):
        seconds = -1
    # durationpy reads "mm" as months, where it is more likely a slip for "ms".
    if seconds < 0 or "mm" in text:
        raise ValueError(f"{typed!r} is not a duration; expected a form like 500ms, 10s or 1m30s")
    return seconds


def format_duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("m", 60)):
        if seconds and seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


def parse_size(typed: str) -> int:
    """Read a count of bytes, with or without a unit. Kubernetes spells MiB as Mi. Raises ValueError."""
    size = 0.0
    if match := _SIZE.fullmatch(typed.strip().lower()):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** " kmg".index(prefix or " ")
    if not 1 <= size < 2**31:
        raise ValueError(f"{typed!r} is not a size under 2GiB; expected a form like 16MiB or 1048576")
    return int(size)


def format_size(size: int) -> str:
    for unit, length in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size % length == 0:
            return f"{size // length}{unit}"
    return str(size)
