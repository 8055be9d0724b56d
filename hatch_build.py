"""Records the commit in each package, and compiles the modules that every call passes through, with mypyc.

The same source also runs interpreted, at more CPU for a call. That is what an editable install gets, and what
a wheel holds if the machine cannot compile. `docs/development.md` has the rules for this code.

    PROXY_CALL_PATH=compiled       fail if it cannot be compiled
    PROXY_CALL_PATH=interpreted    do not try
    SOURCE_COMMIT=...              the commit, for source that is no git checkout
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
# `_version.py` reads it.
_STAMP = f"{_PACKAGE}/COMMIT"
_COMMIT = re.compile(r"[0-9a-f]{7,64}(-dirty)?")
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


class BuildHook(BuildHookInterface):
    _scratch: tempfile.TemporaryDirectory | None = None

    def initialize(self, version, build_data):
        if version == "editable":
            return
        wanted = os.environ.get("PROXY_CALL_PATH", "").strip().lower()
        if wanted not in ("", "compiled", "interpreted"):
            sys.exit(f"PROXY_CALL_PATH is {wanted!r}; expected compiled or interpreted")
        # In the checkout, a compiled module would hide later edits of its source, and a stamp would go stale.
        self._scratch = tempfile.TemporaryDirectory()
        folder, is_wheel = Path(self._scratch.name), self.target_name == "wheel"
        # A source package has its stamp already.
        if not Path(self.root, "proxy", _STAMP).exists() and (commit := _commit_of(Path(self.root))):
            (folder / "COMMIT").write_text(f"{commit}\n")
            build_data["force_include"][str(folder / "COMMIT")] = _STAMP if is_wheel else f"proxy/{_STAMP}"
        if is_wheel and wanted != "interpreted":
            self._compile(folder, build_data, must=wanted == "compiled")

    def _compile(self, folder, build_data, *, must):
        shutil.copytree(Path(self.root, "proxy", _PACKAGE), folder / _PACKAGE)
        sources = [f"{_PACKAGE}/{name}.py" for name in self.config["modules"]]
        level = os.environ.get("MYPYC_OPT_LEVEL", "2")
        script = _SETUP.format(arguments=_MYPY_FLAGS + sources, level=level, package=_PACKAGE)
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=False
        )
        output = done.stdout + done.stderr
        if done.returncode or _CHANGED_MEANING.search(output):
            if must:
                sys.exit(
                    f"{output}The call path was not compiled. That needs gcc and Python's headers. "
                    "To do without, at more CPU for a call, set PROXY_CALL_PATH=interpreted."
                )
            print(f"{output}The call path was not compiled, so it will run interpreted.")
            return
        for library in (folder / _PACKAGE).rglob("*.so"):
            build_data["force_include"][str(library)] = str(library.relative_to(folder))
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        if self._scratch is not None:
            self._scratch.cleanup()


def _commit_of(root):
    """Empty if it is not known. It ends in `-dirty` if the checkout differs from it."""

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=root, text=True, stderr=subprocess.DEVNULL)

    # Source that was copied into another project's repository must not take that one's commit.
    if (root / ".git").exists():
        try:
            changes = git("status", "--porcelain", "--untracked-files=normal")
            return git("rev-parse", "HEAD").strip() + ("-dirty" if changes else "")
        except (OSError, subprocess.CalledProcessError):
            pass
    given = os.environ.get("SOURCE_COMMIT", "").strip().lower()
    if given and not _COMMIT.fullmatch(given):
        sys.exit(f"SOURCE_COMMIT is {given!r}; expected what `git rev-parse HEAD` prints")
    return given
