"""The links to every member, and the only writer of `Cluster`, which chooses among them."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.cluster.member import NEVER, Member
from etcd_retry_proxy._core.cluster.state import CALM_SECONDS, Cluster
from etcd_retry_proxy._core.cluster.summary import describe, levels
from etcd_retry_proxy._core.records import Emit, MemberLevels, Restored
from etcd_retry_proxy._core.retry.methods import Route
from etcd_retry_proxy._core.retry.outcomes import ANSWER, Verdict
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb

_PAUSED_SECONDS: Final = 0.05
"""A timer this late means that the proxy was not running."""
_FRESH_SECONDS: Final = 0.02
"""Overdue calls come by the thousand, and share one refresh."""


class Members:
    def __init__(self, settings: Settings, cluster: Cluster, emit: Emit) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.cluster = cluster
        self.listeners: set[Callable[[], None]] = set()
        """Called when a route, the term, the epoch or a member's state changes, or a member is ejected."""
        self.summary = describe(cluster)
        self.emit = emit
        self._now = self.loop.time
        self._links: dict[Member | None, MemberLinks] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._announced: object = None
        self._epoch = cluster.epoch
        self._refreshed_at = NEVER
        self.probe_pause = CALM_SECONDS
        emit(self.summary)

    def route(self, route: Route) -> MemberLinks | None:
        return self._links.get(self.cluster.routes[route])

    def links_of(self, member: Member) -> MemberLinks:
        """The links of a member that a route names, or that is serving."""
        return self._links[member]

    def answered(self, member: Member, header: pb.Header, seconds: float | None, write: bool = False) -> None:
        """A call's reply came from our cluster. `seconds` is None if its time says nothing of the member.

        Every healthy call comes through here, so it must stay cheap.
        """
        cluster = self.cluster
        if seconds is not None:
            (member.writes if write else member.reads).fresh.append(seconds)
        if header.member_id != member.report.member_id:
            member.behind_balancer |= bool(header.member_id)
        if header.revision > cluster.revision:
            cluster.saw_revision(member, header.revision)
        if header.raft_term > cluster.term:
            self._saw_new_term(header.raft_term)

    def answered_stale(self, member: Member) -> None:
        """Its linearizable reply had a lower revision than `cluster.revision` had when the call was sent."""
        self._contradicted(member)

    def attempt_failed(self, member: Member, verdict: Verdict) -> None:
        if verdict is not ANSWER:
            self.cluster.attempt_failed(member)
        if verdict.stale_view:
            self._contradicted(member)
        else:
            self.probe_now()

    def overdue(self, links: MemberLinks, link: Link, sent_at: float, write: bool = False) -> None:
        """A call has waited on `link` since `sent_at`. This repeats for as long as it waits."""
        member, now = links.member, self._now()
        if member.ejected:
            return
        if link is links.calls:
            links.check_due.set()
            self.cluster.call_overdue(member, sent_at, write=write, now=now)
            newly_in_doubt = member is self.cluster.routes[Route.SURE_LEADER] and member.in_doubt(now)
            if newly_in_doubt or now - self._refreshed_at >= _FRESH_SECONDS:
                self.refresh()

    def woke(self, due_at: float) -> float:
        """A timer has fired, at the time returned. A pause of the proxy's own is no member's fault."""
        if (now := self._now()) - due_at > _PAUSED_SECONDS:
            self.cluster.excuse(due_at, now)
        return now

    def link_silent(self, links: MemberLinks, link: Link, *, silent: bool) -> None:
        """Whether the link keeps a cheap question waiting."""
        if link is links.calls and links.member.calls_link_silent != silent:
            links.member.calls_link_silent = silent
            self.refresh()

    def link_died(self, links: MemberLinks, link: Link, why: str) -> None:
        """Fail the calls that wait on it, but for locks, and use none of the member's links again."""
        self._retire(links.member.endpoint)
        self.cluster.link_died(links.member.endpoint, why, self._now())
        self.probe_now()
        self.refresh()
        link.abandon()

    def long_reply(self, sent_at: float, size: int) -> None:
        self.cluster.long_reply(sent_at, size, self._now())

    def _saw_new_term(self, term: int) -> None:
        now, sure_leader = self._now(), self.cluster.routes[Route.SURE_LEADER]
        self.cluster.saw_term(term, now)
        self.probe_now()
        if sure_leader is not None and sure_leader.in_doubt(now):
            self.refresh()

    def _contradicted(self, member: Member) -> None:
        already, member.contradicted_at = member.contradicted, self._now()
        self.probe_now()
        if not already:
            self.refresh()

    def levels(self) -> tuple[MemberLevels, ...]:
        return levels(self.cluster, self._now())

    def connected(self, links: MemberLinks) -> None:
        self._retire(links.member.endpoint)
        self._links[links.member] = links
        self.cluster.connected(links.member, self._now())
        self.refresh()

    def disconnected(self, endpoint: str, why: str) -> None:
        if self._retire(endpoint):
            self.probe_now()
        self.cluster.disconnected(endpoint, why, self._now())
        self.refresh()

    def forget(self, endpoint: str) -> None:
        self._retire(endpoint)
        self.cluster.forget(endpoint, self._now())
        self.refresh()

    def probe_now(self) -> None:
        for links in self._links.values():
            links.probe_now()

    def refresh(self) -> None:
        cluster, now = self.cluster, self._now()
        was_sure, self._refreshed_at = cluster.routes[Route.SURE_LEADER], now
        cluster.refresh(now)
        last_pause, self.probe_pause = self.probe_pause, cluster.probe_pause(now)
        if self.probe_pause < last_pause or (was_sure and not cluster.routes[Route.SURE_LEADER]):
            self.probe_now()
        if cluster.epoch is not self._epoch:
            self._epoch = cluster.epoch
            self.emit(Restored(cluster.epoch.first_revision, cluster.epoch.lost_revision))
        if (described := describe(cluster)) != self.summary:
            self.summary = described
            self.emit(described)
        news = (
            # The hedge's target comes and goes with each probe, and nothing waits for it.
            [member for route, member in cluster.routes.items() if route is not Route.SECOND],
            cluster.term,
            cluster.epoch,
            [(m, m.state, m.ejected) for m in cluster.members],
        )
        if news != self._announced:
            self._announced = news
            for listener in list(self.listeners):
                listener()

    def discard(self, links: Iterable[Link]) -> None:
        """Close links once their open calls end: a member that is shutting down still answers those."""
        for link in links:
            task = asyncio.create_task(link.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        for endpoint in list(self.cluster.endpoints):
            self._retire(endpoint)
        await asyncio.sleep(0)  # A task that is cancelled before it starts would close nothing.
        for task in self._closing:
            task.cancel()
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _retire(self, endpoint: str) -> bool:
        links = self._links.pop(self.cluster.endpoints[endpoint].member, None)
        if links is not None:
            self.discard(links.distinct)
        return links is not None
