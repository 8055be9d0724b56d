"""The log: an event's name and its fields on one line of stderr, as logfmt or JSON."""

import atexit
import io
import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Final

from etcd_retry_proxy._telemetry.stderr import QueuedOutput

_DRAIN_SECONDS: Final = 1.0
_NEEDS_QUOTES: Final = re.compile(r'[ ="]')


class Log:
    def __init__(self) -> None:
        self._logger = logging.getLogger("etcd_retry_proxy")
        self._output: QueuedOutput | None = None

    def configure(self, log_format: str, level: str) -> None:
        """Take over stderr, for our own log, that of the libraries, and whatever Python itself prints."""
        self._output = QueuedOutput(2, lambda lines: self.warning("log lines were dropped", lines=lines))
        atexit.register(self._output.drain, _DRAIN_SECONDS)
        sys.stderr = io.TextIOWrapper(self._output, "utf-8", "backslashreplace", line_buffering=True)
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_Json() if log_format == "json" else _Logfmt())
        logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
        logging.captureWarnings(True)
        self._logger.setLevel(level.upper())

    @property
    def dropped_lines(self) -> int:
        return self._output.dropped_lines if self._output else 0

    def at(self, level: int, event: str, /, **fields: object) -> None:
        self._logger.log(level, event, extra={"fields": fields})

    def info(self, event: str, /, **fields: object) -> None:
        self.at(logging.INFO, event, **fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self.at(logging.WARNING, event, **fields)


log: Final = Log()


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record), default=str)

    def fields(self, record: logging.LogRecord) -> dict[str, object]:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return fields


class _Logfmt(_Json):
    def format(self, record: logging.LogRecord) -> str:
        return " ".join(f"{name}={_logfmt(value)}" for name, value in self.fields(record).items())


def _logfmt(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not text.isprintable():
        # Escaped, a member's or a user's text can neither move the terminal's cursor nor forge a line.
        return json.dumps(text)
    return json.dumps(text, ensure_ascii=False) if _NEEDS_QUOTES.search(text) else text
