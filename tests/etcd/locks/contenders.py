"""A client with a lease of its own, which contends under one name."""

import asyncio

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually

LOCK, CAMPAIGN = "/v3lockpb.Lock/Lock", "/v3electionpb.Election/Campaign"


class Contender:
    def __init__(self, client, name, lease, method=LOCK):
        self.client, self.name, self.lease, self.method = client, name, lease, method
        self.key = f"{name}/{lease:x}".encode()

    @classmethod
    async def on(cls, client, name, method=LOCK):
        return cls(client, name, await client.grant(600), method)

    def through(self, client):
        return Contender(client, self.name, self.lease, self.method)

    async def acquire(self, timeout=None):
        request = pb.ContendRequest(name=self.name.encode(), lease=self.lease)
        await self.client.call(self.method, request, timeout=timeout)

    async def release(self):
        await self.client.call("/v3lockpb.Lock/Unlock", pb.UnlockRequest(key=self.key))

    async def queue_up(self, witness, acquiring=None):
        """Returns the task of a call that has written its key."""
        before = await witness.kv(self.key)
        task = asyncio.ensure_future(acquiring or self.acquire())

        async def has_written():
            return await witness.kv(self.key) not in (None, before)

        await eventually(has_written)
        return task


async def line(client, name):
    """The keys, the holder's first."""
    read = await client.get(f"{name}/", prefix=True, sort_target=2, sort_order=1)
    return [kv.key for kv in read.kvs]


async def line_becomes(client, name, *contenders):
    async def matches():
        assert await line(client, name) == [contender.key for contender in contenders]
        return True

    await eventually(matches)


async def observe(client, name):
    stream = client.stream("/v3electionpb.Election/Observe", pb.LeaderResponse)
    await stream.send(pb.LeaderRequest(name=name.encode()))
    await stream.half_close()
    return stream
