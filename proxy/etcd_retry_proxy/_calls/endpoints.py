"""Runs an `Endpoint` for each configured address and, with `--discover`, for each member's."""

import asyncio
from collections.abc import Sequence

from etcd_retry_proxy._calls.context import Context, wait_for_event
from etcd_retry_proxy._calls.endpoint import Endpoint
from etcd_retry_proxy._calls.saved_members import SavedMembers
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.discovery import discovered
from etcd_retry_proxy._core.member import Member
from etcd_retry_proxy._core.methods import Route
from etcd_retry_proxy._ports import Dial
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Endpoints:
    def __init__(self, context: Context, dial: Dial, saved: SavedMembers | None) -> None:
        self._context = context
        self._dial = dial
        self._saved = saved
        self._lists: dict[str, tuple[Member, pb.MemberListResponse]] = {}
        self._changed = asyncio.Event()
        self._running: dict[Address, asyncio.Task[None]] = {}

    async def run(self) -> None:
        settings, pool = self._context.settings, self._context.pool
        async with asyncio.TaskGroup() as group:
            self._follow(group, self._saved.endpoints if self._saved else ())
            if not settings.discover:
                return
            pool.listeners.add(self._changed.set)
            while True:
                await wait_for_event(self._changed, None)
                # Only a member that we would write to has a list that is both ours and current.
                writer = pool.cluster.routes[Route.LEADER]
                member, listed = self._lists.get(writer.endpoint if writer else "", (None, None))
                if listed is not None and member is writer:
                    found = discovered(listed.members, settings.endpoints, settings.listen)
                    self._follow(group, found)
                    if self._saved:
                        await self._saved.save(listed.header.cluster_id, found)

    def _follow(self, group: asyncio.TaskGroup, found: Sequence[Address]) -> None:
        pool = self._context.pool
        wanted = (*self._context.settings.endpoints, *found)
        for address in self._running.keys() - wanted:
            task = self._running.pop(address)
            task.cancel()
            self._lists.pop(str(address), None)
            pool.forget(str(address))
        for address in wanted:
            if address not in self._running:
                pool.cluster.endpoints.setdefault(str(address))
                endpoint = Endpoint(self._context, address, self._dial, self._listed)
                self._running[address] = group.create_task(endpoint.run())

    def _listed(self, member: Member, listed: pb.MemberListResponse) -> None:
        self._lists[member.endpoint] = member, listed
        if member is self._context.pool.cluster.routes[Route.LEADER]:
            self._changed.set()
