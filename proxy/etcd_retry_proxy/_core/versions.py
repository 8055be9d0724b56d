"""What an etcd release can be trusted with. An unknown version is trusted with nothing."""

import re
from typing import Final

from etcd_retry_proxy._wire import etcd_pb2 as pb

Version = tuple[int, ...]

# Each fix, as the first release of each line that has it (etcd's CHANGELOG). Later lines have it too.
SOUND_PROGRESS: Final = ((3, 4, 31), (3, 5, 13))
"""Manual watch progress neither overtakes events nor stalls."""
KEEPS_DELETE_AT_COMPACTION: Final = ((3, 4, 36), (3, 5, 18))
"""A watch that starts at the compaction revision sees a delete made there."""
CHECKS_PUT_IN_TXN: Final = ((3, 4, 44), (3, 5, 30), (3, 6, 11))
"""A Put inside a Txn gets the rights checks for `prev_kv` and its lease."""
IGNORES_TOKEN_WITHOUT_AUTH: Final = ((3, 4, 28), (3, 5, 10))
"""With auth off, a call's token is not looked at (server/auth/store.go)."""
FIRST_TO_HIDE_STATUS: Final = (3, 4, 42)
"""With auth on, Status needs a login from this release, from 3.5.28 and from 3.6.0 (v3rpc/maintenance.go).
So a member that hides its version has the fixes to watches above."""


def parse_version(text: str) -> Version:
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def has(version: Version, fix: tuple[Version, ...]) -> bool:
    return version >= fix[-1] or any(version[:2] == first[:2] and version >= first for first in fix)


def with_version_at_most(status: bytes, lowest: Version) -> bytes:
    """A Status reply that names no version above `lowest`."""
    reply = pb.StatusResponse.FromString(status)
    if not lowest or parse_version(reply.version) <= lowest:
        return status
    reply.version = ".".join(map(str, lowest))
    return reply.SerializeToString()
