"""Unary calls as batches of gRPC's core operations, on the Cython layer beneath grpc.aio.

grpc.aio's own unary path spends five tasks on a relayed call, which doubles its cost. It also accepts one
call at a time, so a backlog would stay inside gRPC, where no call can be put first or refused in words.

This layer is no public API. That is why grpcio's version is pinned, and why no other module touches it.
"""

import asyncio
import gc
import socket
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Final

import grpc
from grpc import aio
from grpc._cython import cygrpc as _cygrpc  # type: ignore[attr-defined]

from etcd_retry_proxy._core.rpc import Code, Failure, Metadata

_core: Final[Any] = _cygrpc
_NO_FLAGS: Final = 0

Marker = Callable[[Callable[[None], None]], None]
"""Calls back once all that gRPC has ready now has been handled."""


def _run(batch: Coroutine[Any, Any, Any], then: Callable[[Any], None]) -> None:
    """Run a coroutine that waits for one event of gRPC's, without a task. `then` gets None if it failed.

    It is never cancelled: grpcio frees a batch's memory only at its end.
    """
    batch.send(None).add_done_callback(partial(_finish, batch, then))


def _finish(batch: Coroutine[Any, Any, Any], then: Callable[[Any], None], _event: object = None) -> None:
    result = None
    try:
        batch.send(None)
    except StopIteration as end:
        result = end.value
    except (_core.ExecuteBatchError, _core._RequestCallError) as error:
        error.__traceback__ = None  # Or a cycle through this frame would keep the call alive.
    then(result)


def _ending(failure: Failure) -> tuple[Any, ...]:
    return (
        _core.SendInitialMetadataOperation(None, _NO_FLAGS),
        _core.SendStatusFromServerOperation(failure.trailers, failure.code, failure.message, _NO_FLAGS),
    )


def _ignore(_: None) -> None:
    pass


class _WakeUps(socket.socket):
    """Gets a byte for each event. grpcio reads one and handles every event; the rest spin the loop."""

    __slots__ = ()

    def recv(self, _size: int, _flags: int = 0, /) -> bytes:
        return super().recv(400)  # Linux lets about 280 gather.


class Incoming:
    """A client's unary call. It ends for gRPC, and lets the server stop, when this object is dropped."""

    __slots__ = ("_loop", "_state", "context", "path")

    def __init__(self, path: str, state: Any, loop: asyncio.AbstractEventLoop) -> None:
        self.path = path
        self.context: Any = _core._ServicerContext(state, None, None, loop)
        """For the metadata, the deadline and the peer only. None once the call has closed."""
        self._state = state
        self._loop = loop

    def open(self, on_request: Callable[[bytes | None], None], on_cancel: Callable[[], None]) -> None:
        """Neither is called once the call has closed. The request is None if none came."""
        close, read = _core.ReceiveCloseOnServerOperation(_NO_FLAGS), _core.ReceiveMessageOperation(_NO_FLAGS)

        def closed(_: None) -> None:
            self.context = self._state = None
            if close.cancelled():
                on_cancel()

        def was_read(_: None) -> None:
            if self._state is not None:
                on_request(read.message())

        # In this order, a call that was cancelled while it waited is known to be so before it is read.
        self._execute((close,), closed)
        self._execute((read,), was_read)

    def answer(self, reply: bytes) -> None:
        self._execute(
            (
                _core.SendInitialMetadataOperation(None, _NO_FLAGS),
                _core.SendMessageOperation(reply, _NO_FLAGS),
                _core.SendStatusFromServerOperation(None, Code.OK, b"", _NO_FLAGS),
            )
        )

    def fail(self, failure: Failure) -> None:
        self._execute(_ending(failure))

    @staticmethod
    def refuse_all(calls: Sequence["Incoming"], failure: Failure) -> None:
        """End one or more calls that were never opened. Taking each step for all of them is cheapest."""
        close = _core.ReceiveCloseOnServerOperation
        batches = [
            _core.execute_batch(call._state, (*_ending(failure), close(_NO_FLAGS)), call._loop)
            for call in calls
        ]
        events = [batch.send(None) for batch in batches]

        def collect(_: None) -> None:
            for batch, event in zip(batches, events, strict=True):
                if event.done():
                    _finish(batch, _ignore)
                else:
                    event.add_done_callback(partial(_finish, batch, _ignore))

        calls[-1].turn_marker()(collect)

    def turn_marker(self) -> Marker:
        """An empty batch completes at once, and so queues behind every event that is ready."""
        state, loop = self._state, self._loop
        return lambda then: _run(_core.execute_batch(state, (), loop), then)

    def _execute(self, operations: tuple[Any, ...], then: Callable[[None], None] = _ignore) -> None:
        if self._state is not None:
            _run(_core.execute_batch(self._state, operations, self._loop), then)


class Server(_core.AioServer):  # type: ignore[misc]
    """Gives the calls of `unary_paths` to `on_call`, and all others to a grpc.aio handler."""

    def __init__(
        self,
        options: Sequence[tuple[str, int]],
        others: grpc.GenericRpcHandler,
        unary_paths: Iterable[str],
        on_call: Callable[[Incoming], None],
        *,
        at_once: int,
    ) -> None:
        self._our_loop = asyncio.get_running_loop()
        super().__init__(self._our_loop, None, [others], (), options, None)
        for holder in gc.get_referrers(self._our_loop):
            if isinstance(holder, _core._BoundEventLoop):
                holder.read_socket.__class__ = _WakeUps
        self._on_call = on_call
        self._at_once = at_once
        self._asked = dict.fromkeys(unary_paths, 0)
        self._never = self._our_loop.create_future()
        self.add_registered_method_handlers(self._asked)

    def listen(self, address: str, credentials: grpc.ServerCredentials | None = None) -> None:
        if credentials is None:
            port = self.add_insecure_port(address.encode())
        else:
            port = self.add_secure_port(address.encode(), credentials)
        if not port:
            raise OSError("gRPC cannot bind it")

    async def start(self) -> None:
        await super().start()
        # One each, since most methods are never called.
        for path in self._asked:
            self._ask(path)

    def _make_request_call_future(self, method: bytes | None) -> Any:
        """grpc.aio's loop asks for its next call here. Of a registered method it gets none."""
        return super()._make_request_call_future(None) if method is None else self._never

    def _ask(self, path: str) -> None:
        def accepted(state: Any) -> None:
            self._asked[path] -= 1
            try:
                if state is not None:
                    self._on_call(Incoming(path, state, self._our_loop))
            finally:
                while self._asked[path] < self._at_once and self.is_running():
                    self._ask(path)

        self._asked[path] += 1
        _run(self._request_registered_call(path.encode()), accepted)


class Outgoing:
    """A unary call to a member. `on_end` gets the reply or the status, unless the call was cancelled."""

    __slots__ = ("_call",)

    def __init__(
        self,
        channel: aio.Channel,
        path: str,
        request: bytes,
        metadata: Metadata,
        timeout: float | None,
        on_end: Callable[[bytes | Failure], None],
    ) -> None:
        deadline = None if timeout is None else time.time() + timeout
        call = self._call = channel._channel.call(path.encode(), deadline, None, None)  # type: ignore[attr-defined]

        def ended(reply: bytes | None) -> None:
            if not call.is_locally_cancelled():
                on_end(_status_of(call) if reply is None else reply)

        _run(call.unary_unary(request, metadata), ended)

    def cancel(self) -> None:
        self._call.cancel("")


def _status_of(call: Any) -> Failure:
    if call.done() and not call.is_ok():
        try:
            call.status().send(None)
        except StopIteration as end:
            status = end.value
            return Failure(Code(status.code()), status.details(), trailers=status.trailing_metadata() or ())
    return Failure(Code.UNAVAILABLE, "the call ended with no reply")
