"""Finds a link that has died in silence while its member is well. The rule is in `cluster/silence.py`."""

import asyncio
import contextlib
from typing import Final

from etcd_retry_proxy._asking import ask
from etcd_retry_proxy._core.cluster import silence
from etcd_retry_proxy._core.retry.methods import HEALTH_CHECK
from etcd_retry_proxy._core.rpc import Origin, RpcError
from etcd_retry_proxy._members.links import MemberLinks, was_answered
from etcd_retry_proxy._members.members import Members
from etcd_retry_proxy._ports import Link
from etcd_retry_proxy._waiting import discard_task, wait_for_event

# gRPC refuses an unknown service by quoting its name, so this is large both ways, and needs no rights.
# HTTP/2's header compression cannot shorten these letters.
_LARGE_PATH: Final = f"/etcd_retry_proxy.{'XZ' * 3000}/PathCheck"
_LARGE_REQUEST: Final = bytes(16 << 10)


async def until_dead(members: Members, links: MemberLinks, link: Link) -> None:
    """A dead link looks like an idle one, so a quiet link is asked something, sooner if a call waits."""
    now, timing = members.loop.time, members.cluster.timing
    due = links.check_due if link is links.calls else asyncio.Event()
    while True:
        if (pause := link.heard_at + timing.quiet_link - now()) > 0:
            await wait_for_event(due, max(pause, timing.link_poll))
        else:
            await asyncio.sleep(timing.link_poll)
        if now() - link.heard_at >= timing.overdue and not await _is_alive(members, links, link):
            return


async def _is_alive(members: Members, links: MemberLinks, link: Link) -> bool:
    timing = members.cluster.timing
    question = asyncio.create_task(_hear_every_connection(link, members.loop.time(), timing.link_poll / 5))
    asked_at = None
    try:
        while not (await asyncio.wait([question], timeout=timing.link_poll))[0]:
            if asked_at is None or link.heard_at >= asked_at:
                # Not counted from the call: had the proxy been paused then, the question left late.
                asked_at = members.loop.time()
                link.poke()
                members.link_silent(links, link, silent=True)
            elif silence.is_dead(links.member, asked_at, link.heard_at, timing):
                return False
            links.status_due.set()
    finally:
        discard_task(question)
    members.link_silent(links, link, silent=False)
    return True


async def _hear_every_connection(link: Link, since: float, poll_seconds: float) -> None:
    link.poke()
    try:
        # A health check needs no rights, quorum or disk, and even its refusal is a sign of life.
        await ask(link, HEALTH_CHECK.path, b"", (), None)
    except RpcError as error:
        if error.failure.origin is Origin.PROXY:
            return  # That is no silence.
    while link.heard_at < since:  # noqa: ASYNC110 - an event would cost every read from the socket.
        await asyncio.sleep(poll_seconds)


async def carries_large_messages(link: Link, timeout: float) -> bool:
    """A path with a wrong MTU passes every probe, and loses the first real write."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            try:
                await ask(link, _LARGE_PATH, _LARGE_REQUEST, (), None)
            except RpcError as error:
                # A next hop that takes no headers of this size cannot be tested.
                return error.failure.origin is not Origin.PROXY or was_answered(error)
            return True
    return False
