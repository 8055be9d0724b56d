"""A watch's message that memory has no room for is cut between revisions, while it arrives."""

import random
from itertools import pairwise

import pytest

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.streams.cutting import cut_response
from etcd_retry_proxy._transport.native import limits
from etcd_retry_proxy._transport.native.messages import Grants
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.transport import wire as w
from tests.transport.bare import ClientEnd

HEAD = {"header": {"cluster_id": 7, "revision": 9_000, "raft_term": 2}, "watch_id": 3}


def response(revisions, **fields):
    """`revisions` gives the size of each value of each revision."""
    events = [
        {"kv": {"key": b"%d" % key, "mod_revision": revision, "value": bytes(size)}}
        for revision, sizes in enumerate(revisions, 1)
        for key, size in enumerate(sizes)
    ]
    return pb.WatchResponse(**HEAD, events=events, **fields)


class Member(ClientEnd):
    """Sends on one watch stream, as fast as its window allows."""

    def __init__(self, rng=None):
        super().__init__()
        self.receive(w.settings())
        self.watch = self.open()
        self.watch.flow.cut_with(cut_response)
        self.receive(w.headers(1, w.RESPONSE))
        self.most_held = 0
        self._rng = rng

    def send(self, *messages, lose=0):
        """Returns all that the sink has had. The last `lose` bytes never come."""
        data, flow, at = (
            b"".join(w.message(each.SerializeToString()) for each in messages),
            self.watch.flow,
            0,
        )
        while at < len(data) - lose:
            size = self._rng.choice((1, 7, 5_000, 16_384, 16_384)) if self._rng else 16_384
            size = min(size, flow.receive_window, len(data) - lose - at)
            self.receive(w.data(1, data[at : at + size]) if size else b"")
            at += size
            self.most_held = max(self.most_held, flow.held_bytes)
            if self._rng and size and self._rng.random() < 0.3:
                flow.pause()
            if not size or not self._rng or self._rng.random() < 0.1:
                flow.resume()
                self.output()
                assert flow.receive_window > 0, "the stream would wait for ever"
        flow.resume()
        self.output()
        return [pb.WatchResponse.FromString(event[1]) for event in self.watch.heard]


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(limits, "REPLY_BYTES", 0)


def events_of(responses):
    return [event for each in responses for event in each.events]


def check_pieces(pieces):
    assert len(pieces) > 1
    for piece in pieces:
        assert piece.header.revision == (9_000 if piece is pieces[-1] else piece.events[-1].kv.mod_revision)
        assert (piece.watch_id, piece.header.cluster_id, piece.header.raft_term) == (3, 7, 2)
    assert all(a.header.revision < b.events[0].kv.mod_revision for a, b in pairwise(pieces))


def test_message_stays_whole_while_there_is_room():
    member, sent = Member(), response([[100_000]] * 50)
    assert member.send(sent) == [sent]
    member.close()


def test_message_that_alone_passes_the_limit_is_never_held_whole():
    member, sent = Member(), response([[100_000]] * (limits.REPLY_BYTES // 90_000))
    pieces = member.send(sent)
    check_pieces(pieces)
    assert events_of(pieces) == list(sent.events)
    assert max(member.most_held, *(piece.ByteSize() for piece in pieces)) < 500_000
    member.close()


@pytest.mark.parametrize("seed", range(30))
def test_any_split_and_any_pauses_give_the_same_events_in_whole_revisions(no_room, seed):
    rng = random.Random(seed)
    sizes = (0, 100, 3_000, 70_000)
    revisions = [rng.choices(sizes, k=rng.choice((1, 1, 1, 3, 30))) for _ in range(rng.randint(15, 30))]
    member, sent, progress = Member(rng), response([[100], *revisions, [300_000]]), pb.WatchResponse(**HEAD)
    first, *pieces, last = member.send(progress, sent, progress)
    assert first == last == progress
    check_pieces(pieces)
    assert events_of(pieces) == list(sent.events)
    member.close()


def test_one_message_after_another_is_cut(no_room):
    member, sent = Member(), response([[100_000]] * 50)
    pieces = member.send(sent, sent)
    assert events_of(pieces) == [*sent.events] * 2
    assert max(piece.ByteSize() for piece in pieces) < 500_000
    member.close()


@pytest.mark.parametrize("lose", [1, 100_000, 250_000, 1_000_001])
def test_message_that_breaks_off_gives_no_part_of_a_revision(no_room, lose):
    member, sent = Member(), response([[60_000] * 3] * 20)
    pieces = member.send(sent, lose=lose)
    member.close()
    assert 0 < len(events_of(pieces)) == 3 * pieces[-1].header.revision < 60
    assert member.watch.heard[-1][1] is not None


def test_long_revision_waits_its_turn_like_any_long_message(no_room):
    member, sent = Member(), response([[10], [10_000] * 1_000, [10]])
    member.send(sent, lose=5_000_000)
    assert member.watch.flow.held_bytes > 4_000_000
    assert account.replies.bytes >= member.watch.flow.held_bytes
    member.close()


@pytest.mark.parametrize(
    "sent",
    [
        response([[1_000_000]]),
        response([[400_000] * 3]),
        response([[10_000]] * 100, fragment=True),
        pb.WatchResponse(canceled=True, cancel_reason="x" * 200_000),
    ],
    ids=["one event", "one revision", "a fragment", "no events"],
)
def test_what_gains_nothing_from_a_cut_stays_whole(no_room, sent):
    member = Member()
    assert member.send(sent) == [sent]
    member.close()


def test_long_event_waits_its_turn_too_and_what_is_held_is_counted(no_room):
    member, sent = Member(), response([[1_000_000]] * 5)
    member.connection.grants = Grants(0)
    pieces = member.send(sent, lose=2_500_000)
    assert [len(piece.events) for piece in pieces] == [1, 1]
    assert 490_000 < member.watch.flow.held_bytes < 510_000
    # Another stream's long message gets no window while this event has the only grant.
    other = member.open()
    member.receive(w.headers(3, w.RESPONSE) + w.data(3, b"\0" + (1 << 20).to_bytes(4)))
    assert other.flow.receive_window < limits.REPLY_WINDOW_BYTES
    member.close()


@pytest.mark.parametrize("ending", [b"\x10\x04", b"\x60\x01", b"\x5a\x02\x08\x01\x5a\x00", b"\x5b\x00"])
def test_start_that_is_not_as_etcd_writes_it_stays_whole(ending):
    start = response([[100]] * 10).SerializeToString() + ending
    assert cut_response(start) == (None, start, None)


def test_cut_at_any_byte_loses_nothing():
    sent = response([[3], [0, 200], [5], [1, 1, 1]])
    raw = sent.SerializeToString()
    for size in range(len(raw)):
        piece, rest, wanted = cut_response(raw[:size])
        pieces = [pb.WatchResponse.FromString(each) for each in (piece, rest + raw[size:]) if each]
        assert events_of(pieces) == list(sent.events)
        assert size + (wanted or 0) <= len(raw)
        if piece:
            check_pieces(pieces)
