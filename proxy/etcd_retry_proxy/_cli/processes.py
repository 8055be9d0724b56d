"""Finds which process is behind a connection on loopback.

That means reading every process's descriptors, so `top` does it, and not the proxy.
"""

import contextlib
import ipaddress
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

from etcd_retry_proxy._client_names import name_at, name_of_process

_ADDRESS: Final = re.compile(r"(127\.[\d.]+|\[::1\]):\d+")


class Processes:
    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def name(self, clients: Iterable[str]) -> dict[str, str]:
        """A better name for each client that is a loopback address: its process, its user, or its host."""
        wanted = {client: match[1].strip("[]") for client in clients if (match := _ADDRESS.fullmatch(client))}
        # A connection that has closed since the last look still has its name.
        known = {client: name for client, name in self._known.items() if client in wanted}
        if missing := wanted.keys() - known.keys():
            sockets = {
                inode: (client, uid) for client, uid, inode in _sockets() if client in missing and inode
            }
            owners = _owners(sockets.keys())
            known |= {client: owners.get(inode) or f"uid {uid}" for inode, (client, uid) in sockets.items()}
        self._known = known
        return wanted | known


def _sockets() -> Iterator[tuple[str, int, int]]:
    """Each TCP socket's own address, user and inode."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), Path("/proc/net", table).open() as lines:
            next(lines)
            for line in lines:
                columns = line.split()
                words, _, port = columns[1].partition(":")
                packed = b"".join(
                    int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", words)
                )
                yield (
                    name_at(str(ipaddress.ip_address(packed)), int(port, 16)),
                    int(columns[7]),
                    int(columns[9]),
                )


def _owners(inodes: Iterable[int]) -> dict[int, str]:
    wanted, owners = {f"socket:[{inode}]": inode for inode in inodes}, {}
    for process in Path("/proc").glob("[0-9]*"):
        if not wanted:
            break
        with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if inode := wanted.pop(os.readlink(descriptor), 0):  # noqa: PTH115 - it is no path.
                        owners[inode] = name_of_process(int(process.name))
    return owners
