"""A link to a member: one connection as a rule, and more when that one can take no further stream.

Load balancers end healthy connections with a routine GOAWAY. The link then dials again while new calls wait,
and open ones finish on the old connection. Unless the same member answers in time, the link is lost.
"""

import asyncio
import math
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.retry.outcomes import HEAD_TOO_LARGE
from etcd_retry_proxy._core.rpc import Code, Failure, Metadata, Origin, RpcError
from etcd_retry_proxy._ports import Link, Pem, ReplySink, StreamSink, Upstream, UpstreamStream, Vet
from etcd_retry_proxy._transport.names import DialError, Place
from etcd_retry_proxy._transport.native import heads, limits
from etcd_retry_proxy._transport.native.calls import MemberCall, MemberConnection, timed_out, unavailable
from etcd_retry_proxy._transport.native.dialling import Dialler, MemberWire
from etcd_retry_proxy._transport.native.frames import END_STREAM

_REMEMBERED_HEADS: Final = 256
_SMALL_HEAD_BYTES: Final = 4 << 10
_SWEEP_SECONDS: Final = 0.02
_DIAL_SECONDS: Final = 5.0
_DIALS_AT_ONCE: Final = 16
_RENEW_SECONDS: Final = 1.0
"""Calls wait this long at most to learn that a GOAWAY was no routine."""

_NOT_CONNECTED: Final = unavailable("the connection is closed", never_sent=True)
_CUT_SHORT: Final = unavailable("the connection was closed during the call")


def dial(address: Address, pem: Pem | None = None, settings: Settings | None = None) -> Link:
    """A link that is yet to connect."""
    return _Link(address, Dialler(address, pem or Pem(), settings))


class _Link:
    """All its connections go to the address that the first one reached. It is lost if any breaks."""

    def __init__(self, address: Address, dialler: Dialler) -> None:
        self.loop = asyncio.get_running_loop()
        self._now = self.loop.time
        self._address = address
        self._dialler = dialler
        self._tls = address.scheme == "https"
        self._authority = "localhost" if address.scheme == "unix" else address.authority
        self._blocks: dict[tuple[str, Metadata], bytes] = {}

        self._place: Place | None = None
        self._wires: dict[MemberConnection, MemberWire] = {}
        self._current: MemberConnection | None = None
        """Where the next call goes if there is room. None unless the link takes calls."""
        self._dials: set[asyncio.Task[None]] = set()
        self._heard_at = -math.inf
        self._vet: Vet | None = None
        self._renewing = False
        self._adopted = 0

        self._calls: set[MemberCall] = set()
        self._waiting: dict[MemberCall, bytes] = {}
        """The calls that no connection has had room for, in order, with their headers."""
        self._tending = False
        self._sweep_at = math.inf
        self._sweep: asyncio.TimerHandle | None = None
        self._lost = asyncio.Event()
        self._shut = asyncio.Event()

    # The port

    @property
    def heard_at(self) -> float:
        times = [connection.now for connection in self._wires if connection.closed_because is None]
        return min(times) if times else self._heard_at

    def poke(self) -> None:
        if len(self._wires) > 1:
            for connection in self._wires:
                connection.poke()

    def renew_if(self, vet: Vet) -> None:
        self._vet = vet

    @property
    def is_one_connection(self) -> bool:
        return self._adopted == 1

    @property
    def is_idle(self) -> bool:
        return not self._calls

    async def connect(self, timeout: float) -> None:
        try:
            if not self._lost.is_set():
                wire, self._place = await self._dialler.find(self, timeout)
                self._adopt(wire)
            if self._lost.is_set():
                raise DialError(_NOT_CONNECTED.message)
        except DialError as error:
            self._lose()
            raise RpcError(unavailable(str(error), never_sent=True)) from None

    async def lost(self) -> None:
        if self._current is not None:
            await self._lost.wait()

    def call(
        self, path: str, metadata: Metadata, deadline: float | None, request: bytes, sink: ReplySink
    ) -> Upstream:
        call = MemberCall(self, deadline, sink, None)
        if self._start(call, path, metadata):
            call.send_message(request, END_STREAM)
        return call

    def stream(
        self, path: str, metadata: Metadata, deadline: float | None, sink: StreamSink
    ) -> UpstreamStream:
        call = MemberCall(self, deadline, None, sink)
        self._start(call, path, metadata)
        return call

    def abandon(self) -> None:
        self._lose()
        for call in list(self._calls):
            if not call.kept_open:
                call.fail_soon(_CUT_SHORT)

    async def close(self) -> None:
        self._lose()
        try:
            await self._shut.wait()
        finally:
            for call in list(self._calls):
                call.fail_soon(_CUT_SHORT)

    # What calls and connections report. They may be in the middle of something, so the work is done later.

    def on_room(self) -> None:
        if self._waiting or len(self._wires) > 1:
            self._tend_soon()

    def on_call_ended(self, call: MemberCall) -> None:
        self._calls.discard(call)
        if self._waiting:
            self._waiting.pop(call, None)
        if self._current is None:
            self._tend_soon()

    def on_going_away(self, connection: MemberConnection, politely: bool) -> None:
        if connection not in self._wires:
            return
        self._heard_at = max(self._heard_at, connection.now)
        if not politely or self._vet is None or self._lost.is_set():
            self._lose()
        elif not self._renewing:
            self._renewing = True
            self._dials.add(self.loop.create_task(self._renew(self._vet)))

    # Starting calls

    def _start(self, call: MemberCall, path: str, metadata: Metadata) -> bool:
        if (connection := self._current) is None:
            call.fail_soon(_NOT_CONNECTED)
            return False
        if (block := self._blocks.get((path, metadata))) is None:
            block = heads.request_block(self._tls, self._authority, path, metadata)
            if len(block) <= _SMALL_HEAD_BYTES:
                if len(self._blocks) >= _REMEMBERED_HEADS:
                    self._blocks.clear()
                self._blocks[path, metadata] = block
        if heads.request_bytes(block, metadata) > connection.max_head_bytes:
            words = f"{HEAD_TOO_LARGE} ({connection.max_head_bytes} bytes)"
            call.fail_soon(Failure(Code.RESOURCE_EXHAUSTED, words, Origin.PROXY))
            return False
        self._calls.add(call)
        if call.deadline is not None and call.deadline < self._sweep_at:
            self._sweep_by(call.deadline)
        if connection.room > 0 and not self._waiting and not connection.full:
            return self._open(connection, call, block)
        self._waiting[call] = block
        self._tend_soon()
        return True

    def _open(self, connection: MemberConnection, call: MemberCall, block: bytes) -> bool:
        if call.deadline is not None:
            if (seconds := call.deadline - self._now()) <= 0:
                call.fail_soon(timed_out(never_sent=True))
                return False
            block += heads.timeout_field(seconds)
        connection.open(call, block)
        return True

    def _tend_soon(self) -> None:
        if not self._tending:
            self._tending = True
            self.loop.call_soon(self._tend)

    def _tend(self) -> None:
        """Start the calls that wait, and close the connections that have no more to do."""
        self._tending = False
        lost = self._lost.is_set()
        for connection in list(self._wires):
            if not connection.streams and (lost or connection.is_spent):
                self._heard_at = max(self._heard_at, connection.now)
                self._wires.pop(connection).abort()
        if not lost:
            self._start_waiting()
        elif not self._calls:
            self._stop_sweeping()
            self._shut.set()

    def _start_waiting(self) -> None:
        for connection in self._wires:
            while self._waiting and connection.room > 0 and not connection.full:
                call = next(iter(self._waiting))
                self._current = connection
                if self._open(connection, call, self._waiting.pop(call)):
                    call.offer_queue()
        # A connection that is merely behind with its writing is no reason for another.
        if self._renewing or not self._waiting or self._current is None:
            return
        if all(connection.full for connection in self._wires):
            needed = math.ceil(len(self._waiting) / max(1, self._current.max_streams))
            allowed = min(_DIALS_AT_ONCE, limits.CONNECTIONS_PER_LINK - len(self._wires))
            for _ in range(min(needed, allowed) - len(self._dials)):
                self._dials.add(self.loop.create_task(self._add_connection()))

    # Connections

    async def _add_connection(self) -> None:
        assert self._place is not None
        try:
            try:
                wire = await self._dialler.open(self, self._place, _DIAL_SECONDS)
            finally:
                self._dials.discard(asyncio.current_task())
        except DialError:
            self._lose()
        else:
            self._adopt(wire)

    async def _renew(self, vet: Vet) -> None:
        """Replace a connection that is going away. A member that is stopping takes no new one."""
        assert self._place is not None
        trial, passed = _Link(self._address, self._dialler), False
        try:
            async with asyncio.timeout(_RENEW_SECONDS):
                trial._adopt(await self._dialler.open(trial, self._place, _RENEW_SECONDS))
                passed = await vet(trial)
        except (DialError, RpcError, TimeoutError):
            pass
        finally:
            self._dials.discard(asyncio.current_task())
            self._renewing = False
            if passed and trial._wires:
                connection, wire = trial._wires.popitem()
                connection.owner = self
                self._adopt(wire)
            else:
                self._lose()
            trial.abandon()

    def _adopt(self, wire: MemberWire) -> None:
        connection = wire.connection
        self._wires[connection] = wire
        self._adopted += 1
        if self._lost.is_set() or connection.going_away or not connection.max_streams:
            self._lose()
        else:
            self._current = connection
            self._tend_soon()

    def _lose(self) -> None:
        self._lost.set()
        self._current = None
        for dialling in self._dials:
            dialling.cancel()
        for call in list(self._waiting):
            call.fail_soon(_NOT_CONNECTED)
        self._tend_soon()

    # Deadlines. One timer serves the link, so a call that is answered in time costs none.

    def _sweep_by(self, deadline: float) -> None:
        when = max(deadline, self._now() + _SWEEP_SECONDS)
        if when < self._sweep_at:
            self._stop_sweeping()
            self._sweep_at = when
            # The loop takes no delay of centuries.
            self._sweep = self.loop.call_later(min(when - self._now(), 3600), self._expire)

    def _stop_sweeping(self) -> None:
        if self._sweep is not None:
            self._sweep.cancel()
        self._sweep, self._sweep_at = None, math.inf

    def _expire(self) -> None:
        self._stop_sweeping()
        now, earliest = self._now(), math.inf
        for call in list(self._calls):
            if call.deadline is None or call.ended:
                continue
            if call.deadline <= now:
                call.fail(timed_out(never_sent=not call.id))
            else:
                earliest = min(earliest, call.deadline)
        self._sweep_by(earliest)
