"""What `top` counts and shows: finding keys, bounded tables, and text that is safe on a terminal."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from etcd_retry_proxy._calls.meter import Meter
from etcd_retry_proxy._cli.top_view import Traffic, as_json, key_text, render
from etcd_retry_proxy._control import top
from etcd_retry_proxy._core.retry.methods import METHODS
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._core.traffic import keys
from etcd_retry_proxy._core.traffic.tally import MAX_ROWS, Row, Tally, count_events
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support import compare_mod, delete_op, eventually, get_op, put_op
from tests.support.etcd import encode

KEY = b"/registry/pods/default/web"
quick = settings(derandomize=True, deadline=None, max_examples=200)


def amounts(**figures):
    row = Row()
    for name, value in figures.items():
        setattr(row, name, value)
    return row


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("KV/Range", get_op(KEY, prefix=True, limit=500).range),
        ("KV/RangeStream", get_op(KEY).range),
        ("KV/Put", put_op(KEY, bytes(70_000), lease=(1 << 63) - 1).put),
        ("KV/DeleteRange", delete_op(KEY).delete),
        ("KV/Txn", pb.TxnRequest(compare=[compare_mod(KEY, 1 << 40)], success=[put_op("other")])),
        ("KV/Txn", pb.TxnRequest(success=[put_op(KEY), put_op("other")])),
        ("KV/Txn", pb.TxnRequest(failure=[delete_op(KEY)])),
        ("KV/Txn", pb.TxnRequest(success=[pb.Op(txn=pb.TxnRequest(success=[get_op(KEY)]))])),
        ("Watch/Watch", encode(encode(KEY))),
        ("Lock/Lock", b"\x10\x4d" + encode(KEY)),
        ("Election/Resign", encode(encode(KEY, b"other"))),
    ],
)
def test_the_key_of_each_kind_of_request_is_found(method, message):
    assert method in {known.name for known in METHODS.values()}
    assert keys.key_of(method, message if isinstance(message, bytes) else message.SerializeToString()) == KEY


def test_a_login_has_no_key_and_a_long_key_is_cut():
    assert keys.key_of("Auth/Authenticate", encode(b"root", b"password")) == keys.NO_KEY
    assert keys.key_of("KV/Put", encode(b"k" * 100_000)) == b"k" * keys.MAX_KEY_BYTES


@quick
@given(st.binary(max_size=40), st.integers(0, 60), st.sampled_from(["KV/Put", "KV/Txn", "Watch/Watch"]))
def test_a_malformed_message_never_raises(junk, cut, method):
    whole = pb.TxnRequest(compare=[compare_mod(KEY, 9)]).SerializeToString()
    for message in (junk, whole[:cut] + junk, b"\x5a" + junk):
        assert keys.key_of(method, message) in message
        count_events([Tally(2, b"")], message, method, "client")


@pytest.mark.parametrize(
    ("key", "depth", "prefix"),
    [
        (KEY, 2, b"/registry/pods"),
        (b"/registry/pods/", 2, b"/registry/pods"),
        (b"/registry/pods", 2, b"/registry/pods"),
        (KEY, 1, b"/registry"),
        (KEY, 9, KEY),
        (b"service/batman/leader", 2, b"service/batman"),
        (b"/", 1, b"/"),
    ],
)
def test_prefixes(key, depth, prefix):
    assert keys.prefix_of(key, depth) == prefix


def test_each_event_counts_under_its_own_key_and_the_bytes_add_up():
    events = [
        pb.Event(kv=pb.KeyValue(key=b"/a/x/1", value=bytes(1000))),
        pb.Event(type=1, kv=pb.KeyValue(key=b"/b/y/1")),
        pb.Event(kv=pb.KeyValue(key=b"/a/x/2")),
    ]
    response = pb.WatchResponse(header=pb.Header(revision=9), watch_id=3, events=events).SerializeToString()
    everything, only_b = Tally(2, b""), Tally(1, b"/b")
    assert count_events([everything, only_b], response, "Watch/Watch", "me")
    assert {name: row.events for name, row in everything.prefixes.rows.items()} == {b"/a/x": 2, b"/b/y": 1}
    assert everything.prefixes.rows[b"/a/x"].bytes_out > 1000
    assert everything.clients.rows["me"].bytes_out == len(response)
    assert (list(only_b.prefixes.rows), only_b.clients.rows["me"].events) == ([b"/b"], 1)


def test_among_endless_prefixes_the_heavy_ones_stay_and_the_sum_is_exact():
    tally, rng, busy_calls = Tally(1, b""), random.Random(0), 0
    tally.count(b"/huge", "KV/Range", "me", amounts(calls=1, bytes_out=40_000_000))
    for number in range(30_000):
        busy = number > 10_000 and rng.random() < 0.02
        busy_calls += busy
        tally.count(b"/busy" if busy else b"/%d" % number, "KV/Put", "me", amounts(calls=1, bytes_in=100))
        assert len(tally.prefixes.rows) <= MAX_ROWS
    assert tally.prefixes.total().calls == 30_001
    assert tally.prefixes.rows[b"/huge"].bytes_out == 40_000_000
    assert tally.prefixes.rows[b"/busy"].calls == busy_calls


@quick
@given(st.binary(max_size=12) | st.text(max_size=12).map(str.encode))
def test_a_key_is_shown_with_no_control_character(key):
    assert key_text(key).isprintable()


def test_keys_that_differ_look_different():
    tricky = [b"", b"(no key)", b"(other)", b"\n", b"\\n", b"\x9b", "\x9b".encode(), b"\\x9b", "é".encode()]
    shown = {key_text(key) for key in tricky}
    assert len(shown) == len(tricky)
    assert "(other)" not in shown
    assert "é" in shown


@pytest.mark.parametrize("height", [12, 24, 60])
def test_the_table_fits_80_columns_whatever_the_names_and_figures(height):
    traffic = Traffic(2)
    for table in traffic.tables.values():
        for power in range(16):
            large = 999 * 10**power // 100 + 1
            figures = dict.fromkeys(("calls", "errors", "bytes_in", "bytes_out", "events"), large)
            times = dict.fromkeys(("total_seconds", "max_seconds"), min(large / 1e5, 9000))
            table.row("/键" * power * 3 + str(power)).add(amounts(timed_calls=1, **figures, **times))
    lines = render(traffic, traffic, "load", 80, height).plain.splitlines()
    assert len(lines) <= height
    assert {cell_len(line) for line in lines[1:] if line} == {80}


def test_samples_add_up_in_bounded_memory_and_json_keeps_the_rest_as_one_row():
    total = Traffic()
    for second in range(20):
        sample = Traffic(1)
        for number in range(500):
            sample.tables["prefixes"].row(f"/{second}/{number}").add(amounts(calls=1))
        total.add(sample)
    rows = as_json(total, "calls")["prefixes"]
    assert len(rows) <= MAX_ROWS
    assert (rows[-1]["name"], sum(row["calls"] for row in rows)) == ("(other)", 10_000)


async def test_the_proxy_counts_only_while_a_top_reads():
    meter = Meter(lambda _: None)
    samples = top.samples(meter, 2, b"", 0, Timing(top_grace=0.01))
    await anext(samples)
    assert meter.tallies
    await eventually(lambda: not meter.tallies, interval=0.005)
    await anext(samples)
    assert meter.tallies
    await samples.aclose()
    assert not meter.tallies
