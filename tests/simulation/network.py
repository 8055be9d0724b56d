"""The proxy's `Link` to a simulated member, and what the network can do to a call on it."""

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass

from etcd_retry_proxy._core.rpc import Code, Failure, Origin, RpcError
from tests.simulation.roster import CHANGES

TAG = "simulated-call"
"""The metadata key by which a request is traced to its caller."""

_NEVER_SENT = Failure(Code.UNAVAILABLE, "the connection is closed", Origin.PROXY, never_sent=True)
_BROKEN = Failure(Code.UNAVAILABLE, "Socket closed", Origin.PROXY)
_DEADLINE = Failure(Code.DEADLINE_EXCEEDED, "Deadline Exceeded", Origin.PROXY)
_WRITES = ("Put", "DeleteRange", "Txn", *CHANGES)


@dataclass
class Trap:
    """What happens to the next write, be it a caller's or the proxy's own."""

    delay: float = 0
    drop_request: bool = False
    lose_reply: bool = False
    cut: bool = True
    """The connection breaks. Otherwise it falls silent until `delay` is over."""


class Network:
    def __init__(self, etcd, on_send):
        self.loop, self.rng, self.log, self.on_send = etcd.loop, etcd.rng, etcd.log, on_send
        self.machines = {member.machine: member for member in etcd.members}
        """By number, the member whose disk each machine has now."""
        self.links = []
        self.traps = []
        self.quiet_at = 0
        """When the last delayed request will have arrived."""
        self.latency = etcd.rng.choice([0.0002, 0.001, 0.005])
        self.look_up_seconds = {}
        """By machine, how long it takes to find its address."""

    def dial(self, address, on_reply=None):
        """`on_reply` hears of each call on the link that a member answers."""
        self.links.append(Link(self, address.port, len(self.links), on_reply))
        return self.links[-1]

    def links_to(self, member):
        return [link for link in self.links if link.member is member and not link.closed]

    def hang_up(self, member, error=None):
        """The member's process has ended."""
        for link in self.links_to(member):
            link.cut(error)
        for stream in [stream for stream in member.sessions if stream.is_direct]:
            stream.reply(RpcError(_BROKEN))
        member.leader = None
        member.expired |= member.auth.tokens


class Call:
    is_direct = False
    shown = None
    """The member's term, index and revision when it answered a unary call."""

    def __init__(self, link, path, metadata, deadline, on_reply, on_failure):
        self.link, self.member, self.metadata = link, link.member, metadata
        self.path, self.method = path, path.rpartition("/")[2]
        self.tag = dict(metadata).get(TAG) if metadata else None
        self.trap = None
        self.ended = self.kept_open = self._answered = False
        self._sink = on_reply, on_failure
        self._loop = link.network.loop
        self._timer = (
            None if deadline is None else self._loop.call_at(deadline, self.end, RpcError(_DEADLINE))
        )

    def send(self, request):
        self.request = request
        self.link.carry(self)

    def keep_open(self):
        self.kept_open = True

    def cancel(self):
        self.ended, self._sink = True, None
        if self._timer:
            self._timer.cancel()
        self.link.forget(self)

    def __str__(self):
        return f"{self.method} of {self.tag or 'the proxy'} at {self.member}"

    def arrive(self):
        """The member handles it even if the proxy has given it up: a cancellation can come too late."""
        etcd = self.member.etcd
        if self.member.frozen:
            etcd.when(lambda: not self.member.frozen, self.arrive)
        elif not self.member.dead:
            etcd.serve(self)

    def reply(self, result):
        if self._answered or self.ended:
            return
        self._answered = True
        link, member = self.link, self.member
        self.shown = member.term, member.index, member.revision
        if self.trap and self.trap.lose_reply:
            link.interrupt(self.trap)
        elif member.frozen:
            member.etcd.when(
                lambda: not member.frozen, lambda: link.travel(link.process, self._return, result)
            )
        else:
            link.travel(link.process, self._return, result)

    def _return(self, result):
        if self.link.brings(result):
            self.link.heard_at = self._loop.time()
            self.end(result)

    def end(self, result):
        if not self.ended:
            self.ended = True
            self._loop.call_soon(self._tell, result, context=self.link.process)

    def _tell(self, result):
        if self._sink:
            on_reply, on_failure = self._sink
            self.cancel()
            self.link.heard(self, result)
            on_failure(result.failure) if isinstance(result, RpcError) else on_reply(result)


class Stream(Call):
    """Its messages keep their order, both ways."""

    writable = True

    def __init__(self, link, path, metadata, deadline, sink):
        def on_end(failure):
            sink.on_end(None if failure.code is Code.OK else failure)

        super().__init__(link, path, metadata, deadline, sink.on_message, on_end)
        self._inbox, self._outbox, self._paused = deque(), deque(), False
        self._last_out = self._last_in = 0
        link.admit(self)

    def send(self, request):
        if not self.ended and self.link.passes(request):
            self._last_out = self.link.travel(self._loop.outside, self._arrive, request, after=self._last_out)

    def half_close(self):
        """No member waits for it."""

    def cut_with(self, cutter):
        """Memory is never short here."""

    def pause(self):
        self._paused = True

    def resume(self):
        self._paused = False
        self._loop.call_soon(self._deliver)

    def cancel(self):
        self.member.sessions.pop(self, None)
        super().cancel()

    def _arrive(self, request):
        etcd, member = self.member.etcd, self.member
        etcd.when(lambda: not member.frozen, lambda: self.ended or etcd.serve_stream(self, request))

    def reply(self, result):
        # At a thaw, a new reply must not overtake those that have waited.
        def leave():
            self._last_in = self.link.travel(
                self.link.process, self._return, self._outbox.popleft(), after=self._last_in
            )

        self._outbox.append(result)
        self.member.etcd.when(lambda: not self.member.frozen, leave)

    def _return(self, result):
        if self.link.brings(result):
            self.link.heard_at = self._loop.time()
            self._inbox.append(result)
            self._deliver()

    def _deliver(self):
        while self._inbox and not self._paused and not self.ended:
            result = self._inbox.popleft()
            if isinstance(result, RpcError):
                self.end(result)
            else:
                self.link.heard(self, result)
                self._sink[0](result)


class Link:
    is_one_connection = True

    def __init__(self, network, machine, number, on_reply):
        self.network, self._number, self._on_reply = network, number, on_reply
        self.member, self.process = network.machines[machine], network.loop.process
        self.calls = []
        self.closed = False
        self.silent = False
        """No reply comes back."""
        self.dead = False
        """Nothing passes either way, and neither end is told."""
        self.heard_at = network.loop.time()
        self._connected = False
        self._lost = asyncio.Event()
        self._drained = asyncio.Event()

    def __hash__(self):
        # The proxy keeps links in sets, whose order would otherwise follow memory addresses, not the seed.
        return self._number

    def go_away(self):
        """Take no new calls, and let the open ones finish."""
        self._connected = False
        self._lost.set()

    def cut(self, error=None):
        self.go_away()
        for call in self.calls:
            call.end(error or RpcError(_BROKEN))

    def travel(self, to, action, *arguments, after=0):
        """Returns the time of arrival at the process `to`, which is later than `after`."""
        network = self.network
        seconds = network.latency * (1 + network.rng.random()) + self.member.distance
        at = max(network.loop.now + seconds, after + 1e-9)
        network.loop.call_at(at, action, *arguments, context=to)
        return at

    def passes(self, message):
        """TCP sends a lost packet again and again, and nothing behind it gets through."""
        self.dead |= isinstance(message, bytes) and len(message) > self.member.path_bytes
        return not self.dead

    def brings(self, result):
        return self.passes(result) and not self.silent

    def heard(self, call, result):
        if self._on_reply and (isinstance(result, bytes) or result.failure.origin is Origin.ETCD):
            self._on_reply(call, result)

    def interrupt(self, trap):
        self.silent, loop = True, self.network.loop
        loop.call_later(0 if trap.cut else trap.delay, self.cut, context=loop.outside)

    async def connect(self, timeout):
        await asyncio.sleep(self.network.latency + self.network.look_up_seconds.get(self.member.machine, 0))
        if self.member.frozen:
            thawed = asyncio.Event()
            self.member.etcd.when(lambda: not self.member.frozen, thawed.set)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await thawed.wait()
        if self.member.dead or self.member.frozen or self.member.closing or self._lost.is_set():
            raise RpcError(_NEVER_SENT)
        self._connected = True

    def poke(self):
        pass

    def renew_if(self, vet):
        """It has one connection, which is never renewed."""

    async def lost(self):
        await self._lost.wait()

    def call(self, path, metadata, deadline, request, sink):
        call = Call(self, path, metadata, deadline, sink.on_reply, sink.on_failure)
        call.send(request)
        return call

    def stream(self, path, metadata, deadline, sink):
        return Stream(self, path, metadata, deadline, sink)

    def admit(self, call):
        if self._connected:
            self.network.on_send(call)
            self.calls.append(call)
        else:
            call.end(RpcError(_NEVER_SENT))
        return self._connected

    def carry(self, call):
        network = self.network
        if not (self.admit(call) and self.passes(call.request)):
            return
        if network.traps and call.method in _WRITES:
            self._spring(call, network.traps.pop(0))
        else:
            self.travel(network.loop.outside, call.arrive)

    def forget(self, call):
        if call in self.calls:
            self.calls.remove(call)
        if not self.calls and not self._connected:
            self._drained.set()

    def _spring(self, call, trap):
        etcd = self.member.etcd
        etcd.log("{} takes {}", trap, call)
        call.trap = trap
        self.network.quiet_at = max(self.network.quiet_at, etcd.loop.time() + trap.delay)
        if trap.lose_reply:
            self.travel(etcd.loop.outside, call.arrive)
            return
        if trap.cut or trap.drop_request:
            self.interrupt(trap)
        if not trap.drop_request:
            etcd.loop.call_later(trap.delay, call.arrive, context=etcd.loop.outside)

    def abandon(self):
        self.go_away()
        for call in list(self.calls):
            if not call.kept_open:
                call.end(RpcError(_BROKEN))

    async def close(self):
        self.go_away()
        try:
            if self.calls:
                await self._drained.wait()
        finally:
            self.closed = True
            self.cut()
