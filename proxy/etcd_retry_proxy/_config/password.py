"""The password of `--user`."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Secret:
    """Text that stays out of anything that prints the settings."""

    _text: str = field(repr=False)
    file: Path | None = None

    def get_secret_value(self) -> str:
        return self._text

    def read_again(self) -> str:
        """Take what its file holds now, if it has one. Otherwise keep the text, and say why."""
        if self.file is None:
            return ""
        try:
            text = self.file.read_text(encoding="utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            return f"--password-file: cannot read {str(self.file)!r}: {cause}"
        if not text:
            return f"--password-file: {str(self.file)!r} is empty"
        self._text = text
        return ""
