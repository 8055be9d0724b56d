"""One real etcd process on loopback."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path

from google.protobuf.message import Message

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import Failure, Metadata, RpcError
from etcd_retry_proxy._lab import disk
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import LocalError, Process
from etcd_retry_proxy._ports import Link, Pem
from etcd_retry_proxy._transport.grpcio import dial
from etcd_retry_proxy._wire import etcd_pb2 as pb


class _StoppedReader:
    stop: Callable[[], None]

    def __init__(self) -> None:
        self.has_begun = asyncio.Event()

    def on_message(self, message: bytes) -> None:
        self.stop()
        self.has_begun.set()

    def on_writable(self) -> None:
        pass

    def on_end(self, failure: Failure | None) -> None:
        self.has_begun.set()


class Member:
    """A member of a `Cluster`. It keeps its ports and data through restarts.

    `binary` and `flags` are read at each start, so changing them while it is down upgrades or reconfigures
    it. `flags` come last, and so override the harness's own.
    """

    def __init__(
        self,
        name: str,
        folder: Path,
        binary: Path,
        flags: Sequence[str],
        *,
        relayed: bool,
        slowable_disk: bool,
    ) -> None:
        self.name = name
        self.id = 0
        self.binary = binary
        self.flags = list(flags)
        self.data_dir = folder / name
        self.log = folder / f"{name}.log"
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.peer_port = free_port()
        self.peer_url = f"http://{HOST}:{self.peer_port}"
        self.peer_listen_port = free_port() if relayed else self.peer_port
        self.bootstrap_flags: list[str] = []
        """How to found or join the cluster. etcd ignores them once it has data."""
        self.starting = False
        """Launched, and since then neither seen to serve nor ended on purpose."""
        self._token: Metadata = ()
        self._process: Process | None = None
        self._sync_delay_file = folder / f"{name}.sync-delay" if slowable_disk else None
        self._pem: Pem | None = None
        self._more_flags: list[str] = []

    def __repr__(self) -> str:
        return f"<{self.name} {self.url}>"

    @property
    def process(self) -> Process:
        if self._process is None:
            raise LocalError(f"{self.name} was never started")
        return self._process

    @property
    def running(self) -> bool:
        """Whether its process exists, frozen or not."""
        return self._process is not None and self._process.running

    def start(self, *once: str) -> None:
        """Launch it, with the flags `once` this time only. To wait, use `Cluster.wait_healthy`."""
        if self.running:
            raise LocalError(f"{self.name} is already running")
        self.starting = True
        command = [
            str(self.binary),
            f"--name={self.name}",
            f"--data-dir={self.data_dir}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls=http://{HOST}:{self.peer_listen_port}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            "--logger=zap",
        ]
        if self._sync_delay_file:
            command = [sys.executable, "-IS", disk.__file__, str(self._sync_delay_file), *command]
        self._process = Process(
            [*command, *self.bootstrap_flags, *self._more_flags, *self.flags, *once], self.log
        )

    async def kill(self) -> None:
        """SIGKILL, if it runs."""
        self.starting = False
        if self.running:
            await self.process.kill()

    async def stop(self) -> None:
        """SIGTERM, and wait for the exit. Open streams delay that by up to 7 s."""
        self.starting = False
        await self.process.stop()

    async def restart(self) -> None:
        await self.stop()
        self.start()

    def freeze(self) -> None:
        """SIGSTOP: connections stay open, and nothing answers."""
        self.process.freeze()

    def thaw(self) -> None:
        self.process.thaw()

    def starved(self) -> contextlib.AbstractContextManager[None]:
        """Inside, it runs for 30 ms and stops for 400 ms, over and over."""
        return self.process.starved()

    @contextlib.contextmanager
    def slow_disk(self, sync_seconds: float = 0.3) -> Iterator[None]:
        """Inside, each fsync takes `sync_seconds` longer."""
        if self._sync_delay_file is None:
            raise LocalError("a slow disk needs Cluster(slowable_disks=True)")
        self._sync_delay_file.write_text(str(sync_seconds))
        try:
            yield
        finally:
            self._sync_delay_file.unlink()

    async def status(self, timeout: float = 10) -> pb.StatusResponse:
        return pb.StatusResponse.FromString(await self.call("Maintenance/Status", timeout=timeout))

    async def serves(self) -> bool:
        """Whether it answers a linearizable read now or, as a learner, knows a leader."""
        try:
            status = await self.status(timeout=1)
            self.id = status.header.member_id
            if status.leader and not status.is_learner:
                await self.call("KV/Range", pb.RangeRequest(key=b"health"), timeout=1)
        except RpcError:
            return False
        if status.leader:
            self.starting = False
        return bool(status.leader)

    async def defragment(self) -> None:
        """Returns when it is done. Meanwhile the member answers nothing."""
        await self.call("Maintenance/Defragment", timeout=120)

    @contextlib.asynccontextmanager
    async def defragmenting(self) -> AsyncIterator[None]:
        """A defragmentation that lasts until the block ends, as that of a huge database would.

        It cannot replace the file while a snapshot is being read. So the database must be larger than what
        gRPC buffers for a reader that has stopped: 32 MB is enough.
        """
        async with self._link() as link:
            reader = _StoppedReader()
            snapshot = link.stream("/etcdserverpb.Maintenance/Snapshot", self._token, None, reader)
            try:
                snapshot.send(b"")
                snapshot.half_close()
                reader.stop = snapshot.pause
                await reader.has_begun.wait()
                defragmentation = asyncio.create_task(self.defragment())
                yield
                if defragmentation.done():
                    raise LocalError(f"the database of {self.name} is too small for a long defragmentation")
            finally:
                snapshot.cancel()
        await defragmentation

    async def call(self, method: str, request: Message | None = None, timeout: float = 5) -> bytes:
        """Make one call such as `KV/Range` on a new connection. Raises `RpcError`."""
        path, body = f"/etcdserverpb.{method}", request.SerializeToString() if request else b""
        async with self._link(timeout) as link:
            return await ask(link, path, body, self._token, timeout)

    @contextlib.asynccontextmanager
    async def _link(self, timeout: float = 5) -> AsyncIterator[Link]:
        link = dial(parse_endpoint(self.url), self._pem)
        try:
            await link.connect(timeout)
            yield link
        finally:
            await link.close()
