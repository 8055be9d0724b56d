"""What an operator can ask of the members of a running proxy. Each raises ValueError with a line for them."""

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._members.members import Members


def endpoint_named(members: Members, text: str) -> Endpoint:
    """As in --endpoints, the scheme and etcd's port may be left out."""
    endpoints, name = members.cluster.endpoints, text.strip().rstrip(",")
    for tls in (False, True):
        if found := endpoints.get(str(parse_endpoint(name, tls=tls))):
            return found
    raise ValueError(f"the proxy has no endpoint {name!r}; it has {', '.join(endpoints)}")


def accept(members: Members, text: str) -> str:
    endpoint = endpoint_named(members, text)
    member = endpoint.member
    if member is not None and member.standing.is_ours:
        return f"{endpoint.url} already holds the history that is served."
    if member is None or not member.passes_reads:
        raise ValueError(f"{endpoint.url} does not answer with a quorum, so its history cannot be served")
    members.accept(member)
    cluster_id, revision = member.report.cluster_id, members.cluster.revision
    return f"Serving cluster {cluster_id:x} at {endpoint.url}, from revision {revision}."
