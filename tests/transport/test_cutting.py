"""A watch's message that memory has no room for is cut while it arrives, and a client can still resume."""

import random
from itertools import pairwise

import pytest

from etcd_retry_proxy._core.cluster.history import Epoch
from etcd_retry_proxy._core.rpc import Unfinished
from etcd_retry_proxy._core.streams import cutting
from etcd_retry_proxy._core.streams.base import ResumeRefused
from etcd_retry_proxy._core.streams.cutting import cut_response
from etcd_retry_proxy._core.streams.watch import WatchState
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


LONG = [10_000] * 700


class Watch:
    """Its client calls it 5, and has had all up to `delivered`. Its member numbers it from 0."""

    def __init__(self, delivered=0, **options):
        self._state = WatchState(Epoch())
        self.attach((3, 6, 0))
        create = {"key": b"k", "watch_id": 5, "start_revision": delivered + 1, **options}
        self.from_client(pb.WatchRequest(create=create).SerializeToString(), 0)
        self.caught_up()
        created = pb.WatchResponse(created=True, header=HEAD["header"]).SerializeToString()
        self.take_response(created)
        if delivered:
            self.detach()
            self.attach((3, 6, 0))
            self.take_response(created)
        self.to_client.clear()
        self.to_member.clear()
        self.upstream_id = 0

    def __getattr__(self, name):
        """A compiled class takes no subclass."""
        return getattr(self._state, name)

    def hear(self, *sent, rng=None, lose=0):
        member = Member(rng)
        for each in sent:
            each.watch_id = self.upstream_id
        member.send(*sent, lose=lose)
        pieces = [piece for _, piece in member.watch.heard]
        member.close()
        for piece in pieces:
            self.take_response(piece)
        return member.most_held

    def is_created_again(self):
        """Answer a new create, if there is one."""
        creates = [
            each for each in map(pb.WatchRequest.FromString, self.to_member) if each.HasField("create")
        ]
        self.to_member.clear()
        for each in creates:
            self.upstream_id = each.create.watch_id
            created = pb.WatchResponse(created=True, header=HEAD["header"], watch_id=self.upstream_id)
            self.take_response(created.SerializeToString())
        return bool(creates)

    def messages(self):
        """As the client's gRPC puts them together."""
        parts = iter(self.to_client)
        for message in parts:
            whole = bytearray(message)
            size = len(message) + getattr(message, "missing", 0)
            while len(whole) < size:
                whole += next(parts)
            assert len(whole) == size
            yield pb.WatchResponse.FromString(bytes(whole))


def in_fragments(sent, size=100):
    starts = range(0, len(sent.events), size)
    return [
        pb.WatchResponse(header=sent.header, events=sent.events[at : at + size], fragment=at != starts[-1])
        for at in starts
    ]


def test_latest_revision_is_never_held_whole_and_reaches_the_client_as_etcd_sent_it(no_room):
    watch, sent = Watch(), response([LONG])
    sent.header.revision = 1
    assert max(watch.hear(sent), *map(len, watch.to_client)) < 550_000
    sent.watch_id = 5
    assert list(watch.messages()) == [sent]


@pytest.mark.parametrize("fragment", [False, True])
@pytest.mark.parametrize("delivered", range(6))
def test_long_revisions_come_once_and_whole_wherever_the_watch_resumes(no_room, delivered, fragment):
    watch, sent = Watch(delivered, fragment=fragment), response([[10], LONG, [10] * 2, LONG * 2, [10], [10]])
    most_held = watch.hear(*(in_fragments(sent) if fragment else [sent]), rng=random.Random(delivered))
    while watch.is_created_again():
        most_held = max(most_held, watch.hear(sent))
    assert max(most_held, *map(len, watch.to_client)) < 4_600_000
    messages = list(watch.messages())
    assert events_of(messages) == [event for event in sent.events if event.kv.mod_revision > delivered]
    assert {each.watch_id for each in messages} == {5}
    assert not messages[-1].fragment
    if delivered:
        assert all(each.events[0].kv.mod_revision == each.events[-1].kv.mod_revision for each in messages)
    assert not watch.is_inside_revision
    for before, after in pairwise(messages):
        assert before.fragment == (before.events[-1].kv.mod_revision == after.events[0].kv.mod_revision)
        assert before.header.revision == before.events[-1].kv.mod_revision
    watch.detach()
    watch.attach((3, 6, 0))
    assert pb.WatchRequest.FromString(watch.to_member[0]).create.start_revision == 6


@pytest.mark.parametrize("seed", range(24))
def test_revisions_of_any_shape_lose_no_event(no_room, monkeypatch, seed):
    """With events longer than a window, a piece is often one event, like a live watch's message."""
    monkeypatch.setattr(cutting, "_GATHERED_BYTES", 300_000)
    rng = random.Random(seed)
    shapes = ([10], [300_000], [300_000] * 2, [300_000] * 4, [10, 600_000, 10], [20_000] * 40)
    sent, delivered = response(rng.choices(shapes, k=6)), seed % 4
    sent.header.revision = rng.choice((6, 9_000))
    watch = Watch(delivered, fragment=seed % 3 == 0)
    watch.hear(sent, rng=rng)
    while watch.is_created_again():
        watch.hear(sent)
    messages = list(watch.messages())
    assert events_of(messages) == [event for event in sent.events if event.kv.mod_revision > delivered]
    for before, after in pairwise(messages):
        assert before.fragment == (before.events[-1].kv.mod_revision == after.events[0].kv.mod_revision)


@pytest.mark.parametrize("size", [9_000, 11_000])
def test_revision_that_has_changed_since_it_was_measured_is_never_completed(no_room, size):
    watch = Watch(1)
    watch.hear(response([[10], LONG, [10]]))
    assert watch.is_created_again()
    with pytest.raises(ResumeRefused):
        watch.hear(response([[10], [size] * len(LONG), [10]]))
    start, *parts = watch.to_client
    assert sum(map(len, parts)) < start.missing


def test_watch_that_is_cancelled_while_a_revision_is_measured_ends_with_no_gap(no_room):
    watch = Watch(1)
    watch.from_client(pb.WatchRequest(cancel={"watch_id": 5}).SerializeToString(), 0)
    watch.hear(response([[10], LONG, [10]]))
    assert not watch.is_created_again()
    assert [(each.canceled, each.watch_id) for each in watch.messages()] == [(True, 5)]
    assert watch.accepting


def test_revision_that_a_client_would_take_is_not_joined_to_others(no_room):
    watch = Watch(1)
    watch.hear(response([[10], *[[10_000] * 400] * 3]))
    assert [len(each.events) for each in watch.messages()] == [400] * 3


def test_last_fragment_that_is_cut_goes_on_as_fragments(no_room):
    watch, sent = Watch(fragment=True), response([LONG])
    sent.header.revision = 1
    watch.hear(*in_fragments(sent))
    assert not any(isinstance(each, Unfinished) for each in watch.to_client)
    messages = list(watch.messages())
    assert events_of(messages) == list(sent.events)
    assert [each.fragment for each in messages] == [True] * (len(messages) - 1) + [False]


def test_fragments_of_a_long_revision_go_on_before_its_end():
    watch = Watch(fragment=True)
    watch.hear(*in_fragments(response([LONG * 2]))[:-1])
    assert len(events_of(watch.messages())) == 1_200
    assert watch.is_inside_revision


@pytest.mark.parametrize("fragment", [False, True])
def test_reply_that_the_proxy_words_waits_for_the_end_of_the_revision(fragment):
    watch, sent = Watch(fragment=fragment), response([LONG])
    sent.watch_id = 0
    watch.from_client(pb.WatchRequest(create={"key": b"k"}).SerializeToString(), 0)
    watch.caught_up()
    refusal = pb.WatchResponse(created=True, canceled=True, cancel_reason="etcdserver: invalid auth token")
    watch.take_response(refusal.SerializeToString())
    raw = sent.SerializeToString()
    piece, rest, _ = cut_response(raw[:5_000_000], len(raw) - 5_000_000)
    *pieces, last = (
        [each.SerializeToString() for each in in_fragments(sent)]
        if fragment
        else [piece, rest + raw[5_000_000:]]
    )
    for each in pieces:
        watch.take_response(each)
    watch.pass_refusal()
    watch.take_response(last)
    *messages, refused = watch.messages()
    assert (events_of(messages), refused) == (list(sent.events), refusal)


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
    assert cut_response(start, 1) == (None, start, None)


def test_cut_at_any_byte_loses_nothing():
    sent = response([[3], [0, 200], [5], [1, 1, 1]])
    raw = sent.SerializeToString()
    for size in range(len(raw)):
        piece, rest, wanted = cut_response(raw[:size], len(raw) - size)
        pieces = [pb.WatchResponse.FromString(each) for each in (piece, rest + raw[size:]) if each]
        assert events_of(pieces) == list(sent.events)
        assert size + (wanted or 0) <= len(raw)
        if piece:
            check_pieces(pieces)
