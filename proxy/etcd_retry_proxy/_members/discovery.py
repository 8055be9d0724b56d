"""Runs a `Prober` for each configured address and, with `--discover`, for each member's."""

import asyncio
from collections.abc import Sequence

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.cluster.discovery import discovered
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.prober import Prober
from etcd_retry_proxy._members.saved_members import SavedMembers
from etcd_retry_proxy._ports import Dial
from etcd_retry_proxy._waiting import wait_for_event


class Discovery:
    def __init__(self, members: Members, dial: Dial, saved: SavedMembers | None) -> None:
        self._members = members
        self._dial = dial
        self._saved = saved
        self._changed = asyncio.Event()
        self._running: dict[Address, asyncio.Task[None]] = {}

    async def run(self) -> None:
        settings, members, cluster = self._members.settings, self._members, self._members.cluster
        roster, found = None, self._saved.endpoints if self._saved else []
        async with asyncio.TaskGroup() as group:
            self._follow(group, found)
            if not settings.discover:
                return
            members.listeners.add(self._changed.set)
            while True:
                await wait_for_event(self._changed, cluster.timing.probe_calm)
                # Only a member that we would write to has a list that is both ours and current.
                writer = cluster.view.routes[Route.LEADER]
                if writer and writer.report.roster is not None and writer.report.roster is not roster:
                    roster = writer.report.roster
                    found = discovered(roster.entries, settings.endpoints, settings.listen)
                    self._follow(group, found)
                if self._saved and (memory := cluster.history.memory) and memory.revision:
                    await self._saved.save(memory, found)

    def _follow(self, group: asyncio.TaskGroup, found: Sequence[Address]) -> None:
        members = self._members
        wanted = (*self._members.settings.endpoints, *found)
        for address in self._running.keys() - wanted:
            task = self._running.pop(address)
            task.cancel()
            members.forget(str(address))
        for address in wanted:
            if address not in self._running:
                members.cluster.add(str(address), members.loop.time())
                prober = Prober(self._members, address, self._dial)
                self._running[address] = group.create_task(prober.run())
