"""Programs kept in a per-user cache, fetched or built once."""

import asyncio
import fcntl
import hashlib
import os
import platform
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etcd_retry_proxy._lab.process import LocalError

CONDA_ETCD = "etcd==3.4.16"


def cached(name: str, recipe: bytes, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` made for this `recipe`. One process fills it, and any others wait."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "etcd-retry-proxy"
    key = hashlib.sha256(f"{platform.system()} {platform.machine()} ".encode() + recipe).hexdigest()[:12]
    folder = root / f"{name}-{key}"
    # A conda environment has its own path written into it, so it cannot be renamed into place.
    complete = folder / ".complete"
    if not complete.exists():
        root.mkdir(parents=True, exist_ok=True)
        with (root / f"{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                complete.touch()
    return folder


def conda_program(spec: str, program: str) -> Path:
    """A program of the conda-forge package `spec`, such as `etcd==3.4.16`. Fetching it needs py-rattler."""

    async def install(prefix: Path) -> None:
        import rattler  # Optional, and a warm cache does not need it.

        records = await rattler.solve(
            ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    def fill(prefix: Path) -> None:
        # This thread may already run an event loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, install(prefix)).result()

    return cached(spec.partition("=")[0], spec.encode(), fill) / "bin" / program


def find_etcd() -> Path:
    """`etcd` on PATH, or else conda-forge's build."""
    if found := shutil.which("etcd"):
        return Path(found)
    try:
        return conda_program(CONDA_ETCD, "etcd")
    except ImportError:
        raise LocalError(
            "there is no etcd on PATH; pass --etcd PATH, or `pip install py-rattler` to have one fetched"
        ) from None
    except Exception as error:  # py-rattler's errors have no common base.
        raise LocalError(f"fetching etcd from conda-forge failed ({error}); pass --etcd PATH") from error
