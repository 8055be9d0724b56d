"""Builds everything that a release consists of, into `dist`. It publishes nothing.

    python -m tools.dist              keep the versions that are pinned
    python -m tools.dist --upgrade    take the newest that pyproject.toml allows

Either way the pins in `deploy/image` gain what the wheel has come to need, and lose what it no longer does.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tools import toolchain

_NAME = "etcd-retry-proxy"
_HEADER = "# {}\n# Written by `make dist`; `make dist UPGRADE=1` takes newer versions.\n"
_UV = (sys.executable, "-m", "uv", "--quiet")
_CYCLONEDX = (
    *_UV,
    "tool",
    "run",
    f"--python={sys.executable}",
    "--from=cyclonedx-bom>=9,<10",
    "cyclonedx-py",
)
# The Dockerfile's base image has this Python and glibc, and builds no package but ours.
_IN_THE_IMAGE = ("--python-version=3.11", "--only-binary=:all:")
_X86_64, _ARM64 = (f"--python-platform={machine}-manylinux_2_36" for machine in ("x86_64", "aarch64"))


def build(project: Path, *, upgrade: bool) -> list[Path]:
    """A build that fails leaves `dist` as it was."""
    image, dist = project / "deploy/image", project / "dist"
    # First, so that a change of the pins shows in the commit that the packages name.
    _update_pins(project, upgrade=upgrade)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        made = scratch / "dist"
        _build_packages(project, scratch, made)
        shutil.copy(image / "requirements.txt", made)
        _run(toolchain.path("helm"), "package", project / "deploy/helm" / _NAME, f"--destination={made}")
        _write_bill_of_materials(project, scratch, made)
        (made / "SHA256SUMS").write_text(
            "".join(
                f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n"
                for file in sorted(made.iterdir())
            )
        )
        if dist.exists():
            shutil.rmtree(dist)
        shutil.copytree(made, dist)
    return sorted(dist.iterdir())


def _update_pins(project: Path, *, upgrade: bool) -> None:
    declared = tomllib.loads((project / "pyproject.toml").read_text())
    for name, purpose, needs in (
        ("requirements.txt", "Everything that the image runs.", declared["project"]["dependencies"]),
        (
            "build-requirements.txt",
            "What builds the wheel. None of it reaches the image.",
            declared["build-system"]["requires"],
        ),
    ):
        file = project / "deploy/image" / name
        pins = _resolve(needs, "" if upgrade else file.read_text(), _X86_64)
        if _resolve(needs, pins, _ARM64) != pins:
            sys.exit(f"{name} cannot serve both x86-64 and arm64: a pinned version lacks a wheel for one")
        file.write_text(_HEADER.format(purpose) + pins)


def _resolve(needs: list[str], preferred: str, platform: str) -> str:
    """The pins, with the hashes of their files for every platform, and no word of the index."""
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as output:
        Path(output.name).write_text(preferred)
        form = ("--generate-hashes", "--no-header", "--no-annotate", f"--output-file={output.name}")
        _run(*_UV, "pip", "compile", "-", *_IN_THE_IMAGE, platform, *form, stdin="\n".join(needs))
        return Path(output.name).read_text()


def _build_packages(project: Path, scratch: Path, made: Path) -> None:
    """The wheel is built from the source package, which proves that to be complete."""
    python = _environment(scratch / "builder", project / "deploy/image/build-requirements.txt")
    hatchling = (python, "-m", "hatchling", "build", f"--directory={made}")
    _run(*hatchling, "--target=sdist", cwd=project)
    [source_package] = made.iterdir()
    _run("tar", "--extract", "--file", source_package, cwd=scratch)
    _run(*hatchling, "--target=wheel", cwd=scratch / source_package.name.removesuffix(".tar.gz"))


def _write_bill_of_materials(project: Path, scratch: Path, made: Path) -> None:
    """It describes a real installation from the files in `made`."""
    python = _environment(scratch / "installed", made / "requirements.txt")
    # Installed by its path, the wheel would be listed with that path.
    _run(
        *_UV,
        "pip",
        "install",
        f"--python={python}",
        "--no-index",
        "--no-cache",
        f"--find-links={made}",
        _NAME,
    )
    first, *rest = _run(python.with_name(_NAME), "--version").splitlines()
    version = first.split()[-1]
    subject = (f"--pyproject={project / 'pyproject.toml'}", "--output-reproducible", "--spec-version=1.6")
    bill = json.loads(_run(*_CYCLONEDX, "environment", *subject, python))
    for component in (*bill["components"], *bill["metadata"]["tools"]["components"]):
        # These can name the index that a package came from.
        component.pop("externalReferences", None)
    [wheel] = made.glob("*.whl")
    # pyproject.toml holds none of these.
    bill["metadata"]["component"] |= {
        "version": version,
        "hashes": [{"alg": "SHA-256", "content": hashlib.sha256(wheel.read_bytes()).hexdigest()}],
        "properties": [{"name": f"{_NAME}:commit", "value": line.split()[-1]} for line in rest],
    }
    (made / f"{_NAME}-{version}.cdx.json").write_text(json.dumps(bill, indent=2) + "\n")


def _environment(folder: Path, pins: Path) -> Path:
    """Returns the Python of a new environment that holds just these pins."""
    python = folder / "bin/python"
    _run(sys.executable, "-m", "venv", "--without-pip", folder)
    options = ("--require-hashes", "--only-binary=:all:", f"--requirement={pins}")
    _run(*_UV, "pip", "install", f"--python={python}", *options)
    return python


def _run(*command: str | Path, cwd: Path | None = None, stdin: str = "") -> str:
    env = {"PROXY_CALL_PATH": "compiled"} | os.environ
    env.pop("PYTHONPATH", None)  # What it names would pass for installed.
    done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}failed: {' '.join(map(str, command))}")
    return done.stdout


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--upgrade"]):
        sys.exit(__doc__)
    print(*build(Path(__file__).parents[1], upgrade=bool(sys.argv[1:])), sep="\n")
