"""Keeps one endpoint connected and probed."""

import asyncio
from dataclasses import dataclass
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.cluster.report import Report, State
from etcd_retry_proxy._core.retry.outcomes import LEADER_CHANGED
from etcd_retry_proxy._core.rpc import Code, Origin, RpcError
from etcd_retry_proxy._members.link_checks import carries_large_messages, until_dead
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.probes import Probes
from etcd_retry_proxy._ports import Dial, Link
from etcd_retry_proxy._waiting import first_of, wait_for_event

_FAILURES: Final = (RpcError, ConnectionError, TimeoutError, DecodeError)
_NO_ANSWER: Final = "it accepts connections but does not answer; look at its log, its disk and its CPU"
_NOT_ETCD: Final = "it speaks gRPC, but not etcd's API; give the URL of etcd's --listen-client-urls"
_MIXED: Final = "it answers for more than one cluster"

_DIED: Final = "a connection to it died in silence, while it answered on another"
_ONLY_SMALL: Final = "it answers small messages and not large ones; check the MTU of the path to it"


@dataclass(slots=True)
class _Session:
    links: MemberLinks
    probes: Probes


class Prober:
    def __init__(self, members: Members, address: Address, dial: Dial) -> None:
        self._members = members
        self._cluster, self._now = members.cluster, members.loop.time
        self._address = address
        self._name = str(address)
        self._dial = dial
        self._timing = members.cluster.timing
        self._behind_balancer = False
        """Its connections have reached different members, so one link must carry everything."""

    async def run(self) -> None:
        pause = self._timing.probe_hurried
        while True:
            try:
                await self._sit_out_penalty()
                session = await self._open()
                pause = self._timing.probe_hurried
                while True:
                    session = await self._attend(session)
            except _FAILURES as error:
                self._members.disconnected(self._name, self._explain(error))
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, self._timing.probe_calm)

    def _explain(self, error: Exception) -> str:
        for member in self._cluster.view.members:
            for entry in member.report.roster.entries if member.report.roster else ():
                if any(url.partition("://")[2] == self._address.authority for url in entry.peer_urls):
                    instead = ",".join(entry.client_urls) or "that member's client URL"
                    return f"it is a peer port, which is for other members; use {instead}"
        code = error.failure.code if isinstance(error, RpcError) else None
        if isinstance(error, TimeoutError) or code is Code.DEADLINE_EXCEEDED:
            return _NO_ANSWER
        if isinstance(error, DecodeError) or code is Code.UNIMPLEMENTED:
            return _NOT_ETCD
        return error.failure.message if isinstance(error, RpcError) else str(error)

    async def _sit_out_penalty(self) -> None:
        penalty = self._cluster.endpoints[self._name].unreachable
        while penalty.lasts(self._now()) and self._can_be_spared():  # noqa: ASYNC110 - it is rare.
            await asyncio.sleep(self._timing.probe_hurried)

    async def _open(self) -> _Session:
        """Connect, and learn which member each link has reached before any call uses it."""
        links: list[Link] = []
        try:
            async with asyncio.timeout(1.1 * self._dial_seconds):
                probes = await self._connect(links)
                member = self._cluster.new_member(self._name, (await probes.report())[0])
            if not await self._add_links(links, member.report):
                self._members.discard(links[1:])
                links = links[:1] * 3
            await self._try_path(links[1])
        except BaseException:
            self._members.discard(links)
            raise
        return _Session(MemberLinks(member, links[0], links[1], links[2]), probes)

    async def _try_path(self, link: Link) -> None:
        """A bad path is better than none, so it is refused only while others serve."""
        untested = self._cluster.endpoints[self._name].path_untested
        if (
            untested
            and self._can_be_spared()
            and not await carries_large_messages(link, self._timing.dead_link)
        ):
            raise ConnectionError(_ONLY_SMALL)

    def _can_be_spared(self) -> bool:
        return any(member.endpoint != self._name for member in self._cluster.view.serving)

    async def _add_links(self, links: list[Link], first: Report) -> bool:
        """Dial the links for calls and streams. Returns whether they reached the same member as the first."""
        # A learner refuses the question, and gets no calls until it is dialled again. A balancer is asked
        # only for a second opinion, so that one stray backend cannot change the cluster that we serve.
        if first.is_learner or (self._behind_balancer and first.cluster_id == self._cluster.view.cluster_id):
            return False
        for _ in range(2):
            try:
                async with asyncio.timeout(1.1 * self._dial_seconds):
                    other = await (await self._connect(links)).header()
            except (RpcError, TimeoutError):
                return False  # A balancer may have a dead backend. The first link is enough to serve.
            self._behind_balancer |= (other.cluster_id, other.member_id) != (
                first.cluster_id,
                first.member_id,
            )
            if first.cluster_id not in (other.cluster_id, self._cluster.view.cluster_id):
                raise ConnectionError(_MIXED)
        return not self._behind_balancer

    async def _connect(self, links: list[Link]) -> Probes:
        links.append(self._dial(self._address))
        await links[-1].connect(self._dial_seconds)
        return Probes(self._members, links[-1])

    @property
    def _dial_seconds(self) -> float:
        return self._timing.balancer_dial if self._behind_balancer else self._timing.dial

    async def _attend(self, session: _Session) -> _Session:
        """Probe until the connection fails, or there is a better one."""
        links = session.links
        self._members.connected(links)
        return await first_of(
            self._ask_status(session),
            self._read(session),
            self._look_elsewhere(links.member),
            *(self._check(links, link) for link in (links.calls, links.streams) if link is not links.probes),
            *(_until_lost(link) for link in links.distinct),
        )

    async def _check(self, links: MemberLinks, link: Link) -> _Session:
        await until_dead(self._members, links, link)
        self._members.link_died(links, link, _DIED)
        raise ConnectionError(_DIED)

    async def _ask_status(self, session: _Session) -> _Session:
        links, member = session.links, session.links.member
        while True:
            while member.liveness.is_spared(self._now()):
                await wait_for_event(links.status_due, self._timing.probe_hurried)
            before, index = member.report, self._cluster.status_sent(member, self._now())
            report, took = await session.probes.report()
            if before.is_learner and not report.is_learner:
                return await self._open()
            self._cluster.status_answered(member, report, index, took=took, now=self._now())
            if (report.leader_id, report.term) != (before.leader_id, before.term):
                self._members.probe_now()
            await self._rest(links.status_due)

    async def _read(self, session: _Session) -> _Session:
        links, member = session.links, session.links.member
        while True:
            seen = self._cluster.read_sent(member, self._now())
            # A read that hangs leaves a leader unconfirmed, and nothing else may happen that would show it.
            alarm = self._members.loop.call_later(
                member.latency.overdue + self._timing.probe_spacing, self._members.refresh
            )
            try:
                if self._cluster.history.wants_count(member):
                    member.revisions.counted(
                        holds_data=await session.probes.holds_data(member.revisions.latest)
                    )
                    seen = self._cluster.read_sent(member, self._now())
                header = await session.probes.quorum_read()
            except RpcError as error:
                if error.failure.origin is Origin.PROXY:
                    raise  # It is the connection that failed, not the read.
                member.liveness.read_failed(by_new_leader=error.failure.message == LEADER_CHANGED)
                if error.failure.message == LEADER_CHANGED:
                    self._members.probe_now()
            else:
                if header.cluster_id != member.report.cluster_id:
                    raise ConnectionError(_MIXED)
                self._cluster.saw_member(member, header.member_id)
                self._cluster.read_passed(
                    member, seen, revision=header.revision, term=header.raft_term, now=self._now()
                )
                if header.raft_term > self._cluster.view.term:
                    self._members.probe_now()
            finally:
                alarm.cancel()
            await self._rest(links.read_due)

    async def _rest(self, due: asyncio.Event) -> None:
        self._members.refresh()
        rested_at, pause = self._now(), self._members.probe_pause
        await wait_for_event(due, pause)
        self._members.woke(rested_at + pause)
        if (early := rested_at + self._timing.probe_spacing - self._now()) > 0:
            await asyncio.sleep(early)

    async def _look_elsewhere(self, member: Member) -> _Session:
        """While the member does not serve, dial again: a name or a balancer may have another behind it."""
        pause = self._timing.probe_calm
        while True:
            await asyncio.sleep(pause)
            stuck = member.liveness.longest_wait(self._now()) > self._timing.stall
            if member in self._cluster.view.serving and not stuck:
                pause = self._timing.probe_calm
                continue
            if not self._behind_balancer:
                pause = min(2 * pause, self._timing.dial)
            dialled_at = self._now()
            try:
                other = await self._open()
            except _FAILURES:
                continue
            ours, theirs = member.report, other.links.member.report
            if theirs.member_id != ours.member_id:
                self._behind_balancer = True
                # Another member of the same history would only have to be judged all over again.
                same_history = (theirs.cluster_id, theirs.roster) == (ours.cluster_id, ours.roster)
                same_history &= ours.roster is not None
                if stuck or not (same_history and member.passes_reads) or member.state is State.DIVERGED:
                    return other
            if member.liveness.asked_at.get(Probe.STATUS, dialled_at) < dialled_at - self._timing.stall:
                return other  # The member answers; it is the old connection that is dead.
            self._members.discard(other.links.distinct)


async def _until_lost(link: Link) -> _Session:
    await link.lost()
    raise ConnectionError("it closed the connection")
