"""The pure watch state against a model of etcd. `WATCH_SEEDS=100000` makes the search a long one."""

import os
from collections import Counter

import pytest

from etcd_retry_proxy._core.cluster.state import Epoch
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch.bugs import PLANTED, Bug
from tests.simulation.watch.guarantees import DUPLICATE_ID, Violation
from tests.simulation.watch.model import CLUSTER_ID, EMPTY_RANGE, RELEASES
from tests.simulation.watch.simulation import UNWATCHED, Simulation

SEEDS = range(int(os.environ.get("WATCH_SEEDS", "400")))


def test_watches_keep_etcds_guarantees_through_random_faults():
    seen = Counter()
    for seed in SEEDS:
        simulation = Simulation(seed)
        try:
            simulation.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += simulation.client.seen
    kinds = (
        "created",
        "cancelled",
        "compacted",
        "events",
        "fragment",
        "manual progress",
        "periodic progress",
    )
    assert min(seen[kind] for kind in (*kinds, DUPLICATE_ID, EMPTY_RANGE)) >= len(SEEDS) / 10, seen


@pytest.mark.parametrize("bug", PLANTED, ids=lambda bug: bug.__name__)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    for replacement in bug.replaces:
        monkeypatch.setattr(*replacement)
    broken = Counter()
    for seed in range(2000):
        try:
            bug(seed).run()
        except Violation as violation:
            if violation.guarantee == bug.breaks:
                return
            broken[violation.guarantee] += 1
    pytest.fail(f"no seed broke {bug.breaks}; others broken: {broken}")


def test_the_bugs_common_parts_break_nothing():
    for seed in SEEDS[:50]:
        Bug(seed).run()


def watching(**fields):
    """A simulation with one settled watch, to be led by hand."""
    simulation = Simulation(0, RELEASES[:1])
    simulation.request(pb.WatchRequest(create=pb.WatchCreateRequest(key=b"a", **fields)))
    simulation.settle()
    return simulation


def test_a_client_that_keeps_asking_gets_progress_from_a_stream_that_is_always_behind():
    simulation = watching()
    for _ in range(10):
        simulation.store.write([UNWATCHED])
        simulation.member.apply(simulation.store.revision)
        simulation.ask_progress()
        simulation.take_response()  # The reply to the request before.
        simulation.send_request()
        simulation.stream.send_from_channel()
    assert simulation.client.progress >= simulation.store.revision - 2


def test_requests_of_an_unknown_kind_pass_but_do_not_pile_up():
    state, unknown = watching().state, b"\x7a\x00"
    for _ in range(1000):
        if state.accepting:
            state.from_client(unknown, 1)
    assert set(state.to_member) == {unknown}
    assert len(state.to_member) < 100


def test_a_restore_cancels_watches_and_late_arrivals_as_compacted():
    simulation = watching(watch_id=7)
    state = simulation.state
    state.history_changed(Epoch(1, first_revision=1, lost_revision=50))
    state.attach(RELEASES[0].version, CLUSTER_ID)
    state.from_client(pb.WatchRequest(create={"key": b"a", "start_revision": 40}).SerializeToString(), 1)
    state.member_is_fresh(2)
    state.take_response(pb.WatchResponse(header={"revision": 2}, created=True).SerializeToString())
    replies = map(pb.WatchResponse.FromString, state.to_client)
    assert [(r.watch_id, r.created, r.canceled, r.compact_revision) for r in replies] == [
        (7, False, True, 1),
        (0, True, False, 0),
        (0, False, True, 2),
    ]
