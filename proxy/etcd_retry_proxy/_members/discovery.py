"""Runs a `Prober` for each configured address and, with `--discover`, for each member's."""

import asyncio
from collections.abc import Sequence

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.cluster.discovery import discovered
from etcd_retry_proxy._core.cluster.member import Member
from etcd_retry_proxy._core.retry.methods import Route
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.prober import Prober
from etcd_retry_proxy._members.saved_members import SavedMembers
from etcd_retry_proxy._ports import Dial
from etcd_retry_proxy._waiting import wait_for_event
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Discovery:
    def __init__(self, members: Members, dial: Dial, saved: SavedMembers | None) -> None:
        self._members = members
        self._dial = dial
        self._saved = saved
        self._lists: dict[str, tuple[Member, pb.MemberListResponse]] = {}
        self._changed = asyncio.Event()
        self._running: dict[Address, asyncio.Task[None]] = {}

    async def run(self) -> None:
        settings, members = self._members.settings, self._members
        async with asyncio.TaskGroup() as group:
            self._follow(group, self._saved.endpoints if self._saved else ())
            if not settings.discover:
                return
            members.listeners.add(self._changed.set)
            while True:
                await wait_for_event(self._changed, None)
                # Only a member that we would write to has a list that is both ours and current.
                writer = members.cluster.routes[Route.LEADER]
                member, listed = self._lists.get(writer.endpoint if writer else "", (None, None))
                if listed is not None and member is writer:
                    found = discovered(listed.members, settings.endpoints, settings.listen)
                    self._follow(group, found)
                    if self._saved:
                        await self._saved.save(listed.header.cluster_id, found)

    def _follow(self, group: asyncio.TaskGroup, found: Sequence[Address]) -> None:
        members = self._members
        wanted = (*self._members.settings.endpoints, *found)
        for address in self._running.keys() - wanted:
            task = self._running.pop(address)
            task.cancel()
            self._lists.pop(str(address), None)
            members.forget(str(address))
        for address in wanted:
            if address not in self._running:
                members.cluster.add(str(address), members.loop.time())
                prober = Prober(self._members, address, self._dial, self._listed)
                self._running[address] = group.create_task(prober.run())

    def _listed(self, member: Member, listed: pb.MemberListResponse) -> None:
        self._lists[member.endpoint] = member, listed
        if member is self._members.cluster.routes[Route.LEADER]:
            self._changed.set()
