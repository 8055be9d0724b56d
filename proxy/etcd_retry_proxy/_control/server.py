"""The proxy's end of the control socket."""

import asyncio
import contextlib
import inspect
import json
import os
import secrets
import socket
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Final

from etcd_retry_proxy._client_names import peer_of
from etcd_retry_proxy._control.protocol import (
    ROOT,
    ControlError,
    encode,
    socket_name,
    uid_of_outsiders,
)
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._waiting import first_of

Handler = Callable[..., Awaitable[Any] | AsyncGenerator[Any, None]]
"""Takes a command's arguments by name. It returns one result or yields many, or raises `ControlError`.

It runs on the event loop, and is cancelled when the command goes away.
"""

MAX_COMMANDS: Final = 16
MAX_REQUEST_BYTES: Final = 1 << 16
_REQUEST_SECONDS: Final = 10.0


class ControlServer:
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        self._uid = os.geteuid()
        self._allowed = {ROOT, self._uid} - {uid_of_outsiders()}
        self._running: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serving(self, metrics_port: int) -> AsyncIterator[dict[str, Any]]:
        """Gives what /status must publish for a command to find the socket."""
        socket_id = secrets.token_hex(16)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(socket_name(metrics_port, socket_id))
        server = await asyncio.start_unix_server(self._connected, sock=listener, limit=MAX_REQUEST_BYTES)
        try:
            yield {"id": socket_id, "uid": self._uid}
        finally:
            server.close()
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _, uid = peer_of(writer.get_extra_info("socket"))
        if uid not in self._allowed:
            writer.write(encode(error=f"only the proxy's user ({self._uid}) and root may use this command"))
            writer.close()
        elif len(self._running) >= MAX_COMMANDS:
            writer.write(encode(error=f"the proxy is already running {MAX_COMMANDS} commands; end one"))
            writer.close()
        else:
            task = asyncio.create_task(self._converse(reader, writer, uid))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, uid: int) -> None:
        with contextlib.closing(writer):
            try:
                name, arguments = await self._read_request(reader)
                # The arguments are left out, since one may be a key.
                log.info("control command", command=name, uid=uid)
                await first_of(self._run(self._handlers[name], arguments, writer), _hang_up(reader))
            except ControlError as error:
                writer.write(encode(error=str(error)))
            except ConnectionError:
                pass
            except Exception as error:
                trace = "".join(traceback.format_tb(error.__traceback__))
                log.warning("internal error", detail=f"{type(error).__name__} in a control command\n{trace}")
                writer.write(encode(error="the command failed inside the proxy; see the proxy's log"))

    async def _read_request(self, reader: asyncio.StreamReader) -> tuple[str, dict[str, Any]]:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = json.loads(await reader.readline())
            name, arguments = request["command"], request["arguments"]
            inspect.signature(self._handlers[name]).bind(**arguments)
        except (TimeoutError, ValueError, LookupError, TypeError, RecursionError):
            raise ControlError(
                "the proxy does not understand this command; run the one of the proxy's own version"
            ) from None
        return name, arguments

    async def _run(self, handler: Handler, arguments: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        work = handler(**arguments)
        if isinstance(work, AsyncGenerator):
            async with contextlib.aclosing(work):
                async for result in work:
                    writer.write(encode(result=result))
                    await writer.drain()
        else:
            writer.write(encode(result=await work))
        writer.write(encode(done=True))


async def _hang_up(reader: asyncio.StreamReader) -> None:
    while await reader.read(MAX_REQUEST_BYTES):
        pass
