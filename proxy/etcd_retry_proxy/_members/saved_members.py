"""The member list in `--state-dir`, which lets a proxy start while its only seed is away."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._core.cluster.discovery import may_dial
from etcd_retry_proxy._core.records import Emit, Problem

_FORMAT: Final = 1


@dataclass(frozen=True, slots=True)
class _File:
    """A stored format: every later release must read it."""

    format: int
    cluster_id: str
    seeds: list[str]
    endpoints: list[str]


def _parse(text: bytes) -> _File:
    match json.loads(text):
        case {"format": int(number)} if number != _FORMAT:
            raise ValueError(f"it has format {number}, and this release reads format {_FORMAT}")
        case {"format": 1, "cluster_id": str(cluster_id), "seeds": list(seeds), "endpoints": list(urls)} if (
            re.fullmatch("[0-9a-f]{1,16}", cluster_id) and all(isinstance(url, str) for url in seeds + urls)
        ):
            return _File(_FORMAT, cluster_id, seeds, urls)
    raise ValueError("it needs a format, a cluster_id in hex, and lists of URLs as seeds and endpoints")


class SavedMembers:
    def __init__(self, folder: Path, seeds: Sequence[Address], emit: Emit) -> None:
        self._path = folder / "members.json"
        self._seeds = seeds
        self._emit = emit
        self._content: _File | None = None
        self.cluster_id: int | None = None
        self.endpoints: list[Address] = []
        try:
            self._load()
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError) as error:
            emit(Problem("ignoring the saved member list", f"{self._path}: {' '.join(str(error).split())}"))

    def _load(self) -> None:
        content = _parse(self._path.read_bytes())
        if not any(str(seed) in (*content.seeds, *content.endpoints) for seed in self._seeds):
            raise ValueError("it was saved for other --endpoints")
        addresses = [parse_endpoint(url) for url in content.endpoints]
        self.endpoints = [address for address in addresses if may_dial(address, self._seeds)]
        self.cluster_id = int(content.cluster_id, 16)
        self._content = content

    async def save(self, cluster_id: int, endpoints: Sequence[Address]) -> None:
        content = _File(
            format=_FORMAT,
            cluster_id=f"{cluster_id:x}",
            seeds=[str(seed) for seed in self._seeds],
            endpoints=[str(endpoint) for endpoint in endpoints],
        )
        if content != self._content:
            try:
                await asyncio.to_thread(self._write, content)
                self._content = content
            except OSError as error:
                self._emit(Problem("cannot save the member list", f"{self._path}: {error.strerror}"))

    def _write(self, content: _File) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
            draft = Path(scratch, self._path.name)
            with draft.open("w") as file:
                print(json.dumps(asdict(content), indent=2), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path)
