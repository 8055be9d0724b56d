"""What a name in --endpoints stands for: one endpoint or, as with a headless Service, one for each address.

Many addresses do not make many members: a host can have IPv4 and IPv6, or several interfaces, and listen on
only some. Each dead endpoint would count as a silent voter. So a name is split only once two addresses of one
family have answered as different members.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._members.links import header_at
from etcd_retry_proxy._ports import Dial, LookUp
from etcd_retry_proxy._waiting import discard_task


class Name:
    def __init__(self, address: Address, look_up: LookUp, dial: Dial) -> None:
        self._address, self._look_up, self._dial = address, look_up, dial
        self.endpoints = [address]
        self._uses_ipv6 = False
        self._of_one_member: Sequence[Address] = ()

    @property
    def is_split(self) -> bool:
        """It stays so, however few addresses remain."""
        return self._address not in self.endpoints

    async def refresh(self, look_up_seconds: float, ask_seconds: float) -> None:
        found = [replace(self._address, ip=ip) for ip in await self._look_up(self._address, look_up_seconds)]
        if not self.is_split:
            siblings = [it for it in found if len(_of_family(found, _is_ipv6(it))) > 1]
            if siblings == self._of_one_member or not await self._finds_two_members(siblings, ask_seconds):
                return
        if found:
            self.endpoints = _of_family(found, self._uses_ipv6) or found

    async def _finds_two_members(self, addresses: Sequence[Address], seconds: float) -> bool:
        """It does not wait for the silent ones once it has two."""
        members: dict[bool, set[tuple[int, int]]] = {False: set(), True: set()}
        asking = {asyncio.create_task(self._member_at(address, seconds)): address for address in addresses}
        answers = 0
        try:
            while asking:
                done, _ = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in asking if task in done]:
                    is_ipv6 = _is_ipv6(asking.pop(task))
                    if member := task.result():
                        answers += 1
                        members[is_ipv6].add(member)
                    if len(members[is_ipv6]) > 1:
                        self._uses_ipv6 = is_ipv6
                        return True
        finally:
            for task in asking:
                discard_task(task)
        self._of_one_member = addresses if answers == len(addresses) else ()
        return False

    async def _member_at(self, address: Address, seconds: float) -> tuple[int, int] | None:
        link = self._dial(address)
        try:
            with contextlib.suppress(RpcError, TimeoutError, DecodeError):
                async with asyncio.timeout(seconds):
                    await link.connect(seconds)
                    header = await header_at(link, seconds)
                return (header.cluster_id, header.member_id) if header.member_id else None
        finally:
            await link.close()
        return None


def _is_ipv6(address: Address) -> bool:
    return ":" in address.ip


def _of_family(addresses: Sequence[Address], is_ipv6: bool) -> list[Address]:
    return [address for address in addresses if _is_ipv6(address) == is_ipv6]
