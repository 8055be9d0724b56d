"""Takes clients' unary calls through admission to their handlers."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from etcd_retry_proxy._awaitable_ports import Service, UnaryHandler
from etcd_retry_proxy._core.admission import Admission
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import METHODS
from etcd_retry_proxy._core.rpc import Caller, RpcError
from etcd_retry_proxy._transport.batches import Incoming, Marker


class UnaryCalls:
    def __init__(
        self, service: Service, admission: Admission[Incoming], caller_of: Callable[[Any], Caller]
    ) -> None:
        self.handlers = {path: handler for path in METHODS if (handler := service.unary_handler(path))}
        self._service = service
        self._admission = admission
        self._caller_of = caller_of
        self._loop = asyncio.get_running_loop()

    def arrived(self, call: Incoming) -> None:
        admission = self._admission
        if not admission.spent:
            admission.start()
            if admission.spent:
                self._await_turn(call.turn_marker())
            self._start(call)
        else:
            admission.wait(call, call.context.time_remaining(), self._loop.time())

    def _await_turn(self, marker: Marker) -> None:
        marker(partial(self._turn_ended, marker))

    def _turn_ended(self, marker: Marker, _: None) -> None:
        started, refused = self._admission.turn_ended(self._loop.time())
        # First, so that no error below can leave the queue with nothing to wake it.
        if self._admission.spent:
            # A marker keeps its call in memory, so an old one is used only for want of a new one.
            self._await_turn(started[-1].turn_marker() if started else marker)
        for call in started:
            self._start(call)
        if refused:
            Incoming.refuse_all(refused, outcomes.HOLD_FULL)
            for path, count in Counter([call.path for call in refused]).items():
                self._service.refused_unread(path, count)

    def _start(self, call: Incoming) -> None:
        task = None

        def on_request(request: bytes | None) -> None:
            nonlocal task
            if request is None:
                call.fail(outcomes.NO_REQUEST)
            else:
                caller = self._caller_of(call.context)
                task = self._loop.create_task(_serve(call, self.handlers[call.path], caller, request))

        def on_cancel() -> None:
            if task is not None:
                task.cancel()

        call.open(on_request, on_cancel)


async def _serve(call: Incoming, handler: UnaryHandler, caller: Caller, request: bytes) -> None:
    try:
        reply = await handler(caller, request)
    except RpcError as error:
        call.fail(error.failure)
    except Exception:
        call.fail(outcomes.BUG)  # Or the caller would hang.
        raise
    else:
        call.answer(reply)
