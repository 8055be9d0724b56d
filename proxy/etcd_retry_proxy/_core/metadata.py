"""The metadata that etcd reads, what the proxy adds to a caller's, and what it will not pass on."""

import re
from typing import Final

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, Origin

HAS_LEADER: Final = ("hasleader", "true")
"""Makes a member that knows of no leader refuse at once, instead of blocking for 7 s."""

# etcd lets a call with no token act as the connection's certificate, which is ours. Either of these stops
# that, and does nothing while auth is off (server/auth/store.go). The second makes etcd log each call.
_NO_IDENTITY: Final = ("token", "none")
_FROM_A_GATEWAY: Final = ("grpcgateway-accept", "application/grpc")


# Past its limits, a balancer closes the connection that all callers share. By default nginx takes 8 KiB in a
# header, HAProxy 16 KB in all, and HAProxy and Envoy 100 headers.
MAX_BYTES: Final = 8_000
MAX_ENTRIES: Final = 64
_TOO_LARGE: Final = Failure(
    Code.RESOURCE_EXHAUSTED,
    f"etcd-retry-proxy: the metadata has more than {MAX_BYTES} bytes or {MAX_ENTRIES} entries",
    Origin.PROXY,
    reason="refused",
)
# Go's HTTP server and balancers decode and tidy a path, so an odd one could hide a method from us.
_METHOD_PATH: Final = re.compile(r"/\w[\w.]{0,255}/\w{1,256}", re.ASCII)
_NO_METHOD: Final = Failure(
    Code.UNIMPLEMENTED, "etcd-retry-proxy: malformed method name", Origin.PROXY, reason="refused"
)


def refusal_of_metadata(metadata: Metadata) -> Failure | None:
    size = 0
    for key, value in metadata:
        size += len(key) + (len(value) if isinstance(value, str) else len(value) * 4 // 3 + 1)
    return _TOO_LARGE if size > MAX_BYTES or len(metadata) > MAX_ENTRIES else None


def refusal_of_path(path: str) -> Failure | None:
    return None if _METHOD_PATH.fullmatch(path) else _NO_METHOD


def has_token(metadata: Metadata) -> bool:
    return any(key in ("token", "authorization") for key, _ in metadata)


def requiring_leader(metadata: Metadata) -> Metadata:
    return metadata if HAS_LEADER in metadata else (HAS_LEADER, *metadata)


def without_our_identity(metadata: Metadata, version: versions.Version) -> Metadata:
    if has_token(metadata):
        return metadata
    quiet = versions.has(version, versions.IGNORES_TOKEN_WITHOUT_AUTH)
    return (*metadata, _NO_IDENTITY if quiet else _FROM_A_GATEWAY)
