"""Listening sockets that systemd has passed in, and holds through a restart (sd_listen_fds(3))."""

import os
import socket
import stat
from pathlib import Path
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address

_FIRST_DESCRIPTOR: Final = 3


def passed_descriptors() -> range:
    count = os.environ.get("LISTEN_FDS", "")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not count.isdecimal():
        return range(0)
    return range(_FIRST_DESCRIPTOR, _FIRST_DESCRIPTOR + int(count))


def passed_sockets(settings: Settings) -> dict[socket.socket, Address]:
    """Each with the `--listen` address that says how to serve it. Raises OSError, worded for the user."""
    return dict(_identify(descriptor, settings) for descriptor in passed_descriptors())


def _identify(descriptor: int, settings: Settings) -> tuple[socket.socket, Address]:
    try:
        passed = socket.socket(fileno=descriptor)
        listens = passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    except OSError:
        listens = False
    if not listens or passed.type != socket.SOCK_STREAM:
        raise OSError("systemd passed something that does not listen; use ListenStream= and Accept=no")
    passed.set_inheritable(False)
    where = passed.getsockname()
    for address in settings.listen:
        if _is_bound_to(passed, address):
            if address.scheme == "unix" and not settings.allow_unauthenticated_clients:
                _check_private(Path(where))
            return passed, address
    # Serving it anyway would get round the rules on who may call, and ignoring it would let clients hang.
    name = os.fsdecode(where) if passed.family == socket.AF_UNIX else Address("http", *where[:2]).authority
    raise OSError(f"systemd passed a socket on {name!r}, which is not in --listen; make ListenStream= match")


def _is_bound_to(passed: socket.socket, address: Address) -> bool:
    where = passed.getsockname()
    if passed.family == socket.AF_UNIX:
        # /var/run is a link to /run, and systemd rewrites the one to the other.
        same = isinstance(where, str) and os.path.realpath(where) == os.path.realpath(address.host)
        return address.scheme == "unix" and same
    if address.scheme == "unix" or address.port != where[1]:
        return False
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return any(place[0] == where[0] for *_, place in found)


def _check_private(path: Path) -> None:
    """systemd's default mode is 0666."""
    if path.stat().st_mode & stat.S_IWOTH:
        raise OSError(
            f"every local user can call the socket '{path}' that systemd passed; set SocketMode=0600, "
            "or pass --allow-unauthenticated-clients"
        )
