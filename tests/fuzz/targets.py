"""What the fuzzer runs. Any bytes are a valid input, and an exception is a finding.

Random bytes would seldom get past a frame's header, so an input is read as a script. Each step sends a frame,
which is well-formed or made of the input's own bytes, or makes our side do something.
"""

import contextlib
import gzip
import io

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.header import header_of
from etcd_retry_proxy._core.retry import methods, receipts
from etcd_retry_proxy._core.rpc import Code, Failure
from etcd_retry_proxy._core.streams.cutting import cut_response
from tests.transport import wire
from tests.transport.bare import ECHO, HOLD, STREAM, ClientEnd, ServerEnd

_SIZES = (0, 1, 5, 100, 16_379, 16_384, 33_000, 70_000, 300_000, 5 << 20, 2**31 - 1, 2**32 - 1)
_NAMES = (
    *(b"grpc-timeout", b"grpc-status", b"grpc-message", b"grpc-encoding", b"x-bin", b"token", b"te"),
    *(b"content-type", b"content-length", b"connection", b":path", b":method", b":status"),
)
_REQUESTS = [
    *(wire.block(wire.request(path)) for path in (ECHO, HOLD, STREAM)),
    *(wire.block(wire.request(path, ("grpc-encoding", "gzip"))) for path in (ECHO, STREAM)),
    wire.block(wire.request(ECHO)[:4]),
    b"",
]
_REPLIES = [
    *map(wire.block, (wire.RESPONSE, wire.OK, wire.RESPONSE + wire.OK, (("grpc-status", "14"),))),
    b"",
]
_GZIPPED = wire.message(gzip.compress(b"message", mtime=0), compressed=True)
_FAILURE = Failure(Code.UNAVAILABLE, "broken")
_HEADERS, _RST_STREAM, _GOAWAY = 1, 3, 7


class _Script:
    def __init__(self, data):
        self._input, self._size = io.BytesIO(data), len(data)

    @property
    def over(self):
        return self._input.tell() >= self._size

    def byte(self):
        return int.from_bytes(self._input.read(1))

    def text(self):
        return self._input.read(self.byte() % 64)

    def pick(self, choices):
        return choices[self.byte() % len(choices)]

    def frames(self, blocks):
        stream = self.pick((1, 3, 5, 7, 9, 11, 0, 2))
        match self.byte() % 10:
            case 0:
                return self.text()
            case 1:
                return wire.frame(self.byte() % 11, self.byte(), stream, self.text())
            case 2:
                return wire.frame(_HEADERS, 4 | self.byte() & 1, stream, self.pick(blocks))
            case 3:
                return wire.frame(_HEADERS, self.byte(), stream, self.pick(blocks) + self.text())
            case 4:
                name, value = self.pick(_NAMES), self.text()
                field = b"\0%c%b%c%b" % (len(name), name, len(value), value)
                return wire.frame(_HEADERS, 4 | self.byte() & 1, stream, self.pick(blocks) + field)
            case 5:
                message = self.pick((wire.message(self.text()), _GZIPPED))
                return wire.data(stream, message, end=self.byte() & 1)
            case 6:
                return wire.data(stream, b"\0" + self.pick(_SIZES).to_bytes(4))
            case 7:
                return wire.data(stream, b"\1" * self.pick(_SIZES[:6])) * (1 + self.byte() % 4)
            case 8:
                return wire.frame(8, 0, stream, self.pick(_SIZES).to_bytes(4))
            case _:
                setting = (self.byte() % 8).to_bytes(2) + self.pick(_SIZES).to_bytes(4)
                return self.pick(
                    (wire.frame(4, 0, 0, setting), wire.reset(stream, self.byte() % 9), wire.goaway(stream))
                )

    def payload(self):
        return bytes(self.pick(_SIZES[:9]))


def _frames_in(data):
    """(type, stream, payload) of each whole frame."""
    at = 0
    while at + 9 <= len(data) and (stop := at + 9 + int.from_bytes(data[at : at + 3])) <= len(data):
        yield data[at + 3], int.from_bytes(data[at + 5 : at + 9]) & wire.LARGEST_ID, data[at + 9 : stop]
        at = stop


def _play(end, script, blocks, act):
    """Returns all that the peer sent, and all that we sent."""
    received, sent = [], []
    while not script.over:
        match script.byte() % 8:
            case 0:
                sent.append(end.output())
                end.now += script.pick((0, 0.01, 1))
            case 1:
                act()
            case step:
                received.append(data := script.frames(blocks))
                cut = script.byte() if step == 2 else len(data)
                end.receive(data[:cut])
                end.receive(data[cut:])
    sent = b"".join([*sent, end.output()]).removeprefix(wire.PREFACE)
    assert sum(9 + len(payload) for _, _, payload in _frames_in(sent)) == len(sent)
    return b"".join(received), sent


def listener(data):
    """A client is never told that a call was not processed once the service has seen it."""
    end, script, in_parts = ServerEnd(), _Script(data), set()

    def act():
        if not end.parties:
            return
        party = script.pick(end.parties)
        match script.byte() % 8:
            case 0:
                party.flow.reply(script.payload())
            case 1:
                party.flow.send(script.payload())
            case 2:
                party.flow.end(script.pick((None, _FAILURE)))
            case 3:
                party.flow.pause()
            case 4 | 5:
                party.flow.resume()
            case 6:
                in_parts.add(party.number)
                party.flow.reply_in_parts(len(script.payload()), b"")
            case 7:
                end.connection.stop_accepting()
                end.pass_time(script.byte() / 100)

    end.receive(wire.PREFACE + wire.settings())
    _, sent = _play(end, script, _REQUESTS, act)
    served = {party.number for party in end.parties}
    for kind, stream, payload in _frames_in(sent):
        if kind == _GOAWAY:
            assert int.from_bytes(payload[:4]) >= max(served, default=0)
        elif kind == _RST_STREAM and payload[3] == 7:
            assert stream not in served - in_parts
    end.close()


def link(data):
    """A request that left is called never sent only if the member said so."""
    end, script = ClientEnd(), _Script(data)

    def act():
        party = script.pick(end.parties)
        match script.byte() % 8:
            case 0 if not party.ended:
                party.flow.cancel()
                party.ended = True
            case 1:
                party.flow.send(script.payload())
            case 2:
                party.flow.half_close()
            case 3 if party is stream or party.heard:
                party.flow.pause()
            case 4 | 5:
                party.flow.resume()
            case 6 if not end.connection.going_away:
                end.open(script.payload())

    end.receive(wire.settings())
    end.open(b"write")
    end.open(b"read", takes_parts=True)
    stream = end.open()
    stream.flow.cut_with(cut_response)
    first = end.output().removeprefix(wire.PREFACE)
    received, sent = _play(end, script, _REPLIES, act)
    end.close()
    left = {number for kind, number, _ in _frames_in(first + sent) if kind == _HEADERS}
    for number, *event in end.events:
        if event[0] == "end" and event[1] is not None and event[1].never_sent and number in left:
            assert any(
                kind == _GOAWAY and int.from_bytes(payload[:4]) & wire.LARGEST_ID < number
                for kind, _, payload in _frames_in(received)
            )


def messages(data):
    """A client's request may be any bytes. A member's reply that is not protobuf fails its call."""
    with contextlib.suppress(DecodeError):
        header_of(data)
    piece, rest, _ = cut_response(data, 1)
    assert rest == data if piece is None else len(rest) < len(data)
    for method in receipts.COVERED:
        method.plan_for(data)
        receipts.as_write(method, data, b"/p/")
    methods.RANGE.plan_for(data)


_TARGETS = (listener, link, listener, link, messages)


def run(data):
    _TARGETS[int.from_bytes(data[:1]) % len(_TARGETS)](data[1:])
