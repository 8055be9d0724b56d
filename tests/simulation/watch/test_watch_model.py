"""The pure watch state against a model of etcd. `WATCH_SEEDS=100000` makes the search a long one."""

import os
from collections import Counter

import pytest

from etcd_retry_proxy._core.cluster.history import Epoch
from etcd_retry_proxy._core.streams import watch
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch.bugs import PLANTED, Bug
from tests.simulation.watch.guarantees import DUPLICATE_ID, Violation
from tests.simulation.watch.model import CLUSTER_ID, EMPTY_RANGE, RELEASES
from tests.simulation.watch.simulation import UNWATCHED, Simulation

SEEDS = range(int(os.environ.get("WATCH_SEEDS", "400")))


@pytest.mark.parametrize(
    "limits",
    [
        (),
        pytest.param(("_FRAGMENT_BYTES",), marks=pytest.mark.interpreted),
        pytest.param(("_FRAGMENT_BYTES", "_REVISION_BYTES"), marks=pytest.mark.interpreted),
    ],
    ids=len,
)
def test_watches_keep_etcds_guarantees_through_random_faults(monkeypatch, limits):
    for limit in limits:
        monkeypatch.setattr(watch, limit, 0)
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


@pytest.mark.parametrize(
    "bug",
    [pytest.param(bug, marks=[pytest.mark.interpreted] if bug.replaces else []) for bug in PLANTED],
    ids=lambda bug: bug.__name__,
)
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


def test_whole_revisions_of_a_long_response_go_on_before_its_last_fragment():
    state = watching(fragment=True).state
    for revisions in ((2, 3), (3, 4), (4, 4)):
        assert not state.to_client
        events = [{"kv": {"mod_revision": revision, "value": bytes(750_000)}} for revision in revisions]
        state.take_response(pb.WatchResponse(fragment=True, events=events).SerializeToString())
    sent = map(pb.WatchResponse.FromString, state.to_client)
    assert [(r.header.revision, len(r.events), r.fragment) for r in sent] == [
        (2, 1, False),
        (3, 1, True),
        (3, 1, False),
    ]


@pytest.mark.parametrize(
    "parts",
    [((9, 2, True), (3, 3, False)), ((3, 3, True), (9, 3, True), (3, 3, False))],
    ids=["the first differs", "only the middle differs"],
)
def test_no_header_runs_ahead_when_the_last_fragment_was_cut(parts):
    state = watching(fragment=True).state
    for header, revision, fragment in parts:
        events = [{"kv": {"mod_revision": revision}}]
        response = pb.WatchResponse(header={"revision": header}, fragment=fragment, events=events)
        state.take_response(response.SerializeToString())
    headers = [pb.WatchResponse.FromString(raw).header.revision for raw in state.to_client]
    assert headers == [revision for _, revision, _ in parts]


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
    state.caught_up(2)
    state.take_response(pb.WatchResponse(header={"revision": 2}, created=True).SerializeToString())
    replies = map(pb.WatchResponse.FromString, state.to_client)
    assert [(r.watch_id, r.created, r.canceled, r.compact_revision) for r in replies] == [
        (7, False, True, 1),
        (0, True, False, 0),
        (0, False, True, 2),
    ]
