"""The gateway's conversions agree with protobuf's own, however a reply is split, and work in short steps."""

import base64
import itertools
import json
import random

import pytest
from google.protobuf import json_format

from etcd_retry_proxy._core.rpc import Code, RpcError
from etcd_retry_proxy._gateway import api_pb2 as api
from etcd_retry_proxy._gateway import decoding
from etcd_retry_proxy._gateway.encoding import PIECE_BYTES, Encoder, encode_short
from etcd_retry_proxy._gateway.routes import ROUTES


def fill(message, rng, depth=0):
    for field in message.DESCRIPTOR.fields:
        for _ in range(rng.randrange(4 if field.is_repeated else 2) if depth < 5 else 0):
            target = getattr(message, field.name)
            if field.message_type:
                inner = target.add() if field.is_repeated else target
                inner.SetInParent()
                fill(inner, rng, depth + 1)
            elif field.is_repeated:
                target.append(scalar(field, rng))
            else:
                setattr(message, field.name, scalar(field, rng))
    return message


def scalar(field, rng):
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice((0, 1, 2, 3, 200, PIECE_BYTES + rng.randrange(60_000))))
    choices = {
        field.TYPE_STRING: ("", 'zo\xeb "<&>"\n'),
        field.TYPE_BOOL: (False, True),
        field.TYPE_INT64: (0, 7, -(2**63)),
        field.TYPE_UINT64: (0, 7, 2**64 - 1),
    }
    return rng.choice(choices.get(field.type, (0, 1, 99)))


def decoded(kind, text, max_values=100_000):
    steps = decoding.decode(kind, bytearray(text.encode()), max_values)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return kind.FromString(end.value)


@pytest.mark.parametrize("path", ROUTES)
def test_conversions_agree_with_protobufs_own(path):
    route, rng = ROUTES[path], random.Random(path)
    for _ in range(10):
        request, reply = fill(route.request(), rng), fill(route.reply(), rng)
        text = json_format.MessageToJson(request, preserving_proto_field_name=rng.random() < 0.5)
        assert decoded(route.request, text) == request

        expected = json_format.MessageToDict(reply, preserving_proto_field_name=True)
        wire, pieces, at = reply.SerializeToString(), [], 0
        assert json.loads(encode_short(route.reply, wire)) == expected
        encoder = Encoder(route.reply, len(wire), in_order=rng.random() < 0.5)
        while not at or at < len(wire):
            size = rng.choice((1, 2, 7, 5_000, 100_000))
            pieces += encoder.feed(wire[at : at + size])
            at += size
        encoder.check_finished()
        assert json.loads(b"".join(pieces)) == expected


def test_long_value_is_passed_on_as_it_arrives():
    wire = api.RangeReply(kvs=[{"key": b"k", "value": bytes(3 << 20)}]).SerializeToString()
    pieces = list((encoder := Encoder(api.RangeReply, len(wire), in_order=True)).feed(wire[: 1 << 20]))
    assert sum(map(len, pieces)) > 1 << 20
    assert max(map(len, pieces)) < 6 * PIECE_BYTES
    with pytest.raises(RpcError):
        encoder.check_finished()


def test_later_field_replaces_an_earlier_one():
    first = api.WatchReply(watch_id=1, events=[{"kv": {"value": bytes(2 * PIECE_BYTES)}}])
    wire = first.SerializeToString() + api.WatchReply(watch_id=2).SerializeToString()
    text = b"".join(Encoder(api.WatchReply, len(wire), in_order=False).feed(wire))
    assert (text.count(b"watch_id"), json.loads(text)["watch_id"]) == (1, "2")


@pytest.mark.parametrize("step", [4, 5, 1 << 18])
def test_base64_is_judged_alike_in_steps_of_any_size(monkeypatch, step):
    monkeypatch.setattr(decoding, "_BYTES_PER_STEP", step)
    monkeypatch.setattr(decoding, "_PLAIN_BYTES", step)
    value = b"\xfb\xff" * 5
    plain, for_urls = base64.b64encode(value).decode(), base64.urlsafe_b64encode(value).decode()
    for text in (plain, for_urls, plain.rstrip("="), plain[:5] + "\r\n\r\n" + plain[5:], plain + "\n" * 8):
        assert decoded(api.PutRequest, json.dumps({"key": text})).key == value
    for text in ("YQ==YQ==", "YWJj====", "YQ=", "YWJjY", "+-AA", "YW Jj", "Y\xe9Jj", "YWJjYQ\n\n", "YQ==\n"):
        with pytest.raises(RpcError, match="must be base64"):
            decoded(api.PutRequest, json.dumps({"key": text}))


def test_shortcut_for_plain_base64_takes_nothing_that_the_full_rules_refuse(monkeypatch):
    def key_of(text):
        try:
            return decoded(api.PutRequest, json.dumps({"key": text})).key
        except RpcError:
            return None

    groups = ["".join(group) for group in itertools.product("Q=-+\n", repeat=4)]
    texts = [text for group in groups for text in (group, f"YWJj{group}", f"{group}YQ==")]
    with_shortcut = list(map(key_of, texts))
    monkeypatch.setattr(decoding, "_PLAIN_BYTES", 0)
    assert with_shortcut == list(map(key_of, texts))


@pytest.mark.parametrize(
    "text",
    ['{"a":' * 200 + "1" + "}" * 200, "[" * 200, json.dumps({"a": "\n" * 2_000})],
    ids=lambda text: text[:8],
)
def test_body_that_would_keep_the_parser_long_is_refused_unparsed(text):
    with pytest.raises(RpcError) as raised:
        decoded(api.TxnRequest, text, max_values=100)
    assert raised.value.failure.code is Code.RESOURCE_EXHAUSTED
