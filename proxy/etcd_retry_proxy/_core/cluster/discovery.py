"""Which of the member list's client URLs are safe to dial."""

from collections.abc import Iterable, Sequence

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._wire import etcd_pb2 as pb


def discovered(
    members: Iterable[pb.Member], seeds: Sequence[Address], listeners: Sequence[Address] = ()
) -> list[Address]:
    """The usable client URLs in the list's order, seeds included: the next start may have other seeds."""
    found: list[Address] = []
    for member in members:
        peers = _addresses(member.peer_urls)
        # A loopback URL means this machine only if the member's peers, and we, reach it over loopback too.
        is_here = bool(peers) and all(p.is_local for p in peers) and any(seed.is_local for seed in seeds)
        found += [url for url in _addresses(member.client_urls) if is_here or not url.is_local]
    return [
        url for url in dict.fromkeys(found) if may_dial(url, seeds) and not any(map(url.reaches, listeners))
    ]


def may_dial(address: Address, seeds: Sequence[Address]) -> bool:
    downgrade = address.scheme != "https" and any(seed.scheme == "https" for seed in seeds)
    return not (downgrade or address.is_wildcard or address.scheme == "unix")


def _addresses(urls: Iterable[str]) -> list[Address]:
    addresses = []
    for url in urls:
        try:
            addresses.append(parse_endpoint(url))
        except ValueError:
            continue  # etcd allows schemes that we cannot dial, such as unixs://.
    return addresses
