"""Ownership of a unix socket's path."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the path for this process. gRPC would replace a live socket silently, and remove a stale one."""
    lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another proxy is serving on it") from None
        if path.exists() and not path.is_socket():
            raise OSError("the path exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError("another program is serving on it")
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def owner_only() -> Iterator[None]:
    """A socket's mode comes from the umask.

    Changing it afterwards would leave a moment in which anyone could connect.
    """
    before = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(before)
