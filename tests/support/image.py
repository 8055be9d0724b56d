"""The Dockerfile's steps, followed without a container engine. Its absolute paths move into a folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.support import QUICK_COMPILE

REPOSITORY = Path(__file__).parents[2]
_OUR_PATHS = re.compile(r"(?<![\w/])(/opt/|/src\b)")


class Image:
    """One folder stands for the file system, because a virtual environment cannot be moved."""

    def __init__(self, folder, source=REPOSITORY, **build_args):
        self._build_args, self.labels = build_args, {}
        self.root = folder / "root"
        self.context = folder / "context"
        self.config, self._args = {}, {}
        self._base = folder / "python"
        subprocess.run([sys.executable, "-m", "venv", self._base], check=True)
        for line in (REPOSITORY / ".dockerignore").read_text().splitlines():
            if line.startswith("!"):
                _copy(source / line[1:], self.context / line[1:])
        text = (REPOSITORY / "Dockerfile").read_text().replace("\\\n", "")
        for line in text.splitlines():
            if line and not line.startswith("#"):
                self._step(*line.split(maxsplit=1))

    def run(self, command):
        run = subprocess.run(
            command, cwd=self._cwd, env=self._args | self._env, capture_output=True, text=True, check=False
        )
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    def _step(self, instruction, argument):
        argument = _OUR_PATHS.sub(lambda path: f"{self.root}{path[1]}", argument)
        match instruction, argument.split():
            case "FROM", _:
                self._start_stage()
            case "ENV", pairs:
                self._env |= dict(pair.replace("$PATH", self._env["PATH"]).split("=", 1) for pair in pairs)
            case "WORKDIR", [folder]:
                self._cwd = Path(folder)
                self._cwd.mkdir(parents=True)
            case "COPY", ["--from=build", source, target]:
                _copy(self.root.with_name("build") / Path(source).relative_to(self.root), Path(target))
            case "COPY", [*sources, target]:
                for source in (self.context / name for name in sources):
                    _copy(source, self._cwd / target / ("" if source.is_dir() else source.name))
            case "RUN", _:
                self.run(["sh", "-c", argument])
            case "ARG", [pair]:
                name, _, default = pair.partition("=")
                self._args[name] = self._build_args.get(name, default)
            case "LABEL", pairs:
                self.labels |= dict(Template(pair).substitute(self._args).split("=", 1) for pair in pairs)
            case "USER" | "ENTRYPOINT" | "CMD", _:
                self.config[instruction] = argument
            case _:
                pytest.fail(f"this test cannot follow {instruction} {argument}")

    def _start_stage(self):
        if self.root.exists():
            self.root.rename(self.root.with_name("build"))
        self.root.mkdir()
        self._cwd, self._args = self.root, {}
        # Only what pip needs to find its index comes from outside.
        outside = {
            k: v for k, v in os.environ.items() if re.fullmatch(r"HOME|PIP_.*|SSL_.*|(?i:.*_proxy)", k)
        }
        self._env = outside | QUICK_COMPILE | {"PATH": f"{self._base}/bin:{os.defpath}"}


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)
