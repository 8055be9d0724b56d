"""Runs a `Prober` for each configured endpoint and, with `--discover`, for each member's."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.cluster.discovery import discovered, still_needed
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._members.names import Name
from etcd_retry_proxy._members.prober import Prober
from etcd_retry_proxy._members.saved_members import SavedMembers
from etcd_retry_proxy._ports import Dial, Link, LookUp
from etcd_retry_proxy._waiting import wait_for_event

_LEFT_ITS_NAME: Final = "the name no longer has the address at which this member was reached"


class Discovery:
    def __init__(
        self, members: Members, dial: Dial, look_up: LookUp | None, saved: SavedMembers | None
    ) -> None:
        self._members = members
        self._dial = dial
        self._saved = saved
        self._changed = asyncio.Event()
        seeds = members.settings.endpoints
        self._names = {seed: Name(seed, look_up, dial) for seed in seeds if look_up and seed.is_name}
        self._unlooked = set(self._names)
        """These are not dialled yet, or one member of a headless name would be its own majority."""
        self._probers: dict[Address, asyncio.Task[None] | None] = dict.fromkeys(seeds)
        self._wanted: Sequence[Address] = seeds

    async def run(self) -> None:
        settings, members, cluster = self._members.settings, self._members, self._members.cluster
        roster, found = None, self._saved.endpoints if self._saved and settings.discover else []
        async with asyncio.TaskGroup() as group:
            self._follow(group, found)
            for seed, name in self._names.items():
                group.create_task(self._keep_fresh(seed, name))
            if not (settings.discover or self._names or self._saved):
                return
            members.listeners.add(self._changed.set)
            while True:
                await wait_for_event(self._changed, cluster.timing.probe_calm)
                # Only a member that we would write to has a list that is both ours and current.
                writer = cluster.view.routes[Route.LEADER] if settings.discover else None
                if writer and writer.report.roster is not None and writer.report.roster is not roster:
                    roster = writer.report.roster
                    found = discovered(roster.entries, settings.endpoints, settings.listen)
                self._follow(group, found)
                if self._saved and (memory := cluster.history.memory) and memory.revision:
                    await self._saved.save(memory, found)

    async def _keep_fresh(self, seed: Address, name: Name) -> None:
        timing = self._members.cluster.timing
        while True:
            await name.refresh(timing.dial, timing.start_wait if seed in self._unlooked else timing.dial)
            self._unlooked.discard(seed)
            self._changed.set()
            await asyncio.sleep(timing.look_up_split if name.is_split else timing.look_up)

    def _follow(self, group: asyncio.TaskGroup, found: Sequence[Address]) -> None:
        members, cluster, names = self._members, self._members.cluster, self._names
        seeds = members.settings.endpoints
        wanted = self._wanted = [
            *(address for seed in seeds for address in (names[seed].endpoints if seed in names else [seed])),
            *(address for address in found if address not in seeds),
        ]
        # The new ones come first, so that there is no moment with too few voters.
        for address in wanted:
            if self._probers.get(address) is None and address not in self._unlooked:
                name = str(replace(address, ip="")) if address.ip else ""
                cluster.add(str(address), members.loop.time(), name=name)
                prober = Prober(members, address, self._dial_if_wanted)
                self._probers[address] = group.create_task(prober.run())
        gone = {str(address): address for address in self._probers if address not in wanted}
        kept = still_needed([url for url, it in gone.items() if it.ip or it in names], cluster)
        for url, address in gone.items():
            if url not in kept:
                if task := self._probers.pop(address):
                    task.cancel()
                members.forget(url)

    def _dial_if_wanted(self, address: Address) -> Link:
        """A pod's old address may be given to any other pod."""
        if address not in self._wanted:
            raise ConnectionError(_LEFT_ITS_NAME)
        return self._dial(address)
