"""Both ends of the ports, as recorders. Nothing here knows a transport."""

import asyncio
import contextlib
import gc
import importlib
import pkgutil

from etcd_retry_proxy import _transport
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import parse_endpoint, parse_listener
from etcd_retry_proxy._core.retry.methods import PUT, WATCH
from etcd_retry_proxy._core.rpc import Code, Failure
from etcd_retry_proxy._gateway import Gateway
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._ports import Pem
from tests.support import eventually

TRANSPORTS = [module.name for module in pkgutil.iter_modules(_transport.__path__) if module.ispkg]

ECHO, HOLD, REFUSE, CRASH = (f"/test.Unary/{name}" for name in ("Echo", "Hold", "Refuse", "Crash"))
STREAM, END_AT_ONCE = "/test.Stream/Open", "/test.Stream/EndAtOnce"
REFUSAL = Failure(Code.NOT_FOUND, "etcdserver: ünknown 100%", trailers=(("why-bin", b"\0\xff"),))
PATIENCE = 20


def transport(name):
    return importlib.import_module(f"{_transport.__name__}.{name}")


def settings_with(**fields):
    # The endpoint is never dialled.
    return Settings(endpoints=(parse_endpoint(f"https://{HOST}:1"),), **fields)


def now():
    return asyncio.get_running_loop().time()


def soon(check, timeout=PATIENCE):
    return eventually(check, timeout, interval=0.002)


@contextlib.contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Sink:
    """Records what it hears of a call to a server. Awaiting it gives the reply, or the stream's status."""

    def __init__(self, *, takes_parts=False):
        self.messages, self.ends, self.times_writable = [], [], 0
        self.long_reply = None
        self._takes_parts = takes_parts
        self._ended = asyncio.Event()

    def on_message(self, message):
        assert type(message) is bytes
        self.messages.append(message)

    def on_writable(self):
        self.times_writable += 1

    def on_end(self, result):
        self.ends.append(result)
        self._ended.set()

    on_reply = on_failure = on_end

    def on_long_reply(self, size, start, rest):
        self.long_reply = size
        if not self._takes_parts:
            return None
        self.on_message(start)
        return self

    def __await__(self):
        yield from asyncio.wait_for(self._ended.wait(), PATIENCE).__await__()
        (result,) = self.ends
        return result


class Handler:
    """Records what it hears of a client's call. `client` is its responder or its stream."""

    def __init__(self, path, caller, client, request=None):
        self.path, self.caller, self.client, self.request = path, caller, client, request
        self.messages, self.events = [], []

    def on_message(self, message):
        assert type(message) is bytes
        self.messages.append(message)

    def on_half_close(self):
        self.events.append("half-close")

    def on_writable(self):
        self.events.append("writable")

    def on_cancel(self):
        self.events.append("cancel")


class Service:
    """Answers as the method's name says, and a Put at once. The test takes the others from `next`."""

    def __init__(self):
        self.calls = 0
        self.waiting = asyncio.Queue()

    def is_unary(self, path):
        return path.startswith("/test.Unary/")

    def call(self, path, caller, request, responder):
        assert type(request) is bytes
        self.calls += 1
        handler = Handler(path, caller, responder, request)
        if path == ECHO:
            responder.reply(request)
        elif path == PUT.path:
            responder.reply(b"")
        elif path == REFUSE:
            responder.fail(REFUSAL)
        elif path == CRASH:
            raise ValueError("a test's crash")
        else:
            self.waiting.put_nowait(handler)
        return handler

    def stream(self, path, caller, client):
        handler = Handler(path, caller, client)
        if path == END_AT_ONCE:
            client.end(REFUSAL)
        elif path in (STREAM, WATCH.path):
            self.waiting.put_nowait(handler)
        else:
            client.end(Failure(Code.UNIMPLEMENTED, f"unknown method {path}"))
        return handler

    async def next(self):
        return await asyncio.wait_for(self.waiting.get(), PATIENCE)


class Server:
    """A `Service` behind one transport's listener. `pem` may be replaced while it runs.

    Given `http_limits`, it serves JSON too.
    """

    def __init__(self, name, url=None, pem=None, http_limits=None, **settings):
        self.address = parse_listener(url or f"{'https' if pem else 'http'}://{HOST}:{free_port()}")
        self.pem = pem or Pem()
        if pem:  # The listener takes the material from `pem`, and never opens these.
            settings |= {"cert_file": "-", "key_file": "-", "trusted_ca_file": pem.ca and "-"}
        self.service, self.records = Service(), []
        settings = settings_with(listen=(self.address,), **settings)
        self.gateway = http_limits and Gateway(self.service, settings, http_limits)
        self.listener = transport(name).Listener(
            self.service,
            settings,
            lambda: self.pem,
            self.gateway and self.gateway.protocol,
            self.records.append,
        )

    async def __aenter__(self):
        await self.listener.start()
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(each.close() for each in (self.listener, self.gateway) if each))


class Client:
    """One transport's link. `call` and `stream` give a `Sink`, whose `upstream` is the call."""

    def __init__(self, name, address, pem=None, **settings):
        self.link = transport(name).dial(address, pem, settings_with(**settings))

    async def __aenter__(self):
        try:
            await self.link.connect(PATIENCE)
        except BaseException:
            await self.link.close()
            raise
        return self

    async def __aexit__(self, *_):
        await self.close_at_once()

    async def close_at_once(self):
        closing = asyncio.create_task(self.link.close())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])

    def call(self, path, request=b"", metadata=(), deadline=None, **options):
        sink = Sink(**options)
        sink.upstream = self.link.call(path, metadata, deadline, request, sink)
        assert not sink.ends, "the link called back from inside `call`"
        return sink

    def stream(self, path=STREAM, metadata=(), deadline=None):
        sink = Sink()
        sink.upstream = self.link.stream(path, metadata, deadline, sink)
        assert not sink.ends, "the link called back from inside `stream`"
        return sink

    async def catch_up(self):
        """Return once each side has handled all that the other had sent."""
        for _ in range(3):
            assert await self.stream(END_AT_ONCE) == REFUSAL
