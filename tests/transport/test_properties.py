"""Seeded properties of the native transport, with no socket. `h2` is an independent peer."""

import random
from collections import defaultdict

import h2.config
import h2.connection
import h2.events
import pytest
from h2.settings import SettingCodes

from tests.transport import wire
from tests.transport.bare import ECHO, HOLD, STREAM, ClientEnd, ServerEnd

SEEDS = range(25)
SIZES = (0, 1, 4, 5, 300, 16_379, 16_380, 32_768, 70_000, 200_000)


def pieces(rng, data):
    at = 0
    while at < len(data):
        size = rng.choice((1, 2, 8, 9, 10, 100, 16_393, 50_000))
        yield data[at : at + size]
        at += size


# Any split of the same bytes


def in_frames(rng, stream, body):
    for piece in pieces(rng, body):
        for at in range(0, len(piece), 16_000):
            part, padding = piece[at : at + 16_000], rng.choice((0, 0, 7))
            yield wire.frame(0, 8, stream, b"\7" + part + bytes(7)) if padding else wire.data(stream, part)


def in_continuations(rng, stream, fields, *, end=False):
    block = wire.block(fields)
    cut = rng.randrange(len(block))
    return wire.frame(1, end, stream, block[:cut]) + wire.frame(9, 4, stream, block[cut:])


def interleaved(rng, streams, *, in_order):
    """The frames of several streams and some of the connection's, perhaps with one byte changed."""
    frames = [each.pop(0) for each in streams] if in_order else []
    streams.append([wire.ping(), wire.window_update(0, 5), wire.frame(0x55, 0, 0, b"?"), wire.settings()])
    while streams := [each for each in streams if each]:
        frames.append(rng.choice(streams).pop(0))
    data = bytearray(b"".join(frames))
    if rng.random() < 0.4:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def some_messages(rng, count):
    return b"".join(wire.message(rng.randbytes(rng.choice((0, 1, 300, 9000)))) for _ in range(count))


def outcome(end, parts):
    for part in parts:
        end.receive(part)
    result = end.output(), end.connection.closed_because, list(end.events)
    end.close()
    return result


@pytest.mark.parametrize("seed", SEEDS)
def test_listener_makes_the_same_of_any_split(seed):
    rng = random.Random(seed)
    streams = [
        [
            in_continuations(rng, stream, wire.request(path, ("grpc-timeout", "5S"))),
            *in_frames(rng, stream, some_messages(rng, 3 if path == STREAM else 1)),
            rng.choice((wire.data(stream, b"", end=True), wire.reset(stream, 8))),
        ]
        for stream, path in zip((1, 3, 5, 7), (ECHO, STREAM, HOLD, ECHO), strict=True)
    ]
    data = wire.PREFACE + wire.settings() + interleaved(rng, streams, in_order=True)
    whole = outcome(ServerEnd(), [data])
    assert whole[1] or whole[2]
    assert outcome(ServerEnd(), (data[at : at + 1] for at in range(len(data)))) == whole
    for _ in range(10):
        assert outcome(ServerEnd(), pieces(rng, data)) == whole


@pytest.mark.parametrize("seed", SEEDS)
def test_link_makes_the_same_of_any_split(seed):
    def with_calls():
        end = ClientEnd()
        for request in (b"1", None, b"5"):
            end.open(request)
        end.output()
        return end

    rng = random.Random(seed)
    streams = [
        [
            in_continuations(rng, stream, wire.RESPONSE),
            *in_frames(rng, stream, some_messages(rng, count)),
            rng.choice((in_continuations(rng, stream, wire.OK, end=True), wire.reset(stream, 2))),
        ]
        for stream, count in ((1, 1), (3, 4), (5, 1))
    ]
    data = wire.settings() + interleaved(rng, streams, in_order=False)
    whole = outcome(with_calls(), [data])
    assert whole[2]
    assert outcome(with_calls(), (data[at : at + 1] for at in range(len(data)))) == whole
    for _ in range(10):
        assert outcome(with_calls(), pieces(rng, data)) == whole


# `h2` as the peer


class Conversation:
    """Two-way streams between one of our ends and `h2`, which raises if we break a rule or a window."""

    def __init__(self, rng, ours):
        self.rng, self.ours = rng, ours
        self.we_serve = isinstance(ours, ServerEnd)
        self.peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=self.we_serve))
        self.peer.initiate_connection()
        self.parties = {}
        self.we_sent, self.peer_got = defaultdict(bytes), defaultdict(bytes)
        self.peer_sent, self.peer_queue = defaultdict(list), defaultdict(bytes)
        self.unacknowledged, self.peer_saw_end = defaultdict(int), set()
        self.exchange()

    def exchange(self):
        """Until neither has more to say. Then both must hold the same view."""
        while True:
            theirs = self.peer.data_to_send()
            for piece in pieces(self.rng, theirs):
                self.ours.receive(piece)
            ours = self.ours.output()
            for event in self.peer.receive_data(ours):
                match event:
                    case h2.events.RequestReceived():
                        self.peer.send_headers(event.stream_id, wire.RESPONSE)
                    case h2.events.DataReceived():
                        self.peer_got[event.stream_id] += event.data
                        self.unacknowledged[event.stream_id] += event.flow_controlled_length
                    case h2.events.StreamEnded():
                        self.peer_saw_end.add(event.stream_id)
                    case h2.events.ConnectionTerminated():
                        pytest.fail(f"{event}")
            if not theirs and not ours:
                break
        connection = self.ours.connection
        open_ = {number: stream for number, stream in self.peer.streams.items() if not stream.closed}
        assert set(connection.streams) == set(open_)
        assert connection.send_window == self.peer.inbound_flow_control_window
        for number, stream in open_.items():
            assert connection.streams[number].send_window == stream.inbound_flow_control_window
            assert connection.streams[number].receive_window == stream.outbound_flow_control_window

    def open(self):
        if self.we_serve:
            self.peer.send_headers(self.peer.get_next_available_stream_id(), wire.request(STREAM))
        else:
            self.ours.open()
        self.exchange()
        party = self.ours.parties[-1]
        self.parties[party.number] = party

    def peer_sends(self, number):
        while size := min(len(self.peer_queue[number]), self.peer.local_flow_control_window(number), 16_384):
            self.peer.send_data(number, self.peer_queue[number][:size])
            self.peer_queue[number] = self.peer_queue[number][size:]

    def peer_reads(self, number):
        if size := self.unacknowledged.pop(number, 0):
            self.peer.increment_flow_control_window(size)
            if number in self.parties:
                self.peer.increment_flow_control_window(size, number)

    def step(self):
        rng = self.rng
        if not self.parties or rng.random() < 0.05:
            self.open()
        number = rng.choice(list(self.parties))
        flow, message = self.parties[number].flow, rng.randbytes(rng.choice(SIZES))
        match rng.randrange(12):
            case 0 | 1:
                flow.send(message)
                self.we_sent[number] += wire.message(message)
            case 2 | 3:
                self.peer_sent[number].append(message)
                self.peer_queue[number] += wire.message(message)
            case 4:
                flow.pause()
            case 5:
                flow.resume()
            case 6 | 7:
                self.peer_reads(number)
            case 8:
                values = {
                    SettingCodes.INITIAL_WINDOW_SIZE: (1000, 65_535, 1 << 20),
                    SettingCodes.HEADER_TABLE_SIZE: (0, 4096),
                }
                setting = rng.choice(list(values))
                self.peer.update_settings({setting: rng.choice(values[setting])})
            case 9 if rng.random() < 0.2:
                self.peer.reset_stream(number, 8)
                party = self.parties.pop(number)
                self.exchange()
                assert party.ended
                self.peer_reads(number)
                return
        self.peer_sends(number)
        self.exchange()

    def finish(self):
        """All that each side sent must arrive, however the windows stood."""
        for _ in range(5000):
            if not any(self.peer_queue[n] or self.peer_got[n] != self.we_sent[n] for n in self.parties):
                break
            for number, party in self.parties.items():
                party.flow.resume()
                self.peer_reads(number)
                self.peer_sends(number)
            self.exchange()
        for number, party in self.parties.items():
            party.flow.resume()
            if self.we_serve:
                self.peer.end_stream(number)
                self.exchange()
                party.flow.end(None)
            else:
                party.flow.half_close()
                self.exchange()
                self.peer.send_headers(number, wire.OK, end_stream=True)
            self.exchange()
            assert self.peer_got[number] == self.we_sent[number]
            assert [event[1] for event in party.heard if event[0] == "message"] == self.peer_sent[number]
            assert party.heard[-1] == (("half-close",) if self.we_serve else ("end", None))
            assert number in self.peer_saw_end
        assert not self.ours.connection.streams
        self.ours.close()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("end", [ServerEnd, ClientEnd])
def test_h2_agrees_on_frames_windows_and_states(end, seed):
    conversation = Conversation(random.Random(seed), end())
    for _ in range(120):
        conversation.step()
    conversation.finish()
