"""The CPU that decisions take for one healthy call, with metrics on and a transport that costs nothing."""

import asyncio
import statistics
import time

import uvloop

from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._memory import keep_tidy
from etcd_retry_proxy._telemetry.telemetry import Telemetry
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import compare_mod, get_op, put_op
from tests.support.instant import instant_proxy, settings_with

_KEY = "/registry/pods/default/web-0"
_UPDATE = pb.TxnRequest(
    compare=[compare_mod(_KEY, 7)], success=[put_op(_KEY, bytes(1000))], failure=[get_op(_KEY)]
)
_LOADS = {
    "A read": (False, methods.RANGE, get_op(_KEY).range),
    "An update": (False, methods.TRANSACTION, _UPDATE),
    "An update with `--exactly-once`": (True, methods.TRANSACTION, _UPDATE),
}
_AT_ONCE, _TURNS, _ROUNDS = 24, 200, 15


class _Responder:
    replies = 0

    def reply(self, reply):
        self.replies += 1

    def fail(self, failure):
        raise AssertionError(failure)


async def _microseconds(exactly_once, method, message):
    settings = settings_with(exactly_once=exactly_once)
    request, responder, rounds = message.SerializeToString(), _Responder(), []
    async with instant_proxy(settings, Telemetry(settings).emit) as (proxy, _):
        caller = Caller((("client-api-version", "3.6"),), time.monotonic() + 600)
        for _ in range(_ROUNDS):
            responder.replies, began = 0, time.thread_time()
            for turn in range(1, _TURNS + 1):
                for _ in range(_AT_ONCE):
                    proxy.call(method.path, caller, request, responder)
                while responder.replies < turn * _AT_ONCE:  # noqa: ASYNC110
                    await asyncio.sleep(0)
            rounds.append((time.thread_time() - began) / responder.replies * 1e6)
    return statistics.median(rounds)


async def main():
    tidying = asyncio.create_task(keep_tidy())
    print("| Call | CPU, µs |\n|---|---|")
    for name, load in _LOADS.items():
        print(f"| {name} | {await _microseconds(*load):.1f} |")
    tidying.cancel()


class _Loop(uvloop.Loop):
    time = staticmethod(time.monotonic)


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(main())
