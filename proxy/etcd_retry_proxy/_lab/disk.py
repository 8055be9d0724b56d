"""Runs a program whose disk can be made slow from outside, without root. It needs Linux 5.5 or later.

    python disk.py DELAY_FILE PROGRAM [ARGUMENT...]

While DELAY_FILE exists, each fsync and fdatasync of the program first waits for as many seconds as the file
says. etcd is a static binary, so no preloaded library would reach it, and a tracer would slow every other
system call too. A seccomp filter hands over just these two (seccomp_unotify(2)).

This file is run as a script, and imports only the standard library so that a member starts as fast as ever.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import sys
import time

# machine: the numbers of seccomp, fsync and fdatasync
_SYSTEM_CALLS = {"x86_64": (317, 74, 75), "aarch64": (277, 82, 83)}
_OLDEST_LINUX = (5, 5)

# linux/prctl.h, linux/filter.h and linux/seccomp.h
_NO_NEW_PRIVILEGES = 38
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION_BYTES = 80
_CONTINUE = 1


def is_supported() -> bool:
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in _SYSTEM_CALLS:
        return False
    return tuple(map(int, system.release.replace("-", ".").split(".")[:2])) >= _OLDEST_LINUX


def _intercept_syncs() -> int:
    """Make this process's syncs wait for an answer on the descriptor that is returned."""
    seccomp, fsync, fdatasync = _SYSTEM_CALLS[os.uname().machine]
    instructions = [
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 2, 0, fsync),
        (_JUMP_IF_EQUAL, 1, 0, fdatasync),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_long, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    listener: int = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, _NEW_LISTENER)), program)
    if listener < 0:
        sys.exit(f"a slow disk needs seccomp, which was refused: {os.strerror(ctypes.get_errno())}")
    return listener


def _delay(file: str) -> float:
    try:
        with open(file) as text:  # noqa: PTH123 (pathlib is slow to import)
            return float(text.read())
    except (OSError, ValueError):
        return 0


def _answer_syncs(listener: int, program_ended: int, delay_file: str) -> None:
    due: dict[int, float] = {}
    while True:
        wait = max(0, min(due.values()) - time.monotonic()) if due else None
        ready = select.select([listener, program_ended], [], [], wait)[0]
        if program_ended in ready:
            return
        # A signal withdraws a waiting sync, which then comes again under a new ID.
        if listener in ready:
            with contextlib.suppress(FileNotFoundError):
                notification = bytearray(_NOTIFICATION_BYTES)
                fcntl.ioctl(listener, _RECEIVE, notification)
                due[struct.unpack_from("Q", notification)[0]] = time.monotonic() + _delay(delay_file)
        for sync in [sync for sync, at in due.items() if at <= time.monotonic()]:
            del due[sync]
            with contextlib.suppress(FileNotFoundError):
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", sync, 0, 0, _CONTINUE))


def _main(delay_file: str, *command: str) -> None:
    listener, ended = _intercept_syncs(), os.pidfd_open(os.getpid())
    # The program keeps this process's ID, so that signals reach it as they would without us.
    if os.fork():
        os.execv(command[0], command)
    _answer_syncs(listener, ended, delay_file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
