"""The settings in effect, spelled as their flags take them."""

from dataclasses import fields
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._config.units import format_duration, format_size

_NOT_FLAGS: Final = ("password", "warnings", "timing", "max_slots")
_DURATIONS: Final = ("retry_window", "join_window", "drain_timeout", "slow_call")


def describe(settings: Settings) -> dict[str, str]:
    """Each flag that has a value, by its name. The password is left out."""
    described = {}
    for field in fields(settings):
        if field.name not in _NOT_FLAGS and (text := spell(field.name, getattr(settings, field.name))):
            described[field.name.replace("_", "-")] = text
    return described


def spell(name: str, value: object) -> str:
    """A setting as a user would type it, or nothing if it is unset or off."""
    match value:
        case None | False:
            return ""
        case True:
            return "true"
        case int() | float() if name in _DURATIONS:
            return format_duration(value)
        case int() if name.endswith("_bytes"):
            return format_size(value)
        case int() if name == "cluster_id":
            return f"{value:x}"
        case tuple():
            return ",".join(map(str, value))
        case frozenset():
            return ",".join(sorted(value))
    return str(value)
