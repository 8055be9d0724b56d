"""A real etcd cluster on loopback, and what can happen to it as a whole."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

from google.protobuf.message import Message

from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._lab import disk
from etcd_retry_proxy._lab.member import Member
from etcd_retry_proxy._lab.peers import PeerNetwork
from etcd_retry_proxy._lab.process import LocalError
from etcd_retry_proxy._wire import etcd_pb2 as pb

_T = TypeVar("_T")
_PATIENCE_SECONDS = 60


class Cluster:
    """`size` members named m0, m1, ..., with their data in a temporary folder.

        async with Cluster(etcd) as cluster:
            leader = await cluster.leader()
            await leader.kill()
            leader.start()
            await cluster.wait_healthy()

    Faults of one process (kill, restart, freeze, starved, slow_disk, defragment) are methods of `Member`.
    `flags` go to every member. `partition` needs `partitionable`, which sends raft's traffic through this
    process. `Member.slow_disk` needs `slowable_disks`.
    """

    def __init__(
        self,
        binary: Path,
        size: int = 3,
        *,
        flags: Sequence[str] = (),
        partitionable: bool = False,
        slowable_disks: bool = False,
    ) -> None:
        if slowable_disks and not disk.is_supported():
            raise LocalError("a slow disk needs Linux 5.5 or later, on x86-64 or ARM64")
        self._slowable_disks = slowable_disks
        self.folder = Path(tempfile.mkdtemp(prefix="etcd-retry-proxy-"))
        self.members: list[Member] = []
        """The current members, learners included, running or not."""
        self._binary, self._size, self._flags = binary, size, flags
        self._network = PeerNetwork() if partitionable else None
        self._every_member: list[Member] = []
        self._isolated: set[Member] = set()
        self._token = secrets.token_hex(8)

    async def __aenter__(self) -> Self:
        try:
            self.members = [await self.new_member() for _ in range(self._size)]
            for member in self.members:
                member.bootstrap_flags = self._founding_flags()
                member.start()
            await self.wait_healthy()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(member.kill() for member in self._every_member))
        if self._network:
            await self._network.close()
        shutil.rmtree(self.folder)

    @property
    def urls(self) -> list[str]:
        return [member.url for member in self.members]

    @property
    def endpoints(self) -> str:
        """The client URLs, as `--endpoints` takes them."""
        return ",".join(self.urls)

    # Looking

    async def leader(self) -> Member:
        """The member that leads and serves, waiting through an election."""

        async def leads(member: Member) -> bool:
            status = await member.status(timeout=1)
            return status.leader == status.header.member_id and await member.serves()

        async def find() -> Member:
            members = self._reachable()
            answers = await asyncio.gather(*map(leads, members), return_exceptions=True)
            if True not in answers:
                raise LocalError(f"none of {members} leads")
            return members[answers.index(True)]

        return await persist(find)

    async def followers(self) -> list[Member]:
        """The members but the leader that are running, thawed and not cut off. Learners count."""
        leader = await self.leader()
        return [member for member in self._reachable() if member is not leader]

    async def wait_healthy(self) -> None:
        """Wait until every member serves, except those that were stopped, frozen or cut off beforehand."""
        crashed = [member for member in self.members if member.starting and not member.running]
        for member in (*crashed, *self._reachable()):
            await member.process.wait_until(member.serves, f"{member.name} serves", _PATIENCE_SECONDS)

    async def call(self, method: str, request: Message | None = None) -> bytes:
        """Make one call such as `KV/Put` on the leader. Raises `RpcError`."""
        return await (await self.leader()).call(method, request)

    # Faults

    async def move_leader(self, to: Member | None = None) -> Member:
        """Hand the lead to `to`, or else to the next voter in turn. Returns the new leader."""

        async def move() -> Member:
            leader = await self.leader()
            target = to
            if target is None:
                members = self._reachable()
                at = members.index(leader)
                others = members[at + 1 :] + members[:at]
                voters = [member for member in others if not (await member.status()).is_learner]
                if not voters:
                    raise LocalError("no other voter can take the lead")
                target = voters[0]
            if target is not leader:
                await leader.call("Maintenance/MoveLeader", pb.MemberRequest(id=target.id), timeout=2)
            return target

        return await persist(move)

    async def partition(self, member: Member) -> None:
        """Silently cut `member` off from its peers, both ways. Clients still reach it."""
        if self._network is None:
            raise LocalError("partition needs Cluster(partitionable=True)")
        self._isolated.add(member)
        await self._network.set_isolated(member.peer_port, True)

    async def heal(self) -> None:
        """End every partition."""
        while self._network and self._isolated:
            await self._network.set_isolated(self._isolated.pop().peer_port, False)

    # Membership

    async def new_member(self, *flags: str) -> Member:
        """Ports and a folder for a member that etcd does not know yet.

        To join it by hand, send MemberAdd with its `peer_url`, then call `join`.
        """
        member = self._make_member(len(self._every_member), flags)
        self._every_member.append(member)
        if self._network:
            await self._network.add(member.peer_port, member.peer_listen_port)
        return member

    async def join(self, member: Member) -> None:
        """Start a member that etcd was told about, and wait until it serves."""

        async def start() -> None:
            listed = await self._member_list()
            names = {known.peer_url: known.name for known in self._every_member}
            peers = ",".join(f"{names.get(url, peer.id)}={url}" for peer in listed for url in peer.peer_urls)
            member.bootstrap_flags = [f"--initial-cluster={peers}", "--initial-cluster-state=existing"]
            await member.kill()
            member.start()
            # It exits if the peer that it asks has another member list than ours, as during other joins.
            await member.process.wait_until(member.serves, f"{member.name} serves", _PATIENCE_SECONDS)

        if member not in self.members:
            self.members.append(member)
        await persist(start)

    async def remove(self, member: Member) -> None:
        """Remove a member, the leader too. Its process then exits by itself."""

        async def remove() -> None:
            if any(listed.id == member.id for listed in await self._member_list()):
                await self.call("Cluster/MemberRemove", pb.MemberRequest(id=member.id))

        await persist(remove)
        self.members.remove(member)

    def _make_member(self, index: int, flags: Sequence[str]) -> Member:
        relayed, slowable = self._network is not None, self._slowable_disks
        return Member(
            f"m{index}",
            self.folder,
            self._binary,
            [*self._flags, *flags],
            relayed=relayed,
            slowable_disk=slowable,
        )

    def _founding_flags(self) -> list[str]:
        peers = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        return [f"--initial-cluster={peers}", f"--initial-cluster-token={self._token}"]

    def _reachable(self) -> list[Member]:
        return [m for m in self.members if m.running and not m.process.frozen and m not in self._isolated]

    async def _member_list(self) -> Sequence[pb.Member]:
        reply = await self.call("Cluster/MemberList", pb.MemberListRequest(linearizable=True))
        return pb.MemberListResponse.FromString(reply).members


async def persist(attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Repeat `attempt` through failures that pass with time."""
    deadline = asyncio.get_running_loop().time() + _PATIENCE_SECONDS
    while True:
        try:
            return await attempt()
        except (RpcError, LocalError) as error:
            if asyncio.get_running_loop().time() > deadline:
                raise LocalError(f"still failing after {_PATIENCE_SECONDS} s: {error}") from error
        await asyncio.sleep(0.05)
