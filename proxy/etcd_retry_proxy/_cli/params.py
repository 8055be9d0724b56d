"""Flag types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from etcd_retry_proxy._config.units import parse_duration, parse_size

_T = TypeVar("_T")


class _Parsed(click.ParamType[_T]):
    """A value that a function reads from text, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], _T]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> _T:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _Path(click.ParamType[Path | None]):
    """A path, without the spaces or the carriage return that an environment file can leave on it."""

    name = "path"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> Path | None:
        return Path(text) if (text := str(value).strip()) else None


class _Text(click.ParamType[str]):
    """Text that is taken whole from a variable. Click would split a repeatable flag's at spaces."""

    name = "text"
    envvar_list_splitter = "\0"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value)


class Word(click.Choice[str]):
    """One of a few words, in any letter case."""

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> str:
        typed = str(value).strip().lower()
        spelled = {choice.lower(): choice for choice in self.choices}
        return super().convert(spelled.get(typed, typed), param, ctx)


class OneLineErrors(click.Command):
    """Reports a bad flag without the usage text, since a container's log shows its last line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise BadSettings(error.format_message()) from None


class BadSettings(click.ClickException):
    exit_code = 2


def printable(text: str) -> str:
    """A member's or a user's text, unable to move the terminal's cursor or to forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


DURATION = _Parsed("duration", parse_duration)
SIZE = _Parsed("size", parse_size)
PATH = _Path()
TEXT = _Text()
