"""A `Call` for a coroutine. Settles, slots and joins are rare enough to afford a task."""

import asyncio

from etcd_retry_proxy._calls.call import Asker, Call
from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry.delivery import Delivery
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.outcomes import OUTCOME_UNKNOWN
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply, RpcError


class _Waiter(Asker):
    def __init__(self, result: asyncio.Future[Reply | Failure], *, gives_up_if_stuck: bool) -> None:
        self._result = result
        self._gives_up_if_stuck = gives_up_if_stuck

    def answer(self, result: Reply | Failure) -> None:
        if not self._result.done():
            self._result.set_result(result)

    def stuck(self) -> None:
        if self._gives_up_if_stuck:
            self.answer(OUTCOME_UNKNOWN)


async def deliver(
    context: Context, delivery: Delivery, *, gives_up_if_stuck: bool = False
) -> Reply | Failure:
    result: asyncio.Future[Reply | Failure] = context.loop.create_future()
    call = Call(context, delivery, _Waiter(result, gives_up_if_stuck=gives_up_if_stuck))
    try:
        call.start(context.now())
        return await result
    finally:
        call.cancel()


async def ask(context: Context, method: Method, request: bytes, caller: Caller) -> bytes:
    """A call of the proxy's own, under the method's usual plan. Raises `RpcError`."""
    stats = CallEnded(method.name, None, None)
    delivery = Delivery(context.world, method, method.plan, request, caller, context.now(), stats)
    result = await deliver(context, delivery, gives_up_if_stuck=method.plan.settled_elsewhere)
    if isinstance(result, Failure):
        raise RpcError(result)
    return result.body
