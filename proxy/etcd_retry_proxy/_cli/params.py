"""Flag types that several commands share."""

import contextlib
import re
from pathlib import Path

import click
import durationpy
from pydantic import ByteSize, TypeAdapter, ValidationError


class _Duration(click.ParamType[float]):
    """A Go duration, as seconds."""

    name = "duration"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = re.sub(r"(?<=[a-z]) +| +(?=[a-z])", "", str(value).strip().lower())
        try:
            seconds = durationpy.from_str(text).total_seconds()
        except (durationpy.DurationError, OverflowError):
            seconds = -1
        # durationpy reads "mm" as months, where it is more likely a slip for "ms".
        if seconds < 0 or "mm" in text:
            self.fail(f"{value!r} is not a duration; expected a form like 500ms, 10s or 1m30s", param, ctx)
        return seconds


class _Size(click.ParamType[int]):
    """A count of bytes, with or without a unit."""

    name = "size"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> int:
        # Kubernetes spells MiB as Mi.
        text = re.sub(r"i$", "ib", str(value).strip().lower())
        size = 0
        # pydantic would read "1,024" as 1, and "16 M B" as 16.
        if re.fullmatch(r"[\d.]+ ?[a-z]*", text):
            with contextlib.suppress(ValidationError):
                size = TypeAdapter(ByteSize).validate_python(text)
        if not 0 < size < 2**31:
            self.fail(
                f"{value!r} is not a size under 2GiB; expected a form like 16MiB or 1048576", param, ctx
            )
        return int(size)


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
        return super().convert(str(value).strip().lower(), param, ctx)


class OneLineErrors(click.Command):
    """Reports a bad flag without the usage text, since a container's log shows its last line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise BadSettings(error.format_message()) from None


class BadSettings(click.ClickException):
    exit_code = 2


DURATION = _Duration()
SIZE = _Size()
PATH = _Path()
TEXT = _Text()
