"""How many of the process's file descriptors its clients may have."""

import resource
from typing import Final

_RESERVE: Final = 128


def for_clients() -> int:
    """The rest are kept for the members, the admin port and the files that are read again."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit - min(limit // 2, max(_RESERVE, limit // 16))
