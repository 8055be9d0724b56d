"""Compiles the modules that every call passes through, with mypyc, as the wheel is built.

The same source also runs interpreted, at about twice the CPU for a call. That is what an editable install
gets, and what a wheel holds if the machine cannot compile. `docs/development.md` has the rules for this code.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PACKAGE = "etcd_retry_proxy"
# The dependencies are absent here, and `make lint` is what checks the types.
_MYPY_FLAGS = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
# mypyc only warns where its code would not do what Python does.
_CHANGED_MEANING = re.compile(r"\.py:\d+: warning:")
_SETUP = """
from mypyc.build import mypycify
from setuptools import setup

extensions = mypycify({arguments!r}, opt_level={level!r}, debug_level="0", group_name="{package}._compiled")
setup(packages=[], ext_modules=extensions, script_args=["--quiet", "build_ext", "--inplace"])
"""


class CompileHook(BuildHookInterface):
    _folder: Path | None = None

    def initialize(self, version, build_data):
        if version == "editable":
            return
        # In the checkout, a compiled module would hide later edits of its source.
        folder = self._folder = Path(tempfile.mkdtemp())
        shutil.copytree(Path(self.root, "proxy", _PACKAGE), folder / _PACKAGE)
        sources = [f"{_PACKAGE}/{name}.py" for name in self.config["modules"]]
        level = os.environ.get("MYPYC_OPT_LEVEL", "2")
        script = _SETUP.format(arguments=_MYPY_FLAGS + sources, level=level, package=_PACKAGE)
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=False
        )
        output = done.stdout + done.stderr
        if done.returncode or _CHANGED_MEANING.search(output):
            print(f"{output}The call path was not compiled, so it will run interpreted.")
            return
        for library in (folder / _PACKAGE).rglob("*.so"):
            build_data["force_include"][str(library)] = str(library.relative_to(folder))
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        if self._folder is not None:
            shutil.rmtree(self._folder)
