"""The release. It is written here because asking `importlib.metadata` would slow every start."""

from pathlib import Path

VERSION = "0.2.0"

_STAMP = Path(__file__).with_name("COMMIT")
COMMIT = _STAMP.read_text().strip() if _STAMP.exists() else ""
"""The commit that the package was built from, as `hatch_build.py` recorded it. Empty if it is not known."""
