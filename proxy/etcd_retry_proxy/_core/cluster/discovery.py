"""Which of the member list's client URLs are safe to dial, and when an old address can be given up."""

from collections.abc import Collection, Iterable, Sequence

from etcd_retry_proxy._core.address import Address, parse_endpoint
from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.precedence import USABLE
from etcd_retry_proxy._core.cluster.state import Cluster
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


def still_needed(stale: Collection[str], cluster: Cluster) -> list[str]:
    """Which to keep of the endpoints that their name no longer stands for.

    DNS drops a pod that is merely unready. A connection to it may be the last that works, and its member is
    still a voter: without it, whichever member remained in DNS would be a majority for any history.
    """
    history = cluster.history
    current = [member for member in cluster.view.members if member.endpoint not in stale]

    def is_needed(endpoint: Endpoint) -> bool:
        member = endpoint.member
        report = member.report if member else endpoint.last_report
        if report is None or history.cluster_id not in (None, report.cluster_id):
            return False
        if member and member.behind_balancer:
            return not any(other.state in USABLE for other in current)
        if not history.lists(report.member_id):
            return False
        if member is None and history.roster is None and cluster.view.serving:
            return False  # Auth hides the member list, so its removal would never show.
        return not any(
            (other.report.cluster_id, other.id) == (report.cluster_id, report.member_id)
            and (other.state in USABLE or endpoint.state not in USABLE)
            for other in current
        )

    return [url for url in stale if is_needed(cluster.endpoints[url])]


def _addresses(urls: Iterable[str]) -> list[Address]:
    addresses = []
    for url in urls:
        try:
            addresses.append(parse_endpoint(url))
        except ValueError:
            continue  # etcd allows schemes that we cannot dial, such as unixs://.
    return addresses
