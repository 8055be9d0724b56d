"""The member list in `--state-dir`, which lets a proxy start while its only seed is away."""

import asyncio
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._core.cluster.discovery import may_dial
from etcd_retry_proxy._core.records import Emit, Problem


class _File(BaseModel):
    """A stored format: every later release must read it."""

    format: Literal[1]
    cluster_id: str = Field(pattern=r"^[0-9a-f]{1,16}$")
    seeds: list[str]
    endpoints: list[str]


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
        except (OSError, ValueError) as error:
            emit(Problem("ignoring the saved member list", f"{self._path}: {' '.join(str(error).split())}"))

    def _load(self) -> None:
        content = _File.model_validate_json(self._path.read_bytes())
        if not any(str(seed) in (*content.seeds, *content.endpoints) for seed in self._seeds):
            raise ValueError("it was saved for other --endpoints")
        addresses = [parse_endpoint(url) for url in content.endpoints]
        self.endpoints = [address for address in addresses if may_dial(address, self._seeds)]
        self.cluster_id = int(content.cluster_id, 16)
        self._content = content

    async def save(self, cluster_id: int, endpoints: Sequence[Address]) -> None:
        content = _File(
            format=1,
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
                print(content.model_dump_json(indent=2), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path)
