"""Starts clients' unary calls as fast as `Admission` allows, and refuses the excess."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.admission import Admission, Start
from etcd_retry_proxy._core.records import Overloaded, Shed
from etcd_retry_proxy._core.retry.outcomes import HOLD_FULL

# Large writes must not shut out health checks. The bound on open calls keeps these small in sum.
_SMALL_REQUEST_BYTES: Final = 1 << 10


class Intake:
    def __init__(self, context: Context, start: Callable[[ClientCall, float], None]) -> None:
        self._context = context
        self._start = start
        settings = context.settings
        self._admission: Admission[ClientCall] = Admission(settings.max_held_calls, settings.timing)
        # A low --max-held-bytes is meant for outages, and must not fail a large write to a healthy cluster.
        self._max_open_bytes = max(settings.max_held_bytes, 2 * settings.max_request_bytes)

    @property
    def is_shedding(self) -> bool:
        return self._admission.is_shedding(self._context.now())

    def arrived(self, call: ClientCall) -> None:
        admission, now = self._admission, call.arrived_at
        if self._context.request_bytes > self._max_open_bytes and call.size > _SMALL_REQUEST_BYTES:
            self._context.emit(Shed("held_bytes"))
            call.answer(HOLD_FULL)
            return
        step = admission.arrived(call, call.caller.deadline, now)
        if step is not None:
            if step is Start.AS_THE_LAST:
                self._end_turn_soon(now)
            self._start(call, now)

    def _end_turn_soon(self, began_at: float) -> None:
        if pause := self._admission.pause_seconds(self._context.unanswered):
            self._context.loop.call_later(pause, self._turn_ended, began_at)
        else:
            self._context.loop.call_soon(self._turn_ended, began_at)

    def _turn_ended(self, began_at: float) -> None:
        context, now = self._context, self._context.now()
        started, refused, is_spent = self._admission.turn_ended(now - began_at, now)
        # Refusals come first, or the choice of a pause would count those calls as in flight.
        counts = Counter([call.method.name for call in refused if call.refuse(HOLD_FULL)])
        if is_spent:
            self._end_turn_soon(now)
        for call in started:
            if call.responder is not None:
                self._start(call, context.now())
        for name, count in counts.items():
            context.emit(Overloaded(name, count))
