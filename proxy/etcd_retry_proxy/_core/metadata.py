"""The metadata that etcd reads, and what the proxy adds to a caller's."""

from typing import Final

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.rpc import Metadata

HAS_LEADER: Final = ("hasleader", "true")
"""Makes a member that knows of no leader refuse at once, instead of blocking for 7 s."""

# etcd lets a call with no token act as the connection's certificate, which is ours. Either of these stops
# that, and does nothing while auth is off (server/auth/store.go). The second makes etcd log each call.
_NO_IDENTITY: Final = ("token", "none")
_FROM_A_GATEWAY: Final = ("grpcgateway-accept", "application/grpc")


def has_token(metadata: Metadata) -> bool:
    return any(key in ("token", "authorization") for key, _ in metadata)


def requiring_leader(metadata: Metadata) -> Metadata:
    return metadata if HAS_LEADER in metadata else (HAS_LEADER, *metadata)


def without_our_identity(metadata: Metadata, version: versions.Version) -> Metadata:
    if has_token(metadata):
        return metadata
    quiet = versions.has(version, versions.IGNORES_TOKEN_WITHOUT_AUTH)
    return (*metadata, _NO_IDENTITY if quiet else _FROM_A_GATEWAY)
