"""What logs and `top` call the client at the other end of a connection."""

import asyncio
import contextlib
import functools
import ipaddress
import socket
import struct
from pathlib import Path
from typing import Final

_CREDENTIALS: Final = struct.Struct("iII")
_MAX_NAME_CHARACTERS: Final = 64


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process and user IDs at a unix socket's other end. The first is 0 for one in another container."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid


def name_of_client(transport: asyncio.BaseTransport) -> str:
    if isinstance(address := transport.get_extra_info("peername"), tuple):
        subject = (transport.get_extra_info("peercert") or {}).get("subject", ())
        names = [value for part in subject for name, value in part if name == "commonName"]
        return name_at(address[0], address[1], names[-1] if names else "")
    with contextlib.suppress(OSError):
        if (connection := transport.get_extra_info("socket")) is not None:
            pid, uid = peer_of(connection)
            return name_of_process(pid) or f"uid {uid}"
    return "unknown"


@functools.lru_cache(maxsize=256)  # The grpcio transport asks for each call.
def name_at(host: str, port: int, common_name: str = "") -> str:
    """Only a client on loopback keeps its port, which is all that tells it from the others there."""
    ip = ipaddress.ip_address(host)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if common_name:
        return f"{common_name[:_MAX_NAME_CHARACTERS]}@{ip}"
    if not ip.is_loopback:
        return str(ip)
    return f"{ip}:{port}" if ip.version == 4 else f"[{ip}]:{port}"


def name_of_process(pid: int) -> str:
    """Empty if this process cannot see it."""
    try:
        return f"{Path(f'/proc/{pid}/comm').read_text(errors='replace').rstrip()}[{pid}]"
    except OSError:
        return ""
