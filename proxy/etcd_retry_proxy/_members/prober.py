"""Keeps one endpoint connected and probed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.cluster.member import STALL_SECONDS, Member, Probe, Report, Roster
from etcd_retry_proxy._core.cluster.state import CALM_SECONDS, HURRIED_SECONDS
from etcd_retry_proxy._core.retry.outcomes import LEADER_CHANGED
from etcd_retry_proxy._core.rpc import Code, Origin, RpcError
from etcd_retry_proxy._members.link_checks import carries_large_messages, until_dead
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.probes import Probes
from etcd_retry_proxy._ports import Dial, Link
from etcd_retry_proxy._waiting import first_of, wait_for_event
from etcd_retry_proxy._wire import etcd_pb2 as pb

_SPACING_SECONDS: Final = 0.01
# Under `STEADY_SECONDS`: `Identity` takes a list for current once that long has passed.
_LIST_SECONDS: Final = 0.4
_DIAL_SECONDS: Final = 5.0
_BALANCER_DIAL_SECONDS: Final = 1.0

_FAILURES: Final = (RpcError, ConnectionError, TimeoutError, DecodeError)
_NO_ANSWER: Final = "it accepts connections but does not answer; look at its log, its disk and its CPU"
_NOT_ETCD: Final = "it speaks gRPC, but not etcd's API; give the URL of etcd's --listen-client-urls"
_MIXED: Final = "it answers for more than one cluster"

_DIED: Final = "a connection to it died in silence, while it answered on another"
_ONLY_SMALL: Final = "it answers small messages and not large ones; check the MTU of the path to it"

OnList = Callable[[Member, pb.MemberListResponse], None]


@dataclass(slots=True)
class _Session:
    links: MemberLinks
    probes: Probes
    listed: pb.MemberListResponse | None


class Prober:
    def __init__(self, members: Members, address: Address, dial: Dial, on_list: OnList) -> None:
        self._members = members
        self._cluster, self._now = members.cluster, members.loop.time
        self._address = address
        self._name = str(address)
        self._dial = dial
        self._on_list = on_list
        self._behind_balancer = False
        """Its connections have reached different members, so one link must carry everything."""

    async def run(self) -> None:
        pause = HURRIED_SECONDS
        while True:
            try:
                await self._sit_out_penalty()
                session = await self._open()
                pause = HURRIED_SECONDS
                while True:
                    session = await self._attend(session)
            except _FAILURES as error:
                self._members.disconnected(self._name, self._explain(error))
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, CALM_SECONDS)

    def _explain(self, error: Exception) -> str:
        for member in self._cluster.members:
            for entry in member.roster.entries if member.roster else ():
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
        while penalty.lasts(self._now()) and self._cluster.can_spare(self._name):  # noqa: ASYNC110 - it is rare.
            await asyncio.sleep(HURRIED_SECONDS)

    async def _open(self) -> _Session:
        """Connect, and learn which member each link has reached before any call uses it."""
        links: list[Link] = []
        try:
            async with asyncio.timeout(1.1 * self._dial_seconds):
                probes = await self._connect(links)
                member = Member(self._name, await probes.status())
                listed = await probes.member_list()
            if not await self._add_links(links, member.report):
                self._members.discard(links[1:])
                links = links[:1] * 3
            await self._try_path(links[1])
        except BaseException:
            self._members.discard(links)
            raise
        return _Session(MemberLinks(member, links[0], links[1], links[2]), probes, listed)

    async def _try_path(self, link: Link) -> None:
        """A bad path is better than none, so it is refused only while others serve."""
        cluster = self._cluster
        in_doubt = cluster.endpoints[self._name].path_in_doubt
        if in_doubt and cluster.can_spare(self._name) and not await carries_large_messages(link):
            raise ConnectionError(_ONLY_SMALL)

    async def _add_links(self, links: list[Link], first: Report) -> bool:
        """Dial the links for calls and streams. Returns whether they reached the same member as the first."""
        # A learner refuses the question, and gets no calls until it is dialled again. A balancer is asked
        # only for a second opinion, so that one stray backend cannot change the cluster that we serve.
        if first.is_learner or (
            self._behind_balancer and first.cluster_id == self._cluster.identity.cluster_id
        ):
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
            if first.cluster_id not in (other.cluster_id, self._cluster.identity.cluster_id):
                raise ConnectionError(_MIXED)
        return not self._behind_balancer

    async def _connect(self, links: list[Link]) -> Probes:
        links.append(self._dial(self._address))
        await links[-1].connect(self._dial_seconds)
        return Probes(self._members, links[-1])

    @property
    def _dial_seconds(self) -> float:
        return _BALANCER_DIAL_SECONDS if self._behind_balancer else _DIAL_SECONDS

    async def _attend(self, session: _Session) -> _Session:
        """Probe until the connection fails, or there is a better one."""
        links = session.links
        self._take_list(links.member, session.listed)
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
        listed_at, listed_index = self._now(), None
        while True:
            before = member.report
            self._cluster.ask(member, Probe.STATUS, self._now())
            report = await session.probes.status()
            if before.is_learner and not report.is_learner:
                return await self._open()
            moved = (report.leader_id, report.term) != (before.leader_id, before.term)
            # The list changes only when the member applies an entry.
            may_differ = listed_index is None or report.applied_index != listed_index
            if moved or (may_differ and self._now() - listed_at >= _LIST_SECONDS):
                listed_at = self._now()
                listed = await session.probes.member_list()
                listed_index = None if listed is None else report.applied_index
                self._take_list(member, listed)
            self._cluster.status_answered(member, report, self._now())
            if moved:
                self._members.probe_now()
            await self._rest(links.status_due)

    async def _read(self, session: _Session) -> _Session:
        links, member = session.links, session.links.member
        while True:
            mark = self._cluster.ask(member, Probe.READ, self._now())
            # A read that hangs puts a leader in doubt, and nothing else may happen that would show it.
            alarm = self._members.loop.call_later(
                member.overdue_seconds + _SPACING_SECONDS, self._members.refresh
            )
            try:
                header = await session.probes.quorum_read()
            except RpcError as error:
                if error.failure.origin is Origin.PROXY:
                    raise  # It is the connection that failed, not the read.
                self._cluster.read_failed(member, error.failure.message)
                if error.failure.message == LEADER_CHANGED:
                    self._members.probe_now()
            else:
                if header.cluster_id != member.report.cluster_id:
                    raise ConnectionError(_MIXED)
                member.behind_balancer |= header.member_id != member.id
                self._cluster.read_passed(
                    member, mark, revision=header.revision, term=header.raft_term, now=self._now()
                )
                if header.raft_term > self._cluster.term:
                    self._members.probe_now()
            finally:
                alarm.cancel()
            await self._rest(links.read_due)

    async def _rest(self, due: asyncio.Event) -> None:
        self._members.refresh()
        rested_at, pause = self._now(), self._members.probe_pause
        await wait_for_event(due, pause)
        self._members.woke(rested_at + pause)
        if (early := rested_at + _SPACING_SECONDS - self._now()) > 0:
            await asyncio.sleep(early)

    async def _look_elsewhere(self, member: Member) -> _Session:
        """While the member does not serve, dial again: a name or a balancer may have another behind it."""
        pause = CALM_SECONDS
        while True:
            await asyncio.sleep(pause)
            stuck = member.longest_wait(self._now()) > STALL_SECONDS
            if member in self._cluster.serving and not stuck:
                pause = CALM_SECONDS
                continue
            if not self._behind_balancer:
                pause = min(2 * pause, _DIAL_SECONDS)
            dialled_at = self._now()
            try:
                other = await self._open()
            except _FAILURES:
                continue
            if other.links.member.id != member.id:
                self._behind_balancer = True
                return other
            if member.asked_at.get(Probe.STATUS, dialled_at) < dialled_at - STALL_SECONDS:
                return other  # The member answers; it is the old connection that is dead.
            self._members.discard(other.links.distinct)

    def _take_list(self, member: Member, listed: pb.MemberListResponse | None) -> None:
        if listed is not None:
            ids = frozenset(entry.id for entry in listed.members)
            voters = frozenset(entry.id for entry in listed.members if not entry.is_learner)
            self._cluster.listed(member, Roster(ids, voters, listed.members))
            self._on_list(member, listed)
        elif member.report.leader_id is None:
            # Auth was turned on. The last list would disown every later member.
            self._cluster.listed(member, None)


async def _until_lost(link: Link) -> _Session:
    await link.lost()
    raise ConnectionError("it closed the connection")
