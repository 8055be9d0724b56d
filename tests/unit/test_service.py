"""What the service does with a call before and after it is sent."""

import asyncio
import gc
from collections import Counter

import pytest

from etcd_retry_proxy._calls.call import Call
from etcd_retry_proxy._calls.client_call import ClientCall
from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.admission import CALLS_PER_TURN, MANY_IN_FLIGHT
from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.retry.delivery import Delivery
from etcd_retry_proxy._core.rpc import Caller, Code
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import eventually
from tests.support.instant import instant_proxy, settings_with


class Served:
    """The proxy, with a list for its telemetry and this object for all its clients."""

    def __init__(self, proxy, link, emitted):
        self.proxy, self.emitted, self.endings = proxy, emitted, Counter()
        self.sent = link.requests = []

    def put(self, key):
        return self.proxy.call(methods.PUT.path, Caller(), pb.PutRequest(key=key).SerializeToString(), self)

    def fill_this_turn(self):
        for _ in range(CALLS_PER_TURN):
            self.put(b"first")

    def times_sent(self, key):
        return sum(key in request for request in self.sent)

    async def idle(self):
        await eventually(lambda: not self.proxy._context.unanswered, interval=0.001)

    def reply(self, reply):
        self.endings[Code.OK] += 1

    def fail(self, failure):
        self.endings[failure.code] += 1


@pytest.fixture(params=[False, True], ids=["default", "exactly-once"])
async def served(request):
    emitted = []
    async with instant_proxy(
        settings_with(exactly_once=request.param, max_held_calls=100), emitted.append
    ) as parts:
        yield Served(*parts, emitted)


async def test_call_that_is_cancelled_while_it_waits_is_never_sent(served):
    served.fill_this_turn()
    abandoned = [served.put(b"abandoned") for _ in range(50)]
    served.put(b"kept")
    for call in abandoned:
        call.on_cancel()
    await served.idle()
    assert (served.times_sent(b"kept"), served.times_sent(b"abandoned")) == (1, 0)
    assert served.endings == {Code.OK: CALLS_PER_TURN + 1}


async def test_refusals_reach_their_callers_and_are_counted_though_other_callers_have_gone(served):
    served.fill_this_turn()
    for _ in range(100):
        served.put(b"queued")
    for call in [served.put(b"excess") for _ in range(40)][::2]:
        call.on_cancel()
    await served.idle()
    assert served.endings == {Code.OK: CALLS_PER_TURN + 100, Code.RESOURCE_EXHAUSTED: 20}
    assert (served.times_sent(b"queued"), served.times_sent(b"excess")) == (100, 0)
    assert [it for it in served.emitted if isinstance(it, records.Overloaded)] == [
        records.Overloaded("KV/Put", 20)
    ]


async def test_turns_slow_down_but_go_on_while_etcd_is_far_behind(monkeypatch):
    async with instant_proxy(settings_with(), [].append) as (proxy, link):
        served, loop, sent_at = Served(proxy, link, []), asyncio.get_running_loop(), []
        answering = link.call

        def ignore_puts(path, *arguments):
            if path != methods.PUT.path:
                return answering(path, *arguments)
            sent_at.append(loop.time())
            return link

        monkeypatch.setattr(link, "call", ignore_puts)
        calls = [served.put(b"key") for _ in range(MANY_IN_FLIGHT + 11 * CALLS_PER_TURN)]
        await eventually(lambda: len(sent_at) == len(calls))
        assert sent_at[-1] - sent_at[MANY_IN_FLIGHT] > 0.1
        assert not served.endings
        for call in calls:
            call.on_cancel()


@pytest.mark.parametrize("serializable", [False, True])
async def test_list_counts_as_unanswered_until_its_reply_or_its_cancellation(served, serializable):
    def read(**fields):
        request = pb.RangeRequest(key=b"a", **fields).SerializeToString()
        return served.proxy.call(methods.RANGE.path, Caller(), request, served)

    unanswered = served.proxy._context.world.cluster.lists.unanswered
    read()
    lists = [read(range_end=b"b", serializable=serializable) for _ in range(2)]
    assert len(unanswered) == 2
    lists[0].on_cancel()
    assert len(unanswered) == 1
    await served.idle()
    assert not unanswered


async def test_calls_that_have_ended_are_freed_without_the_cycle_collector(served):
    def alive():
        return sum(isinstance(it, (ClientCall, Call, Delivery)) for it in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = alive()
        for call in [served.put(b"key") for _ in range(300)][::3]:
            call.on_cancel()
        del call
        await served.idle()
        assert set(served.endings) == {Code.OK, Code.RESOURCE_EXHAUSTED}
        await eventually(lambda: alive() <= before, 5)
    finally:
        gc.enable()


@pytest.mark.interpreted
@pytest.mark.parametrize("where", ["woke", "answered"])
async def test_bug_ends_one_call_and_its_text_is_not_logged(served, monkeypatch, where):
    real = getattr(Delivery, where)

    def crash(delivery, *arguments):
        if b"secret" in delivery._body:
            raise ValueError(delivery._body)
        return real(delivery, *arguments)

    monkeypatch.setattr(Delivery, where, crash)
    served.put(b"secret")
    served.put(b"other")
    await served.idle()
    assert served.endings == {Code.OK: 1, Code.INTERNAL: 1}
    (problem,) = (it for it in served.emitted if isinstance(it, records.Problem))
    assert "ValueError in KV/Put" in repr(problem)
    assert "secret" not in repr(problem)
