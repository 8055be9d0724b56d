"""The links to every member, and the only writer of `Cluster`, which chooses among them."""

import asyncio
import shlex
from collections.abc import Callable, Iterable

from etcd_retry_proxy._config.settings import DEFAULT_METRICS_LISTEN, Settings
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.summary import describe, levels
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.records import Emit, MemberLevels, Quorum, Restored
from etcd_retry_proxy._core.retry.outcomes import ANSWER, Verdict
from etcd_retry_proxy._core.timing import NEVER
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._wire import etcd_pb2 as pb


class _Listeners(dict[Callable[[], None], None]):
    """A set that keeps its order, so that a simulation can be replayed."""

    def add(self, listener: Callable[[], None]) -> None:
        self[listener] = None

    def discard(self, listener: Callable[[], None]) -> None:
        self.pop(listener, None)


class Members:
    def __init__(self, settings: Settings, cluster: Cluster, emit: Emit) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.cluster = cluster
        self.listeners = _Listeners()
        """Called when a route, the term, the epoch or a member's state changes, or a member is ejected."""
        admin = settings.metrics_listen.authority if settings.metrics_listen else DEFAULT_METRICS_LISTEN
        self._own_flags = "" if admin == DEFAULT_METRICS_LISTEN else f" --metrics-listen={shlex.quote(admin)}"
        self.summary = describe(cluster, self._own_flags)
        self.has_lost_quorum = False
        """It stays so when the last member goes too."""
        self.emit = emit
        self._now = self.loop.time
        self._links: dict[Member | None, MemberLinks] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._announced: object = None
        self._refreshed_at = NEVER
        self.probe_pause = cluster.timing.probe_calm
        emit(self.summary)

    def route(self, route: Route) -> MemberLinks | None:
        return self._links.get(self.cluster.view.routes[route])

    def links_of(self, member: Member) -> MemberLinks:
        """The links of a member that a route names, or that is serving."""
        return self._links[member]

    def answered(self, member: Member, header: pb.Header, seconds: float | None, write: bool = False) -> None:
        """A call's reply came from our cluster. `seconds` is None if its time says nothing of the member.

        Every healthy call comes through here, so it must stay cheap.
        """
        cluster = self.cluster
        if seconds is not None:
            (member.latency.writes if write else member.latency.reads).fresh.append(seconds)
        if header.member_id != member.report.member_id:
            cluster.saw_member(member, header.member_id)
        if header.revision > cluster.history.revision:
            cluster.history.replied(member, header.revision)
        if header.raft_term > cluster.view.term:
            self._saw_new_term(header.raft_term)

    def large_write(self, member: Member) -> None:
        member.latency.past_writes.large_write()

    def answered_stale(self, member: Member) -> None:
        """Its linearizable reply had a lower revision than one that was seen before the call was sent."""
        self._probe_again(member)

    def attempt_failed(self, member: Member, verdict: Verdict) -> None:
        if verdict is not ANSWER:
            self.cluster.attempt_failed(member)
        if verdict.stale_view:
            self._probe_again(member)
        else:
            self.probe_now()

    def removing(self, member_id: int, *, refused: bool = False) -> None:
        for member in self.cluster.view.members:
            if member.id == member_id:
                member.liveness.may_be_removed(NEVER if refused else self._now())
        self.refresh()

    def drain(self, member_id: int, seconds: float) -> None:
        self.cluster.drain(member_id, self._now() + seconds)
        self.refresh()

    def accept(self, member: Member) -> None:
        self.cluster.history.accept(member, self.cluster.view.members, self._now())
        self.probe_now()
        self.refresh()

    def overdue(self, links: MemberLinks, link: Link, sent_at: float, write: bool = False) -> None:
        """A call has waited on `link` since `sent_at`. This repeats for as long as it waits."""
        member, now = links.member, self._now()
        if member.ejected:
            return
        if link is links.calls:
            links.check_due.set()
            self.cluster.call_overdue(member, sent_at, write=write, now=now)
            # Overdue calls come by the thousand, and share one refresh.
            if (
                self._lead_is_unconfirmed(now)
                or now - self._refreshed_at >= self.cluster.timing.probe_leaderless
            ):
                self.refresh()

    def woke(self, due_at: float) -> float:
        """A timer has fired, at the time returned. A pause of the proxy's own is no member's fault."""
        if (now := self._now()) - due_at > self.cluster.timing.own_pause:
            self.cluster.excuse(due_at, now)
        return now

    def link_silent(self, links: MemberLinks, link: Link, *, silent: bool) -> None:
        """Whether the link keeps a cheap question waiting."""
        if link is links.calls and links.member.liveness.calls_link_silent != silent:
            links.member.liveness.calls_link_changed(silent=silent)
            self.refresh()

    def link_died(self, links: MemberLinks, link: Link, why: str) -> None:
        """Use none of the member's links again, and fail the calls on this one that can do without it."""
        self._retire(links.member.endpoint)
        self.cluster.disconnected(links.member.endpoint, why, self._now(), in_silence=True)
        self.probe_now()
        self.refresh()
        link.abandon()

    def list_sent(self, call: object, now: float) -> None:
        self.cluster.lists.sent(call, now)

    def list_ended(self, call: object) -> None:
        self.cluster.lists.ended(call)

    def long_reply(self, sent_at: float, size: int) -> None:
        self.cluster.long_reply(sent_at, size, self._now())

    def _saw_new_term(self, term: int) -> None:
        now = self._now()
        self.cluster.saw_term(term, now)
        self.probe_now()
        if self._lead_is_unconfirmed(now):
            self.refresh()

    def _lead_is_unconfirmed(self, now: float) -> bool:
        """Whether the view still sends writes to a leader that should get no more."""
        leader = self.cluster.view.routes[Route.SURE_LEADER]
        return leader is not None and not leader.liveness.is_confirmed(leader.latency.overdue, now)

    def _probe_again(self, member: Member) -> None:
        already = member.liveness.awaits_probes
        member.liveness.surprised_a_call(self._now())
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
        before, self._refreshed_at = cluster.view, now
        cluster.refresh(now)
        view = cluster.view
        last_pause, self.probe_pause = self.probe_pause, cluster.probe_pause(now)
        lost_lead = before.routes[Route.SURE_LEADER] and not view.routes[Route.SURE_LEADER]
        if self.probe_pause < last_pause or lost_lead:
            self.probe_now()
        if view.epoch is not before.epoch:
            self.emit(Restored(view.epoch.first_revision, view.epoch.lost_revision))
        if (described := describe(cluster, self._own_flags)) != self.summary:
            self.summary = described
            if described.quorum is not Quorum.OUT_OF_SIGHT:
                self.has_lost_quorum = described.quorum is Quorum.LOST
            self.emit(described)
        news = (
            # The hedge's target comes and goes with each probe, and nothing waits for it.
            [member for route, member in view.routes.items() if route is not Route.SECOND],
            (view.term, view.epoch, view.quorum_is_lost),
            [(m, m.state, m.ejected) for m in view.members],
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
