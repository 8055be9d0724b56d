"""Which calls start, wait and are refused when they come too fast."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etcd_retry_proxy._core.admission import CALLS_PER_TURN, Admission, Start
from etcd_retry_proxy._core.timing import Timing


def spent(max_waiting):
    admission = Admission(max_waiting, Timing())
    while admission.arrived("early", None, 0) is Start.NOW:
        pass
    return admission


def wait(admission, call, timeout, now):
    assert admission.arrived(call, None if timeout is None else now + timeout, now) is None


def test_calls_with_like_timeouts_start_in_order_a_few_in_each_turn():
    admission = spent(100)
    for call in range(CALLS_PER_TURN + 1):
        wait(admission, call, 60 - call / 10, now=0)
    assert admission.turn_ended(0, now=0) == (list(range(CALLS_PER_TURN)), [], True)
    assert admission.turn_ended(0, now=0) == ([CALLS_PER_TURN], [], False)
    assert admission.arrived("next", None, 0) is Start.NOW


def test_full_queue_refuses_from_its_longest_lane_and_starts_a_health_read_next():
    admission = spent(100)
    for call in range(101):
        wait(admission, call, 60, now=0)
    wait(admission, "health", 2, now=0)
    started, refused, _ = admission.turn_ended(0, now=0)
    assert (started[:3], refused) == ([0, "health", 1], [100, 99])


def test_urgent_calls_do_not_starve_the_patient():
    admission = spent(1000)
    for call in range(500):
        wait(admission, call, 2, now=0)
    wait(admission, "no deadline", None, now=0)
    assert "no deadline" in admission.turn_ended(0, now=0)[0]


def test_call_with_too_little_time_left_is_refused_and_takes_no_place():
    admission = spent(100)
    for call, timeout, since in (("late", 1, 0), ("in time", 1, 0.5), ("short", 0.1, 0.88)):
        wait(admission, call, timeout, now=since)
    assert admission.turn_ended(0, now=0.9) == (["short", "in time"], ["late"], False)


@pytest.mark.parametrize(("turn_seconds", "calls"), [(0.01, CALLS_PER_TURN), (0.1, 200), (60, 512)])
def test_a_turn_that_streams_made_long_starts_more_calls(turn_seconds, calls):
    admission = spent(1000)
    for call in range(1000):
        wait(admission, call, 60, now=0)
    assert admission.turn_ended(turn_seconds, now=0) == (list(range(calls)), [], True)


def test_only_refusals_that_go_on_for_seconds_count_as_shedding():
    admission, shedding = spent(0), {}
    for now in (0, 1, 2, 10, 11, 12, 13, 14, 15, 16):
        while admission.arrived("excess", None, now):
            pass
        assert admission.turn_ended(0, now) == ([], ["excess"], False)
        shedding[now] = admission.is_shedding(now)
    assert [now for now in shedding if shedding[now]] == [15, 16]
    assert not admission.is_shedding(19)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.integers(0, 30),
    st.lists(
        st.just("turn")
        | st.tuples(st.integers(1, CALLS_PER_TURN + 8), st.sampled_from([None, 0, 0.3, 2, 5, 60, 1e12]))
    ),
)
def test_every_call_is_started_or_refused_once(limit, steps):
    admission, arrived, ended, is_spent = Admission(limit, Timing()), 0, [], False
    for now, step in enumerate([*steps, *["turn"] * 8]):
        if step == "turn":
            if is_spent:
                started, refused, is_spent = admission.turn_ended(0, now / 10)
                assert len(started) <= CALLS_PER_TURN
                ended += started + refused
                assert arrived - len(ended) == admission._waiting
        else:
            deadline = None if step[1] is None else now / 10 + step[1]
            for call in range(arrived, arrived := arrived + step[0]):
                if start := admission.arrived(call, deadline, now / 10):
                    is_spent = start is Start.AS_THE_LAST
                    ended.append(call)
        assert admission._waiting == min(limit, arrived - len(ended))
        # Only a spent allowance has a turn's end coming.
        assert is_spent or arrived == len(ended)
    assert sorted(ended) == list(range(arrived))
