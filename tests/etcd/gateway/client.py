"""An HTTP/1.1 client that hides nothing: it sends the bytes that it is given, and keeps chunks apart."""

import asyncio
import base64
import contextlib
import json
from dataclasses import dataclass
from urllib.parse import urlsplit

PATIENCE = 30


def b64(text):
    return base64.b64encode(text if isinstance(text, bytes) else text.encode()).decode()


def under(prefix):
    """The fields that select every key under a prefix that ends in a slash."""
    return {"key": b64(prefix), "range_end": b64(prefix[:-1] + "0")}


def request(path, body=b"", *, method="POST", headers=None, version="1.1"):
    """`body` is bytes, text, something to write as JSON, or None for a head that promises no length."""
    if not isinstance(body, bytes | None):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    headers = {
        "Host": "127.0.0.1",
        **({} if body is None else {"Content-Length": len(body)}),
        **(headers or {}),
    }
    lines = [f"{method} {path} HTTP/{version}", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + (body or b"")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)


class Http:
    """One connection."""

    def __init__(self, url, ssl=None):
        self._url, self._ssl = urlsplit(getattr(url, "url", url)), ssl

    async def __aenter__(self):
        url = self._url
        self.reader, self.writer = await (
            asyncio.open_unix_connection(url.path)
            if url.scheme == "unix"
            else asyncio.open_connection(url.hostname, url.port, ssl=self._ssl)
        )
        return self

    async def __aexit__(self, *_):
        self.hang_up()

    def hang_up(self):
        self.writer.transport.abort()

    def send(self, data):
        self.writer.write(data)

    async def ask(self, path, body=b"", **options):
        self.send(request(path, body, **options))
        return await (self.head() if options.get("method") == "HEAD" else self.reply())

    async def get(self, path):
        return await self.ask(path, None, method="GET")

    async def call(self, route, body=b"", **options):
        """The JSON of a call under /v3/ that must succeed."""
        reply = await self.ask(f"/v3/{route}", body, **options)
        assert reply.status == 200, reply
        return reply.json

    async def head(self):
        async with asyncio.timeout(PATIENCE):
            first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        return Reply(int(first.split()[1]), headers)

    async def reply(self):
        reply = await self.head()
        async with asyncio.timeout(PATIENCE):
            if "content-length" in reply.headers:
                reply.body = await self.reader.readexactly(int(reply.headers["content-length"]))
            elif "transfer-encoding" in reply.headers:
                reply.body = b"".join([data async for data in self.chunks()])
            else:
                reply.body = await self.reader.read()
        return reply

    async def chunks(self):
        while data := await self.chunk():
            yield data

    async def chunk(self):
        async with asyncio.timeout(PATIENCE):
            size = int(await self.reader.readuntil(b"\r\n"), 16)
            return (await self.reader.readexactly(size + 2))[:-2]

    async def open_stream(self, route, body, **options):
        self.send(request(f"/v3/{route}", body, **options))
        head = await self.head()
        assert head.status == 200, head

    async def result(self):
        """The next message of a stream, which must be one chunk. A member may send its newline apart."""
        line = await self.chunk()
        if not line.endswith(b"\n"):
            assert await self.chunk() == b"\n"
        return json.loads(line)["result"]

    async def is_closed(self):
        """Wait for the server to close, having sent nothing more."""
        with contextlib.suppress(ConnectionResetError):
            async with asyncio.timeout(PATIENCE):
                return await self.reader.read(1) == b""
        return True
