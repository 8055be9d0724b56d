"""Where a watch from "now" may start, among writes that are held or sent again."""

import pytest

from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.retry.delivery import Delivery
from etcd_retry_proxy._core.retry.steps import Request
from etcd_retry_proxy._core.rpc import Caller, Code, Failure
from tests.unit.test_cluster import Story
from tests.unit.worlds import world_of

SEEN, AT_MEMBER = 10, 15
"""The proxy has seen the first revision. Writes that went past it have made the second."""


@pytest.fixture
def world():
    return world_of(Story().cluster)


def write(world):
    request = Request(methods.PUT, methods.WRITE, b"", Caller(), 3, CallEnded("KV/Put", None, None))
    return Delivery(world, request)


def sent_after_its_read(delivery, read):
    assert read.is_check
    delivery.answered(read, b"", 3)
    attempt = delivery.woke(3)
    assert not attempt.is_check
    return attempt


def test_write_fixes_the_start_of_every_earlier_watch_though_a_write_between_them_is_held(world):
    first = world.order.watch_asked()
    write(world)
    second = world.order.watch_asked()
    last = write(world)
    sent_after_its_read(last, last.woke(3))
    assert [limit.start_after(AT_MEMBER) for limit in (first, second)] == [SEEN, SEEN]


def test_read_that_is_older_than_a_watch_does_not_fix_its_start(world):
    earlier = world.order.watch_asked()
    delivery = write(world)
    read = delivery.woke(3)
    during_the_read = world.order.watch_asked()
    attempt = sent_after_its_read(delivery, read)
    delivery.failed(attempt, Failure(Code.UNKNOWN, "etcdserver: too many requests"), 3)
    before_the_retry = world.order.watch_asked()
    assert not delivery.woke(5).is_check

    starts = [limit.start_after(AT_MEMBER) for limit in (earlier, during_the_read, before_the_retry)]
    assert starts == [SEEN, AT_MEMBER, AT_MEMBER]


def test_limits_do_not_pile_up_while_no_write_can_be_sent(world):
    limits = []
    for _ in range(1000):
        limits.append(world.order.watch_asked())
        last = write(world)
    assert len(world.order.limits) < 300
    sent_after_its_read(last, last.woke(3))
    assert {limit.start_after(AT_MEMBER) for limit in limits} == {SEEN}
