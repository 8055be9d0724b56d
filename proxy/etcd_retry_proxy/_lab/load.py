"""A small load on etcd's API, in the shapes that kube-apiserver sends, with every answer checked."""

import asyncio
import contextlib
import itertools
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._lab.report import Report, Request
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._transport.grpcio import dial
from etcd_retry_proxy._wire import etcd_pb2 as pb

_DEADLINE_SECONDS = 10
_PAUSE_SECONDS = 0.02


class Users(ABC):
    """Runs `_user` once for each user inside `async with`. Leaving lets them finish; an error does not."""

    def __init__(self, users: int) -> None:
        self.report = Report()
        self._users = users
        self._stopping = False
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._user(user)) for user in range(self._users)]
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        self._stopping = True
        if failure:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        else:
            await asyncio.gather(*self._tasks)

    @abstractmethod
    async def _user(self, user: int) -> None:
        """Work until `_stopping`."""


class Load(Users):
    """Each user loops over a new key: create, update, get, delete. It runs inside `async with`.

    Users are spread over `urls`, and move to the next when their connection breaks. They repeat no call, and
    give a key up after an error. Nobody else touches their keys, so a failed compare is a wrong answer.
    """

    def __init__(self, urls: Sequence[str], users: int = 8, value_bytes: int = 1) -> None:
        super().__init__(users)
        self._urls = urls
        self._values = b"1" * value_bytes, b"2" * value_bytes
        self._prefix = f"/load-{secrets.token_hex(4)}"

    async def _user(self, user: int) -> None:
        keys = (f"{self._prefix}/{user}/{turn}".encode() for turn in itertools.count())
        for turn in itertools.count(user):
            if self._stopping:
                return
            link = dial(parse_endpoint(self._urls[turn % len(self._urls)]))
            lost = None
            try:
                await link.connect(1)
                lost = asyncio.create_task(link.lost())
                while not (self._stopping or lost.done()):
                    with contextlib.suppress(RpcError, _WrongAnswerError):
                        await self._loop(link, next(keys))
                    await asyncio.sleep(_PAUSE_SECONDS)
            except RpcError:
                await asyncio.sleep(_PAUSE_SECONDS)
            finally:
                if lost:
                    lost.cancel()
                await link.close()

    async def _loop(self, link: Link, key: bytes) -> None:
        first, second = self._values
        created = await self._write(link, "create", key, 0, pb.Op(put=pb.PutRequest(key=key, value=first)))
        updated = await self._write(
            link, "update", key, created, pb.Op(put=pb.PutRequest(key=key, value=second))
        )
        reply = await self._call(link, "get", "Range", pb.RangeRequest(key=key).SerializeToString())
        expected = pb.KeyValue(
            key=key, value=second, version=2, create_revision=created, mod_revision=updated
        )
        if list(pb.RangeResponse.FromString(reply).kvs) != [expected]:
            raise self._wrong(key, "a get did not return the two acknowledged writes")
        await self._write(link, "delete", key, updated, pb.Op(delete=pb.DeleteRangeRequest(key=key)))

    async def _write(self, link: Link, operation: str, key: bytes, revision: int, change: pb.Op) -> int:
        """Make `change` if the key is at `revision`. Returns the new revision."""
        request = pb.TxnRequest(
            compare=[pb.Compare(target=pb.Compare.MOD, key=key, mod_revision=revision)],
            success=[change],
            failure=[pb.Op(range=pb.RangeRequest(key=key))] if revision else [],
        )
        reply = pb.TxnResponse.FromString(
            await self._call(link, operation, "Txn", request.SerializeToString())
        )
        if not reply.succeeded:
            raise self._wrong(key, f"the {operation} was told of a conflict")
        return reply.header.revision

    async def _call(self, link: Link, operation: str, method: str, request: bytes) -> bytes:
        start, error = time.monotonic(), None
        try:
            return await ask(link, f"/etcdserverpb.KV/{method}", request, (), _DEADLINE_SECONDS)
        except RpcError as failed:
            error = failed.failure.message
            raise
        finally:
            self.report.requests.append(
                Request(operation, method == "Txn", start, time.monotonic() - start, error)
            )

    def _wrong(self, key: bytes, what: str) -> Exception:
        self.report.wrong_answers.append(f"{key.decode()}: {what}")
        return _WrongAnswerError()


class _WrongAnswerError(Exception):
    """Ends a user's work on a key."""
