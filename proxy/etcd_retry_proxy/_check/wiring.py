"""Whether the containers of a pod fit together."""

import itertools
from collections.abc import Iterator, Mapping

from etcd_retry_proxy._check.findings import Finding, problem, warning
from etcd_retry_proxy._check.pods import Pod
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address, parse_endpoint


def check_wiring(pod: Pod, proxies: Mapping[str, Settings]) -> Iterator[Finding]:
    """`proxies` has each sidecar's settings, by its name."""
    bound = [
        (name, address)
        for name, settings in proxies.items()
        for address in (*settings.listen, settings.metrics_listen)
        if address is not None
    ]
    for (one, first), (other, second) in itertools.combinations(bound, 2):
        if one != other and (first.reaches(second) or second.reaches(first)):
            yield problem(f"{one} and {other} both listen on {first.authority}; give one another address")

    listeners = [address for settings in proxies.values() for address in settings.listen]
    for sidecar in pod.sidecars:
        for listener in proxies[sidecar.name].listen:
            if listener.scheme == "unix" and not sidecar.holds(listener.host):
                yield problem(
                    f"{sidecar.name} has no volume for its socket {listener.host}; mount an emptyDir"
                )
    dialled = [url for url in pod.etcd_servers if any(_dials(url, listener) for listener in listeners)]
    if pod.etcd_servers and not dialled:
        yield problem(
            f"kube-apiserver dials {','.join(pod.etcd_servers)}, where no proxy listens; "
            f"set --etcd-servers={listeners[0]}"
        )
    elif dialled:
        for url in dict.fromkeys(pod.etcd_servers):
            if url not in dialled:
                yield warning(
                    f"kube-apiserver also dials {url}, where no proxy listens; calls there bypass it"
                )
        for name, settings in proxies.items():
            if not any(_dials(url, listener) for url in dialled for listener in settings.listen):
                yield warning(f"kube-apiserver does not dial {name}; add {settings.listen[0]} to its servers")


def _dials(url: str, listener: Address) -> bool:
    try:
        address = parse_endpoint(url, tls=listener.scheme == "https")
    except ValueError:
        return False
    return address.scheme == listener.scheme and address.reaches(listener)
