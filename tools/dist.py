"""Builds the wheel and the image's pinned requirements, into `dist`.

    python -m tools.dist              keep the versions that are pinned
    python -m tools.dist --upgrade    take the newest that pyproject.toml allows

Either way the pins in `deploy/image` gain what the wheel has come to need, and lose what it no longer does.
"""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

_HEADER = "# {}\n# Written by `make dist`; `make dist UPGRADE=1` takes newer versions.\n"


def build(project: Path, *, upgrade: bool) -> list[Path]:
    dist, image = project / "dist", project / "deploy/image"
    for earlier in dist.glob("etcd_retry_proxy-*.whl"):
        earlier.unlink()
    output = _python("build", "--wheel", "--outdir", dist, project)
    [wheel] = dist.glob("etcd_retry_proxy-*.whl")
    if wheel.name.endswith("-any.whl"):
        print(output, file=sys.stderr)  # It says why nothing was compiled.

    builders = tomllib.loads((project / "pyproject.toml").read_text())["build-system"]["requires"]
    for name, purpose, needs in (
        ("requirements.txt", "Everything that the image runs.", [wheel]),
        ("build-requirements.txt", "What builds the wheel. None of it reaches the image.", builders),
    ):
        pins = _resolve(needs, None if upgrade else image / name)
        (image / name).write_text(_HEADER.format(purpose) + "".join(f"{pin}\n" for pin in pins))
    return [wheel, Path(shutil.copy(image / "requirements.txt", dist))]


def _resolve(needs: list[str] | list[Path], pinned: Path | None) -> list[str]:
    # The Dockerfile builds no package but ours, so only wheels will do.
    options = ["--dry-run", "--ignore-installed", "--only-binary=:all:", "--quiet", "--report=-"]
    if pinned:
        options.append(f"--constraint={pinned}")
    report = json.loads(_python("pip", "install", *options, *needs))
    packages = (entry["metadata"] for entry in report["install"] if not entry["is_direct"])
    return sorted((f"{package['name']}=={package['version']}" for package in packages), key=str.lower)


def _python(module: str, *arguments: str | Path) -> str:
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}{module} failed")
    return done.stdout


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--upgrade"]):
        sys.exit(__doc__)
    print(*build(Path(__file__).parents[1], upgrade=bool(sys.argv[1:])), sep="\n")
