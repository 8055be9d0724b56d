"""What the streams that are never resumed have in common: one end, by the deadline, and one record."""

from collections.abc import Callable

from etcd_retry_proxy._calls.call import Asker
from etcd_retry_proxy._calls.client_call import Work
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.relay import Relay
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._ports import ClientStream

OnEnd = Callable[[Failure | None], None]


class PlainStream(Asker):
    """`on_end` is called once, with what the client was told."""

    def __init__(
        self,
        context: Context,
        method: Method,
        caller: Caller,
        client: ClientStream,
        stats: CallEnded,
        on_end: OnEnd,
    ) -> None:
        self.context = context
        self.method = method
        self.caller = caller
        self.client = client
        self.stats = stats
        self.arrived_at = context.now()
        self.work: Work | None = None
        self._on_end: OnEnd | None = on_end
        self._has_request = False
        deadline = context.patience.last_moment(caller)
        self._timer = None if deadline is None else context.loop.call_at(deadline, self._deadline_passed)

    def on_request(self, request: bytes) -> None:
        """The first message, which is the only one that a server stream has."""
        raise NotImplementedError

    def on_message(self, message: bytes) -> None:
        if not self._has_request:
            self._has_request = True
            self.on_request(message)

    def on_half_close(self) -> None:
        if not self._has_request:
            self.end(outcomes.NO_REQUEST)

    def on_writable(self) -> None:
        if isinstance(self.work, Relay):
            self.work.client_writable()

    def on_cancel(self) -> None:
        self.end(self.context.patience.why_cancelled(self.caller, self.context.now()))

    def answer(self, result: Reply | Failure) -> None:
        """The call ended before any message came."""
        self.end(result if isinstance(result, Failure) else None)

    def end(self, failure: Failure | None) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            for pending in (self.work, self._timer):
                if pending is not None:
                    pending.cancel()
            self.work = self._timer = None
            self.client.end(failure)
            on_end(failure)

    def _deadline_passed(self) -> None:
        self.end(outcomes.DEADLINE_PASSED)
