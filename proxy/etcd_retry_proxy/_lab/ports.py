"""Loopback ports that stay free until they are used, and while their server restarts."""

import random
import socket
from collections.abc import Iterator

HOST = "127.0.0.1"

_BLOCK = 50
# Below the ephemeral range, where any outgoing connection could take a port, and below the proxy's defaults.
_BLOCKS = range(10_000, 23_000, _BLOCK)
_claims: list[socket.socket] = []


def free_port() -> int:
    """A TCP port that no other call returns, in this process or another."""
    return next(_ports)


def _free_ports() -> Iterator[int]:
    for first in random.SystemRandom().sample(_BLOCKS, len(_BLOCKS)):
        # A UDP socket claims the block: it is in no TCP listener's way, and ends with the process.
        if claim := _bind(socket.SOCK_DGRAM, first):
            _claims.append(claim)
            for port in range(first, first + _BLOCK):
                if trial := _bind(socket.SOCK_STREAM, port):
                    trial.close()
                    yield port
    raise OSError(f"no free port is left between {_BLOCKS.start} and {_BLOCKS.stop}")


def _bind(kind: socket.SocketKind, port: int) -> socket.socket | None:
    bound = socket.socket(socket.AF_INET, kind)
    try:
        bound.bind((HOST, port))
    except OSError:
        bound.close()
        return None
    return bound


_ports = _free_ports()
