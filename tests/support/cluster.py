"""The lab's cluster, with what only tests do to it."""

import asyncio
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from etcd_retry_proxy._lab import cluster
from etcd_retry_proxy._lab.cluster import persist
from etcd_retry_proxy._lab.process import LocalError, Process
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support.member import Member


class Cluster(cluster.Cluster):
    """`member_flags` go to one member, by its index."""

    def __init__(self, *arguments, member_flags=None, tls=None, **options):
        super().__init__(*arguments, **options)
        self._member_flags, self._tls, self._root_password = member_flags or {}, tls, None

    def _make_member(self, index, flags):
        return Member(
            f"m{index}",
            self.folder,
            self._binary,
            [*self._flags, *self._member_flags.get(index, ()), *flags],
            tls=self._tls,
            root_password=self._root_password,
            relayed=self._network is not None,
            slowable_disk=self._slowable_disks,
        )

    def use_root_password(self, password: str) -> None:
        """Let the cluster's own calls log in, once auth is on."""
        self._root_password = password
        for member in self._every_member:
            member.root_password = password

    async def revision(self) -> int:
        return pb.Reply.FromString(
            await self.call("KV/Range", pb.RangeRequest(key=b"health"))
        ).header.revision

    async def compact(self, revision: int | None = None) -> int:
        """Compact at `revision`, or else at the current one. Returns it."""
        revision = revision or await self.revision()
        await self.call("KV/Compact", pb.CompactionRequest(revision=revision, physical=True))
        return revision

    async def add_learner(self, *flags: str, start: bool = True) -> Member:
        """Add a learner, and `join` it unless `start` is false. etcd refuses in a cluster's first 5 s."""
        member = await self.new_member(*flags)

        async def add() -> int:
            for listed in await self._member_list():
                if member.peer_url in listed.peer_urls:
                    return listed.id
            request = pb.MemberAddRequest(peer_urls=[member.peer_url], is_learner=True)
            return pb.MemberAddResponse.FromString(await self.call("Cluster/MemberAdd", request)).member.id

        member.id = await persist(add)
        self.members.append(member)
        if start:
            await self.join(member)
        return member

    async def promote(self, member: Member) -> None:
        """Make a learner a voter, once it has caught up."""

        async def promote() -> None:
            if any(listed.id == member.id and listed.is_learner for listed in await self._member_list()):
                await self.call("Cluster/MemberPromote", pb.MemberRequest(id=member.id))
            if (await member.status()).is_learner:
                raise LocalError(f"{member.name} is still a learner")

        await persist(promote)

    # Disaster recovery

    async def snapshot(self) -> Path:
        file = self.folder / f"{secrets.token_hex(4)}.snapshot"
        await (await self.leader()).snapshot(file)
        return file

    async def restore(
        self, snapshot: Path, tool: Sequence[str | Path], *, new_cluster_id: bool = False
    ) -> None:
        """Kill every member, restore each from `snapshot` on its old ports, and wait until they serve.

        `tool` is a command with the flags of `etcdutl snapshot restore`. The ID is a hash of the members'
        peer URLs and a token, so it can stay the same only if the members are the founding ones.
        """
        if new_cluster_id:
            self._token = secrets.token_hex(8)
        await asyncio.gather(*(member.kill() for member in self.members))
        for member in self.members:
            shutil.rmtree(member.data_dir)
            member.bootstrap_flags = self._founding_flags()
            flags = [
                f"--name={member.name}",
                f"--data-dir={member.data_dir}",
                f"--initial-advertise-peer-urls={member.peer_url}",
            ]
            restore = Process([*tool, *flags, *member.bootstrap_flags, snapshot], member.log)
            if await restore.wait():
                raise LocalError(f"restoring {member.name} failed:\n{restore.output(15)}")
        for member in self.members:
            member.start()
        await self.wait_healthy()

    async def force_new_cluster(self, member: Member) -> list[Member]:
        """Restart `member` with `--force-new-cluster`, as the only member. Returns the others.

        They are left as they are. In a partitionable cluster they are also cut off from `member`, so if
        they run, they go on as a second cluster under the same ID.
        """
        others = [other for other in self.members if other is not member]
        await member.kill()
        # Told that they were removed, the others would exit.
        if self._network:
            await self._network.set_isolated(member.peer_port, True)
        member.start("--force-new-cluster")
        self.members = [member]
        await self.wait_healthy()
        return others
