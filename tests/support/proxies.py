"""Waiting until a proxy sees what a test is about to rely on."""

import asyncio

from tests.support.running import eventually


async def reaches(proxy, name, value, **labels):
    """Wait until a metric is at exactly `value`. A call may be counted after its client has the reply."""

    async def reached():
        assert await proxy.metric(name, **labels) == value, f"{name} {labels}"
        return True

    await eventually(reached)


async def exceeds(proxy, name, value, **labels):
    async def exceeded():
        assert await proxy.metric(name, **labels) > value, f"{name} {labels}"
        return True

    await eventually(exceeded)


async def acquainted(proxy):
    """Wait until it has a verdict on every endpoint. It can be ready before it knows the leader."""
    await reaches(proxy, "endpoint_state", 0, state="probing")
    return proxy


async def during_an_election(cluster, proxy, call):
    """Kill the leader of three, and let no successor be elected until the proxy holds a call.

    Returns the result of `call()`. It starts once the proxy knows of the death, so no write is lost to it.
    """
    await reaches(proxy, "usable_members", 3)
    leader, (follower, _) = await cluster.leader(), await cluster.followers()
    follower.freeze()
    try:
        await leader.kill()
        await exceeds(proxy, "endpoint_state", 0, state="down")
        calling = asyncio.ensure_future(call())
        await exceeds(proxy, "held_calls", 0)
    finally:
        follower.thaw()
    return await calling
