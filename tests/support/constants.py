"""Lets a test reach in seconds what takes the proxy minutes."""

import contextlib
import os
import tempfile
from pathlib import Path


@contextlib.contextmanager
def replaced_constants(module, constants):
    """Yields the environment for a proxy in which `module` has these values."""
    assert constants.keys() <= vars(module).keys()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(
            f"import {module.__name__} as module\nvars(module).update({constants!r})\n"
        )
        yield {"PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}
