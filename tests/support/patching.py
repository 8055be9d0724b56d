"""Changes a proxy's process from the inside, before it starts."""

import contextlib
import os
import tempfile
from pathlib import Path


def running_first(source, folder):
    """The environment in which Python runs `source` as it starts. It is kept in `folder`."""
    Path(folder, "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@contextlib.contextmanager
def replaced_constants(module, constants):
    """Yields the environment in which `module` has these values, so that minutes can pass in seconds."""
    assert constants.keys() <= vars(module).keys()
    assert module.__file__.endswith(".py"), "a compiled module would keep its own values"
    with tempfile.TemporaryDirectory() as folder:
        source = f"import {module.__name__} as module\nvars(module).update({constants!r})\n"
        yield running_first(source, folder)
