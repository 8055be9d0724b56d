"""Environment variables that look like ours and are not."""

import re
from collections.abc import Collection, Mapping
from typing import Final

PREFIX: Final = "ETCD_RETRY_PROXY_"

# The kubelet sets these for each Service in the pod's namespace, and one may well be called etcd-retry-proxy
# or etcd-retry-proxy-metrics (Kubernetes v1.34, pkg/kubelet/envvars/envvars.go).
_OF_A_SERVICE: Final = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_SERVICE_URL: Final = re.compile(r"(tcp|udp|sctp)://")


def unknown_variables(environment: Mapping[str, str], known: Collection[str]) -> tuple[str, ...]:
    """A warning for each, with the nearest real one. A value could be a password, so none is quoted."""
    return tuple(
        f"{name!r} is not a variable of the proxy, and is ignored; the nearest is {_nearest(name, known)}"
        for name, value in sorted(environment.items())
        if name.upper().replace("-", "_").startswith(PREFIX)
        and name not in known
        and not _OF_A_SERVICE.fullmatch(name)
        and not (name.endswith("_PORT") and _SERVICE_URL.match(value))
    )


def _nearest(name: str, known: Collection[str]) -> str:
    import difflib  # Only a mistake pays for the import.

    endings = [variable.removeprefix(PREFIX) for variable in known]
    [nearest] = difflib.get_close_matches(name.upper()[len(PREFIX) :], endings, 1, 0)
    return PREFIX + nearest
