"""RangeStream, as a member serves it and as a client reads it."""

import asyncio

from etcd_retry_proxy._core.retry.methods import RANGE_STREAM
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.network import TAG

_CHUNK_SECONDS = 0.05
_CHUNK_KEYS = 3


def read_range(store, read, revision):
    reply, _ = store.evaluate(pb.TxnRequest(success=[pb.Op(range=read)]), revision)
    return reply.responses[0].range


class ListSession:
    """As in etcd, each chunk is read by itself, so a compaction can end the stream."""

    def __init__(self, etcd, stream):
        self._etcd, self._stream, self._member = etcd, stream, stream.member

    def applied(self):
        pass

    def take(self, request):
        etcd, member, index = self._etcd, self._member, self._etcd.index
        self._read = pb.RangeRequest.FromString(request)
        if member.version.startswith("3.6"):
            self._stream.reply(RpcError(Failure(Code.UNIMPLEMENTED, "unknown method RangeStream")))
        elif self._read.serializable:
            self._begin()
        else:
            etcd.when(lambda: etcd.in_touch(member) and member.index >= index, self._begin)

    def _begin(self):
        self._header = pb.Reply.FromString(self._etcd.header_of(self._member)).header
        self._read.revision = self._read.revision or self._header.revision
        self._send(0)

    def _send(self, sent):
        etcd, member, stream = self._etcd, self._member, self._stream
        if stream.ended or member.dead:
            return
        try:
            whole = read_range(member.store, self._read, member.revision)
        except RpcError as error:
            stream.reply(error)
            return
        chunk = pb.RangeResponse(kvs=whole.kvs[sent : sent + _CHUNK_KEYS])
        sent += _CHUNK_KEYS
        if last := sent >= len(whole.kvs):
            chunk.MergeFrom(pb.RangeResponse(header=self._header, more=whole.more, count=whole.count))
        stream.reply(pb.RangeStreamResponse(range_response=chunk).SerializeToString())
        if last:
            etcd.loop.call_later(_CHUNK_SECONDS, stream.reply, RpcError(Failure(Code.OK, "")))
        else:
            etcd.loop.call_later(
                _CHUNK_SECONDS, etcd.when, lambda: not member.frozen, lambda: self._send(sent)
            )


class Lister:
    """One client's list of the keys under `/k`."""

    def __init__(self, world, deadline=None, **fields):
        self._world, self._store = world, world.etcd.store
        self.read = pb.RangeRequest(key=b"/k", range_end=b"/l", **fields)
        self.chunks, self.times, self.upstreams = [], [], []
        self.writable = True
        self.ended = world.loop.create_future()
        self._least_revision = world.seen_revision if self.read.serializable else self._store.revision
        tag = f"list {len(world.users)}"
        world.users[tag] = self
        self.handler = world.proxy.stream(RANGE_STREAM.path, Caller(((TAG, tag),), deadline), self)
        self.handler.on_message(self.read.SerializeToString())
        self.handler.on_half_close()

    def sent(self, call, now):
        if call.method == "RangeStream":
            self.upstreams.append(call)

    def send(self, chunk):
        assert not self.ended.done()
        self.chunks.append(pb.RangeStreamResponse.FromString(chunk).range_response)
        self.times.append(self._world.loop.time())

    def end(self, failure):
        self.ended.set_result(failure)

    def read_on(self):
        self.writable = True
        self.handler.on_writable()

    @property
    def members(self):
        return [stream.member for stream in self.upstreams]

    async def has(self, chunks):
        assert await self._world.until(lambda: len(self.chunks) >= chunks, 30, step=0.005)
        return self

    async def is_whole(self):
        """It ends well, and its chunks add up to one Range at a revision that is not too old."""
        assert await asyncio.shield(self.ended) is None, self.ended.result()
        assert [chunk.HasField("header") for chunk in self.chunks] == [False] * (len(self.chunks) - 1) + [
            True
        ]
        merged = pb.RangeResponse()
        for chunk in self.chunks:
            merged.MergeFrom(chunk)
        revision = merged.header.revision
        assert revision >= self._least_revision
        merged.ClearField("header")
        compacted, self._store.compacted = self._store.compacted, 0
        assert merged == read_range(self._store, self.read, revision)
        self._store.compacted = compacted
