"""The pure watch state against a model of etcd. `WATCH_SEEDS=100000` makes the search a long one."""

import inspect
import os
import sys
import types
from collections import Counter

import pytest

from etcd_retry_proxy._core.cluster.state import Epoch
from etcd_retry_proxy._core.streams import progress, watch
from etcd_retry_proxy._core.streams.watch import WatchState
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch.guarantees import DUPLICATE_ID, Violation
from tests.simulation.watch.model import EMPTY_RANGE, RELEASES
from tests.simulation.watch.simulation import UNWATCHED, Simulation

SEEDS = range(int(os.environ.get("WATCH_SEEDS", "1000")))


def test_watches_keep_etcds_guarantees_through_random_faults():
    seen = Counter()
    for seed in SEEDS:
        simulation = Simulation(seed, WatchState)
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


_CREATE = "        watch.upstream_start = start\n"
_RESUME_AT = "watch.delivered if watch.delivered > 0 else watch.request.start_revision"
_KEEP_PART = "        self._fragments.append((response, raw))\n"

# name: (the guarantee that it must be seen to break, the right code, the wrong code, ...)
PLANTED = {
    "resume from the header's revision": (
        "Reliable",
        "watch.delivered = last",
        "watch.delivered = part.header.revision",
    ),
    "resume from now": ("Reliable", _RESUME_AT, "0"),
    "resume one past the last revision": ("Live", _RESUME_AT, "watch.delivered + 1"),
    "take created for progress": ("Resumable", "start - 1 if start else revision", "revision"),
    "repeat the last revision": (
        "Unique",
        "delivered = watch.delivered\n",
        "delivered = watch.delivered - 1\n",
    ),
    "pass a fragment on at once": ("Atomic", "        if response.fragment:\n            return\n", ""),
    "keep fragments over a failover": ("Unique", "        self._fragments.clear()\n", ""),
    "join fragments backwards": ("Ordered", _KEEP_PART, f"{_KEEP_PART}        response.events.reverse()\n"),
    "lose the filters": ("Filter", _CREATE, f"{_CREATE}        if watch.id: del request.create.filters[:]\n"),
    "lose prev_kv": ("PrevKV", _CREATE, f"{_CREATE}        if watch.id: request.create.prev_kv = False\n"),
    "rebuild events without their creation": (
        "IsCreate",
        "                self._send(part, watch)\n",
        "                events[0].kv.create_revision = 0; self._send(part, watch)\n",
    ),
    "pass a lagging member's progress": (
        "Bookmarkable",
        "elif revision >= max(watch.delivered, self._promised):",
        "else:",
    ),
    "believe progress that overtook created": (
        "Reliable",
        *("w.upstream_id is None or ", ""),
        *("self.attached and not self._creating and", "self.attached and"),
    ),
    "believe progress made before a watch": ("Reliable", "self._suspects = self._unanswered", "pass"),
    "resume from an old release's progress": (
        "Reliable",
        "        if self._progress_is_sound:",
        "        if True:",
    ),
    "report progress below a seen write": ("Fresh", " or revision < self._least", ""),
    "pass the proxy's own progress": ("Replies", "not self._wanted or ", ""),
    "forget a progress request": ("Live", "self._progress.upstream_lost()", "self._progress = Progress()"),
    "let quiet watches fall behind": ("Live", "w.delivered < seen_revision", "False"),
    "start from now on a lagging member": ("Fresh", "return start == 0 or ", "return "),
    "skip a compaction": ("Reliable", "compacted_at <= watch.delivered + 1", "compacted_at"),
    "give up at the edge of a compaction": ("Compaction", "if nothing_lost:", "if False:"),
    "trust an old release at that edge": (
        "Reliable",
        "versions.has(self._version, versions.KEEPS_DELETE_AT_COMPACTION)",
        "True",
    ),
    "leave a compacted watch on the member": ("Live", "tell_member=bool(compacted_at)", "tell_member=False"),
    "send a second created": (
        "Replies",
        "        if resumed:\n            if not",
        "        if False:\n            if not",
    ),
    "lose a request in a failover": (
        "Replies",
        "self._request_sent = self._fresh = False",
        "self._request_done()",
    ),
    "allow a duplicate ID": (
        "Replies",
        "if watch.request.watch_id and self._is_taken",
        "if False and self._is_taken",
    ),
}


def with_bug(edits, monkeypatch):
    """`WatchState`, built from its edited source."""
    sources = {module: inspect.getsource(module) for module in (progress, watch)}
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert "".join(sources.values()).count(right) == 1, "the code has changed; plant this bug anew"
        sources = {module: source.replace(right, wrong) for module, source in sources.items()}
    for module, source in sources.items():
        copy = types.ModuleType(module.__name__)
        monkeypatch.setitem(sys.modules, module.__name__, copy)
        exec(source, copy.__dict__)
    return copy.WatchState


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    guarantee, *edits = PLANTED[bug]
    state_class = with_bug(edits, monkeypatch)
    broken = Counter()
    for seed in SEEDS:
        try:
            Simulation(seed, state_class).run()
        except Violation as violation:
            if violation.guarantee == guarantee:
                return
            broken[violation.guarantee] += 1
    pytest.fail(f"no seed broke {guarantee}; others broken: {broken}")


def watching(**fields):
    """A simulation with one settled watch, to be led by hand."""
    simulation = Simulation(0, WatchState, RELEASES[:1])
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
    state.attach(RELEASES[0].version)
    state.from_client(pb.WatchRequest(create={"key": b"a", "start_revision": 40}).SerializeToString(), 1)
    state.member_is_fresh()
    state.from_member(pb.WatchResponse(header={"revision": 2}, created=True).SerializeToString())
    replies = map(pb.WatchResponse.FromString, state.to_client)
    assert [(r.watch_id, r.created, r.canceled, r.compact_revision) for r in replies] == [
        (7, False, True, 1),
        (0, True, False, 0),
        (0, False, True, 2),
    ]
