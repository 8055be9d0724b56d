"""Flag types that several commands share."""

import click
import durationpy


class _Duration(click.ParamType):
    """A Go duration, as seconds."""

    name = "duration"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = "".join(str(value).lower().split())
        try:
            seconds = durationpy.from_str(text).total_seconds()
        except (durationpy.DurationError, OverflowError):
            seconds = -1
        # durationpy reads "mm" as months and skips a trailing number, as in "1m30".
        if seconds < 0 or "mm" in text or (text != "0" and not text[-1:].isalpha()):
            self.fail(f"{value!r} is not a duration; expected a form like 500ms, 10s or 1m30s", param, ctx)
        return seconds


DURATION = _Duration()
