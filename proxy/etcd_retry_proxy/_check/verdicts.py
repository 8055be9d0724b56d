"""What the endpoints' answers mean for the proxy, and what to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from etcd_retry_proxy._check.findings import Finding, ok, problem, warning
from etcd_retry_proxy._check.visit import Visit
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._wire import etcd_pb2 as pb

_OLDEST_ETCD: Final = (3, 4)
_QUOTA_WARNING_RATIO: Final = 0.8
_ALARM_FIXES: Final = {
    "NOSPACE": "compact, defragment each member, and run `etcdctl alarm disarm`",
    "CORRUPT": "replace the member that `etcdctl alarm list` names",
}


def judge(settings: Settings, visits: Sequence[Visit], data_prefix: str | None) -> Iterator[Finding]:
    """`data_prefix` is where kube-apiserver keeps its data, if it is known to be the caller."""
    members = [member for visit in visits for member in visit.members]
    for visit in visits:
        yield from _endpoint(visit, members)
    reached = [visit for visit in visits if not visit.connect_error]
    yield from _cluster(settings, reached)
    yield from _rights(settings, reached, data_prefix)
    yield from _receipts(settings, reached)
    yield from _moves(reached)


def _endpoint(visit: Visit, members: Sequence[pb.Member]) -> Iterator[Finding]:
    address, status = visit.address, visit.status
    for member in members:
        if any(url.partition("://")[2] == address.authority for url in member.peer_urls):
            instead = ",".join(member.client_urls) or "that member's client URL"
            yield problem(f"{address} is a peer port, which is for other members; use {instead}")
            return
    if visit.connect_error:
        yield problem(f"{address}: {visit.connect_error}")
    elif visit.read_error == outcomes.NO_LEADER:
        yield problem(f"{address} has no leader; start the members that are down, or repair their network")
    elif visit.read_error:
        yield problem(f"{address} cannot serve: {visit.read_error}")
    elif status is None:
        yield ok(f"{address} serves")
    elif status.is_learner:
        yield warning(f"{address} is a learner, and gets no calls until `etcdctl member promote`")
    else:
        role = "the leader" if status.leader == status.header.member_id else "a follower"
        yield ok(f"{address} serves: member {status.header.member_id:x}, {role}, etcd {status.version}")
    if status is not None:
        yield from _health(str(address), status)


def _health(name: str, status: pb.StatusResponse) -> Iterator[Finding]:
    version = versions.parse_version(status.version)
    if version < _OLDEST_ETCD:
        yield problem(f"{name} runs etcd {status.version}; the proxy needs 3.4 or later")
    elif not versions.has(version, versions.SOUND_PROGRESS):
        yield warning(
            f"{name} runs etcd {status.version}, from which a quiet watch may not be able to move without "
            "a relist; upgrade to the newest patch release"
        )
    for alarm, fix in _ALARM_FIXES.items():
        if any(alarm in error for error in status.errors):
            yield problem(f"{name} reports the alarm {alarm}, so etcd refuses writes; {fix}")
    if 0 < status.db_size_quota < status.db_size / _QUOTA_WARNING_RATIO:
        yield warning(
            f"{name} has used {status.db_size / status.db_size_quota:.0%} of its quota; "
            "compact and defragment it, or raise --quota-backend-bytes"
        )


def _cluster(settings: Settings, visits: Sequence[Visit]) -> Iterator[Finding]:
    clusters = defaultdict(list)
    for visit in visits:
        if visit.status is not None:
            clusters[visit.status.header.cluster_id].append(str(visit.address))
    if settings.cluster_id is not None and clusters.keys() - {settings.cluster_id}:
        for cluster_id, endpoints in clusters.items():
            if cluster_id != settings.cluster_id:
                yield problem(
                    f"--cluster-id is {settings.cluster_id:x}, but cluster {cluster_id:x} is at "
                    f"{','.join(endpoints)}; correct --endpoints or, after a restore, --cluster-id"
                )
    elif len(clusters) > 1:
        sides = " and ".join(f"{id_:x} at {','.join(endpoints)}" for id_, endpoints in clusters.items())
        yield problem(f"the endpoints are in different clusters, {sides}; keep those of one in --endpoints")
    elif clusters:
        yield ok(f"the cluster's ID is {next(iter(clusters)):x}")
        yield from _coverage(settings, visits)


def _coverage(settings: Settings, visits: Sequence[Visit]) -> Iterator[Finding]:
    statuses = [visit.status for visit in visits if visit.status is not None]
    if len(statuses) < len(settings.endpoints):
        return
    if all(status.is_learner for status in statuses):
        yield problem("every endpoint is a learner; add a voter to --endpoints")
    known = {status.header.member_id for status in statuses}
    missing = {url for v in visits for m in v.members if m.id not in known for url in m.client_urls[:1]}
    if missing and not settings.discover:
        yield warning(
            f"the proxy cannot fail over to {','.join(sorted(missing))}; "
            "add that to --endpoints, or pass --discover"
        )


def _rights(settings: Settings, visits: Sequence[Visit], data_prefix: str | None) -> Iterator[Finding]:
    if refusal := next((visit.login_error for visit in visits if visit.login_error), ""):
        yield problem(f"cannot log in as --user {settings.user!r} ({refusal}); correct the name or password")
    elif any(visit.status is None for visit in visits):
        text = (
            "etcd's auth does not tell the proxy who leads, nor the cluster's ID and version; "
            "give --user or --cert, with the root role if this remains"
        )
        # Without the member list, --discover would silently do nothing.
        yield problem(text) if settings.discover else warning(text)
    if data_prefix and not all(visit.may_read_data for visit in visits):
        yield problem(
            f"etcd's auth does not let kube-apiserver read {data_prefix}; "
            "give a --cert whose common name is a user with readwrite on that prefix"
        )


def _moves(visits: Sequence[Visit]) -> Iterator[Finding]:
    answers = {visit.may_move_leader for visit in visits}
    if False in answers:
        yield problem(
            "the proxy may not move the lead; --move-leader needs a --user or --cert with the root role"
        )
    elif True in answers:
        yield ok("the proxy may move the lead")


def _receipts(settings: Settings, visits: Sequence[Visit]) -> Iterator[Finding]:
    prefix = settings.receipt_prefix
    answers = {visit.may_write_receipts for visit in visits}
    if False in answers:
        yield problem(
            f"the proxy may not write receipts under {prefix}; give its --user or --cert a role, and run "
            f"`etcdctl role grant-permission ROLE --prefix readwrite {prefix}`"
        )
    elif any(visit.prefix_holds_other_keys for visit in visits):
        yield problem(f"{prefix} holds keys that are not receipts; choose an unused --receipt-prefix")
    elif True in answers:
        yield ok(f"the proxy may write receipts under {prefix}")
