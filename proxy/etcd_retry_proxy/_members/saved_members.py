"""`members.json` in `--state-dir`: where the members are, and which histories were served and left."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Final

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._core.cluster.discovery import may_dial
from etcd_retry_proxy._core.cluster.memory import Mark, Memory, Name
from etcd_retry_proxy._core.cluster.report import Roster
from etcd_retry_proxy._core.records import Emit, Problem

_FORMAT: Final = 1
"""Every later release must read it. `history` is optional, and a release that does not know it ignores it."""


def _id(text: object) -> int:
    if not isinstance(text, str) or not re.fullmatch("[0-9a-f]{1,16}", text):
        raise ValueError("it has an ID that is not hexadecimal")
    return int(text, 16)


def _hex(ids: Iterable[int]) -> list[str]:
    return [f"{id_:x}" for id_ in ids]


def _read_names(names: object) -> frozenset[Name]:
    if not isinstance(names, dict) or not all(isinstance(members, list) for members in names.values()):
        raise ValueError("its history needs a list of members for each cluster that it names")
    return frozenset((_id(cluster), _id(member)) for cluster in names for member in names[cluster])


def _write_names(names: Iterable[Name]) -> dict[str, list[str]]:
    by_cluster: dict[str, list[str]] = {}
    for cluster, member in map(_hex, sorted(names)):
        by_cluster.setdefault(cluster, []).append(member)
    return by_cluster


def _read_memory(cluster_id: int, history: object) -> Memory:
    match history:
        case None:
            return Memory(cluster_id)
        case {
            "revision": int(revision),
            "term": int(term),
            "members": list(ids),
            "voters": list(voters),
            "marks": dict(marks),
            "provisional": bool(provisional),
        }:
            roster = Roster(frozenset(map(_id, ids)), frozenset(map(_id, voters))) if ids else None
            names = {mark: _read_names(marks[mark]) for mark in Mark if mark in marks}
            return Memory(cluster_id, roster, revision, term, names, provisional)
    raise ValueError("its history lacks a field")


def _write_memory(memory: Memory) -> dict[str, Any]:
    return {
        "revision": memory.revision,
        "term": memory.term,
        "members": _hex(sorted(memory.roster.ids if memory.roster else ())),
        "voters": _hex(sorted(memory.roster.voters if memory.roster else ())),
        "marks": {mark: _write_names(names) for mark, names in memory.marks.items()},
        "provisional": memory.provisional,
    }


class SavedMembers:
    def __init__(self, folder: Path, seeds: Sequence[Address], emit: Emit) -> None:
        self._path = folder / "members.json"
        self._seeds = seeds
        self._emit = emit
        self._content: object = None
        self.memory: Memory | None = None
        self.endpoints: list[Address] = []
        try:
            self._load()
        except FileNotFoundError:
            pass
        except (OSError, ValueError, RecursionError) as error:
            emit(Problem("ignoring the saved member list", f"{self._path}: {' '.join(str(error).split())}"))

    def _load(self) -> None:
        content = json.loads(self._path.read_bytes())
        match content:
            case {"format": int(number)} if number != _FORMAT:
                raise ValueError(f"it has format {number}, and this release reads format {_FORMAT}")
            case {"format": 1, "cluster_id": cluster_id, "seeds": list(seeds), "endpoints": list(urls)} if (
                all(isinstance(url, str) for url in seeds + urls)
            ):
                memory = _read_memory(_id(cluster_id), content.get("history"))
            case _:
                raise ValueError(
                    "it needs a format, a cluster_id in hex, and lists of URLs as seeds and endpoints"
                )
        if not any(str(seed) in (*seeds, *urls) for seed in self._seeds):
            raise ValueError("it was saved for other --endpoints")
        self.endpoints = [address for address in map(parse_endpoint, urls) if may_dial(address, self._seeds)]
        self.memory, self._content = memory, content

    async def save(self, memory: Memory, endpoints: Sequence[Address]) -> None:
        content = {
            "format": _FORMAT,
            "cluster_id": f"{memory.cluster_id:x}",
            "seeds": [str(seed) for seed in self._seeds],
            "endpoints": [str(endpoint) for endpoint in endpoints],
            **({"history": _write_memory(memory)} if memory.revision else {}),
        }
        if content != self._content:
            try:
                await asyncio.to_thread(self._write, content)
                self._content = content
            except OSError as error:
                self._emit(Problem("cannot save the member list", f"{self._path}: {error.strerror}"))

    def _write(self, content: object) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
            draft = Path(scratch, self._path.name)
            with draft.open("w") as file:
                print(json.dumps(content, indent=2), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path)
