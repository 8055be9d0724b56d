"""The lab's member, with what only tests need of it: TLS, a login, metrics, snapshots and upgrades."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.unknown_fields import UnknownFieldSet

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._lab import member
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.proxy import http_get
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support.metrics import Metrics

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


class _SnapshotWriter:
    def __init__(self, output):
        self._output = output
        self.ended = asyncio.get_running_loop().create_future()

    def on_message(self, chunk):
        for field in UnknownFieldSet(pb.Reply.FromString(chunk)):
            if field.field_number == _SNAPSHOT_BLOB_FIELD:
                self._output.write(field.data)

    def on_writable(self):
        pass

    def on_end(self, failure):
        if not self.ended.done():
            self.ended.set_result(failure)


class Member(member.Member):
    def __init__(self, *arguments, tls, root_password, **options):
        super().__init__(*arguments, **options)
        self.root_password = root_password
        self._metrics_authority = f"{HOST}:{free_port()}"
        self._more_flags = [f"--listen-metrics-urls=http://{self._metrics_authority}", "--bcrypt-cost=4"]
        if tls:
            self.url, self._pem = self.url.replace("http", "https"), tls.client
            cert, key = tls.issue(self.name)
            self._more_flags += [f"--cert-file={cert}", f"--key-file={key}"]
            if tls.client_ca:
                self._more_flags += ["--client-cert-auth", f"--trusted-ca-file={tls.client_ca}"]

    async def restart(self, binary=None):
        """Stop it gracefully and launch it again, from another `binary` if given."""
        self.binary = binary or self.binary
        await super().restart()

    async def call(self, method, request=None, timeout=5):
        """As root, if auth is on."""
        try:
            return await super().call(method, request, timeout)
        except RpcError as error:
            if self.root_password is None or not error.failure.message.endswith(_NEEDS_LOGIN):
                raise
        login = pb.AuthenticateRequest(name="root", password=self.root_password).SerializeToString()
        async with self._link(timeout) as link:
            reply = await ask(link, "/etcdserverpb.Auth/Authenticate", login, (), timeout)
        self._token = (("token", pb.AuthenticateResponse.FromString(reply).token),)
        return await super().call(method, request, timeout)

    @contextlib.asynccontextmanager
    async def defragmenting(self):
        await self.status()  # Logs in, if that is needed.
        async with super().defragmenting():
            yield

    async def snapshot(self, file):
        await self.status()  # Logs in, if that is needed.
        with file.open("wb") as output:
            async with self._link() as link, asyncio.timeout(120):
                writer = _SnapshotWriter(output)
                stream = link.stream("/etcdserverpb.Maintenance/Snapshot", self._token, None, writer)
                try:
                    stream.send(b"")
                    stream.half_close()
                    if failure := await writer.ended:
                        raise RpcError(failure)
                finally:
                    stream.cancel()

    async def metrics(self):
        return Metrics((await http_get(self._metrics_authority, "/metrics"))[1])

    async def metric(self, name, /, **labels):
        """The sum of the matching series, such as `etcd_debugging_mvcc_watcher_total`."""
        metrics = await self.metrics()
        if not metrics.declares(name):
            raise LookupError(f"{self.name} has no metric {name}")
        return metrics.sum(name, **labels)
