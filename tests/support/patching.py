"""Changes a proxy's process from the inside, before it starts."""

import os
from pathlib import Path


def running_first(source, folder):
    """The environment in which Python runs `source` as it starts. It is kept in `folder`."""
    Path(folder, "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
