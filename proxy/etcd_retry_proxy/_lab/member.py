"""One real etcd process on loopback."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from etcd_retry_proxy._asking import ask, each_message
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import Failure, Metadata, RpcError
from etcd_retry_proxy._lab import disk
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import LocalError, Process
from etcd_retry_proxy._lab.scrape import Metrics, http_get
from etcd_retry_proxy._ports import Link, Pem
from etcd_retry_proxy._transport.grpcio import dial
from etcd_retry_proxy._wire import etcd_pb2 as pb

_NEEDS_LOGIN = ("etcdserver: user name is empty", "etcdserver: invalid auth token")
_SNAPSHOT_BLOB_FIELD = 3


@dataclass(frozen=True)
class Tls:
    """TLS on the members' client URLs."""

    issue: Callable[[str], tuple[Path, Path]]
    """A member's certificate and key files, given its name."""
    client: Pem
    """What the cluster's own calls use."""
    client_ca: Path | None = None
    """Set to require client certificates."""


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
        tls: Tls | None,
        *,
        relayed: bool,
        slowable_disk: bool = False,
    ) -> None:
        self.name = name
        self.id = 0
        self.binary = binary
        self.flags = list(flags)
        self.data_dir = folder / name
        self.log = folder / f"{name}.log"
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.peer_port = free_port()
        self.peer_url = f"http://{HOST}:{self.peer_port}"
        self.peer_listen_port = free_port() if relayed else self.peer_port
        self.bootstrap_flags: list[str] = []
        """How to found or join the cluster. etcd ignores them once it has data."""
        self.starting = False
        """Launched, and since then neither seen to serve nor ended on purpose."""
        self.root_password: str | None = None
        self._token: Metadata = ()
        self._metrics_authority = f"{HOST}:{free_port()}"
        self._process: Process | None = None
        self._sync_delay_file = folder / f"{name}.sync-delay" if slowable_disk else None
        self._pem = tls.client if tls else None
        self._tls_flags = []
        if tls:
            cert, key = tls.issue(name)
            self._tls_flags = [f"--cert-file={cert}", f"--key-file={key}"]
            if tls.client_ca:
                self._tls_flags += ["--client-cert-auth", f"--trusted-ca-file={tls.client_ca}"]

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
            f"--listen-metrics-urls=http://{self._metrics_authority}",
            "--logger=zap",
            "--bcrypt-cost=4",
        ]
        if self._sync_delay_file:
            command = [sys.executable, "-IS", disk.__file__, str(self._sync_delay_file), *command]
        self._process = Process(
            [*command, *self.bootstrap_flags, *self._tls_flags, *self.flags, *once], self.log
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

    async def restart(self, binary: Path | None = None) -> None:
        """Stop it gracefully and launch it again, from another `binary` if given."""
        await self.stop()
        self.binary = binary or self.binary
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
        await self.status()  # Logs in, if that is needed.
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

    async def snapshot(self, file: Path) -> None:
        await self.status()  # Logs in, if that is needed.
        with file.open("wb") as output:

            def write(chunk: bytes) -> None:
                for field in UnknownFieldSet(pb.Reply.FromString(chunk)):  # type: ignore[attr-defined]
                    if field.field_number == _SNAPSHOT_BLOB_FIELD:
                        output.write(field.data)

            async with self._link() as link:
                await each_message(link, "/etcdserverpb.Maintenance/Snapshot", self._token, 120, write)

    async def metrics(self) -> Metrics:
        return Metrics((await http_get(self._metrics_authority, "/metrics"))[1])

    async def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the matching series, such as `etcd_debugging_mvcc_watcher_total`."""
        metrics = await self.metrics()
        if not metrics.declares(name):
            raise LookupError(f"{self.name} has no metric {name}")
        return metrics.sum(name, **labels)

    async def call(self, method: str, request: Message | None = None, timeout: float = 5) -> bytes:
        """Make one call such as `KV/Range` on a new connection, as root if auth is on. Raises `RpcError`."""
        path, body = f"/etcdserverpb.{method}", request.SerializeToString() if request else b""
        async with self._link(timeout) as link:
            try:
                return await ask(link, path, body, self._token, timeout)
            except RpcError as error:
                if self.root_password is None or not error.failure.message.endswith(_NEEDS_LOGIN):
                    raise
            login = pb.AuthenticateRequest(name="root", password=self.root_password).SerializeToString()
            reply = await ask(link, "/etcdserverpb.Auth/Authenticate", login, (), timeout)
            self._token = (("token", pb.AuthenticateResponse.FromString(reply).token),)
            return await ask(link, path, body, self._token, timeout)

    @contextlib.asynccontextmanager
    async def _link(self, timeout: float = 5) -> AsyncIterator[Link]:
        link = dial(parse_endpoint(self.url), self._pem)
        try:
            await link.connect(timeout)
            yield link
        finally:
            await link.close()
