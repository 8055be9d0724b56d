"""Which calls start, wait and are refused when they come too fast."""

from hypothesis import given, settings
from hypothesis import strategies as st

from etcd_retry_proxy._core.admission import CALLS_PER_TURN, Admission


def spent(max_waiting):
    admission = Admission(max_waiting)
    while not admission.spent:
        admission.start()
    return admission


def test_calls_with_like_timeouts_start_in_order_a_few_in_each_turn():
    admission = spent(100)
    for call in range(CALLS_PER_TURN + 1):
        admission.wait(call, 60 - call / 10, now=0)
    assert admission.turn_ended(now=0) == (list(range(CALLS_PER_TURN)), [])
    assert admission.turn_ended(now=0) == ([CALLS_PER_TURN], [])
    assert not admission.spent


def test_full_queue_refuses_from_its_longest_lane_and_starts_a_health_read_next():
    admission = spent(100)
    for call in range(101):
        admission.wait(call, 60, now=0)
    admission.wait("health", 2, now=0)
    started, refused = admission.turn_ended(now=0)
    assert (started[:3], refused) == ([0, "health", 1], [100, 99])


def test_urgent_calls_do_not_starve_the_patient():
    admission = spent(1000)
    for call in range(500):
        admission.wait(call, 2, now=0)
    admission.wait("no deadline", None, now=0)
    assert "no deadline" in admission.turn_ended(now=0)[0]


def test_call_with_too_little_time_left_is_refused_and_takes_no_place():
    admission = spent(100)
    for call, timeout, since in (("late", 1, 0), ("in time", 1, 0.5), ("short", 0.1, 0.88)):
        admission.wait(call, timeout, now=since)
    assert admission.turn_ended(now=0.9) == (["short", "in time"], ["late"])


def test_fewer_calls_start_than_a_busy_stream_passes_messages():
    admission = spent(1000)
    for call in range(1000):
        admission.wait(call, 60, now=0)
    started = 0
    for _ in range(30):
        admission.streamed()
        started += len(admission.turn_ended(now=0)[0]) + len(admission.turn_ended(now=0)[0])
    assert 15 <= started < 30
    assert len(admission.turn_ended(now=0)[0]) == CALLS_PER_TURN


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.integers(0, 30),
    st.lists(
        st.sampled_from(["turn", "message"])
        | st.tuples(st.integers(1, CALLS_PER_TURN + 8), st.sampled_from([None, 0, 0.3, 2, 5, 60, 1e12]))
    ),
)
def test_every_call_is_started_or_refused_once(limit, steps):
    admission, arrived, ended = Admission(limit), 0, []
    for now, step in enumerate([*steps, *["turn"] * 8]):
        if step == "message":
            admission.streamed()
        elif step == "turn":
            if admission.spent:
                started, refused = admission.turn_ended(now / 10)
                assert len(started) <= CALLS_PER_TURN
                ended += started + refused
                assert arrived - len(ended) == admission.waiting
        else:
            for call in range(arrived, arrived := arrived + step[0]):
                if not admission.spent:
                    admission.start()
                    ended.append(call)
                else:
                    admission.wait(call, step[1], now / 10)
        assert admission.waiting == min(limit, arrived - len(ended))
        # Only a spent allowance has a turn's end coming.
        assert admission.spent or arrived == len(ended)
    assert sorted(ended) == list(range(arrived))
