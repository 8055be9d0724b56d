"""The network between members, relayed so that it can be partitioned without root."""

import asyncio
import contextlib
import re
import threading
from collections.abc import Coroutine
from typing import Any

from etcd_retry_proxy._lab.ports import HOST

# Every raft request names its sender (etcd v3.4 to v3.7, server/etcdserver/api/rafthttp/util.go).
_SENDER = re.compile(rb"\r\nX-PeerURLs: http://[\d.]+:(\d+)", re.IGNORECASE)


class PeerNetwork:
    """Relays each member's advertised peer port to its real one. Members go by their advertised port.

    A partition stalls every connection to a member, and its raft connections to the others. A lease renewal
    that it forwards does not name its sender, and so passes until the member notices that it has no leader.
    """

    def __init__(self) -> None:
        self._isolated: set[int] = set()
        self._healed = asyncio.Condition()
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task[None]] = set()
        # On the caller's loop, any pause of the caller would stop the heartbeats and start an election.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="peer-network", daemon=True)
        self._thread.start()

    async def add(self, advertised_port: int, real_port: int) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._relay(reader, writer, advertised_port, real_port))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

        async def listen() -> None:
            self._servers.append(await asyncio.start_server(accept, HOST, advertised_port))

        await self._run(listen())

    async def set_isolated(self, member: int, isolated: bool) -> None:
        async def change() -> None:
            async with self._healed:
                (self._isolated.add if isolated else self._isolated.discard)(member)
                self._healed.notify_all()

        await self._run(change())

    async def close(self) -> None:
        async def close() -> None:
            for server in self._servers:
                server.close()
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others)

        await self._run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _run(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _relay(
        self, from_sender: asyncio.StreamReader, to_sender: asyncio.StreamWriter, member: int, real_port: int
    ) -> None:
        ends = {member}

        async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(1 << 18):
                    if len(ends) == 1 and reader is from_sender and (sender := _SENDER.search(data)):
                        ends.add(int(sender[1]))
                    if ends & self._isolated:
                        async with self._healed:
                            await self._healed.wait_for(lambda: not ends & self._isolated)
                    writer.write(data)
                    await writer.drain()

        with contextlib.closing(to_sender), contextlib.suppress(OSError):
            from_member, to_member = await asyncio.open_connection(HOST, real_port)
            await asyncio.gather(pump(from_sender, to_member), pump(from_member, to_sender))
