"""A `Call` for a coroutine. Settles, slots and joins are rare enough to afford a task."""

import asyncio

from etcd_retry_proxy._calls.call import Asker, Call
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.outcomes import OUTCOME_UNKNOWN
from etcd_retry_proxy._core.retry.steps import Fail, Request
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply, RpcError


class _Waiter(Asker):
    def __init__(self, result: asyncio.Future[Reply | Fail], *, gives_up_if_stuck: bool) -> None:
        self._result = result
        self._gives_up_if_stuck = gives_up_if_stuck

    def answer(self, result: Reply | Failure) -> None:
        # A failure that does not come from the ledger proves nothing of what was sent.
        if not self._result.done():
            self._result.set_result(result if isinstance(result, Reply) else Fail(result, in_doubt=True))

    def fail(self, step: Fail) -> None:
        if not self._result.done():
            self._result.set_result(step)

    def stuck(self) -> None:
        if self._gives_up_if_stuck:
            self.answer(OUTCOME_UNKNOWN)


async def deliver(
    context: Context,
    request: Request,
    attempt_seconds: float | None = None,
    *,
    gives_up_if_stuck: bool = False,
) -> Reply | Fail:
    result: asyncio.Future[Reply | Fail] = context.loop.create_future()
    call = Call(context, request, _Waiter(result, gives_up_if_stuck=gives_up_if_stuck), attempt_seconds)
    try:
        call.start(context.now())
        return await result
    finally:
        call.cancel()


async def ask(context: Context, method: Method, body: bytes, caller: Caller) -> bytes:
    """A call of the proxy's own, under the method's usual plan. Raises `RpcError`."""
    request = Request(method, method.plan, body, caller, context.now(), CallEnded(method.name, None, None))
    result = await deliver(context, request, gives_up_if_stuck=method.plan.settled_elsewhere)
    if isinstance(result, Fail):
        raise RpcError(result.failure)
    return result.body
