"""What an operator can ask of the members of a running proxy. Each raises ValueError with a line for them."""

import asyncio
from collections.abc import Callable

from etcd_retry_proxy._core.address import Address, parse_shown
from etcd_retry_proxy._core.cluster.endpoint import Endpoint
from etcd_retry_proxy._core.cluster.precedence import USABLE
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._members.handover import LeaderMover
from etcd_retry_proxy._members.members import Members


def endpoint_named(members: Members, text: str) -> Endpoint:
    """As in --endpoints, the scheme and etcd's port may be left out. So may the name before an address."""
    endpoints, name = members.cluster.endpoints, text.strip().rstrip(",")
    of_names = {parse_shown(url): endpoint for url, endpoint in endpoints.items() if endpoint.name}
    if len(at_ip := [endpoint for it, endpoint in of_names.items() if it.ip == name]) == 1:
        return at_ip[0]
    for tls in (False, True):
        typed = parse_shown(name, tls=tls)
        if found := endpoints.get(str(typed)):
            return found
        for it, endpoint in of_names.items():
            if typed == Address(it.scheme, it.ip, it.port):
                return endpoint
    raise ValueError(f"the proxy has no endpoint {name!r}; it has {', '.join(endpoints)}")


def accept(members: Members, text: str) -> str:
    endpoint = endpoint_named(members, text)
    member = endpoint.member
    if member is None or not member.passes_reads:
        raise ValueError(f"{endpoint.url} does not answer with a quorum, so its history cannot be served")
    is_served = member.standing.is_ours
    members.accept(member)
    if is_served:
        return f"{endpoint.url} already holds the history that is served."
    cluster_id, revision = member.report.cluster_id, members.cluster.revision
    return f"Serving cluster {cluster_id:x} at {endpoint.url}, from revision {revision}."


async def drain(members: Members, mover: LeaderMover, text: str, seconds: float) -> str:
    endpoint, cluster = endpoint_named(members, text), members.cluster
    member_id = _member_at(members, endpoint)
    if seconds <= 0:
        raise ValueError("--for must be longer than 0")
    if not any(m.id != member_id and m.state is not State.DRAINED for m in cluster.view.serving):
        raise ValueError(f"{endpoint.url} was not drained, because no other member could take its calls")
    members.drain(member_id, seconds)

    def obstacle() -> str:
        if cluster.view.leader_id == member_id:
            return f"it still leads ({mover.refusal})" if mover.refusal else "it still leads"
        links = [members.links_of(member) for member in cluster.view.members if member.id == member_id]
        if not all(each.calls.is_idle and each.streams.is_idle for each in links):
            return "it still has a transfer, or a watch that no other member can resume"
        return "" if cluster.view.leader_id or cluster.view.serving else "no other member leads yet"

    if why := await _until_none(members, obstacle):
        raise ValueError(f"{endpoint.url} gets no new reads, but {why}. Run drain again to wait, or undrain")
    return f"{endpoint.url} is drained and idle."


async def undrain(members: Members, text: str) -> str:
    endpoint = endpoint_named(members, text)
    members.drain(_member_at(members, endpoint), 0)
    if state := await _until_none(members, lambda: "" if endpoint.state in USABLE else endpoint.state):
        raise ValueError(f"{endpoint.url} is no longer drained, but it does not serve: it is {state}")
    return f"{endpoint.url} serves again."


def _member_at(members: Members, endpoint: Endpoint) -> int:
    report = endpoint.member.report if endpoint.member else endpoint.last_report
    if endpoint.member and endpoint.member.behind_balancer:
        raise ValueError(f"several members answer at {endpoint.url}; drain one at its load balancer")
    if report is None or report.cluster_id != members.cluster.view.cluster_id:
        raise ValueError(f"no member of the served cluster has answered at {endpoint.url}")
    return report.member_id


async def _until_none(members: Members, obstacle: Callable[[], str]) -> str:
    """Returns the obstacle that remains when the time is up."""
    timing, now = members.cluster.timing, members.loop.time
    limit = now() + timing.command_wait
    while (why := obstacle()) and now() < limit:  # noqa: ASYNC110 - an event would cost every call something.
        await asyncio.sleep(timing.probe_leaderless)
    return why
