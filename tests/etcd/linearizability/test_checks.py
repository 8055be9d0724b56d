"""The checks themselves can fail, and do not cry wolf."""

import json

import pytest

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.linearizability.footprint import Footprint, growth
from tests.etcd.linearizability.history import check
from tests.etcd.linearizability.locks import Hold, wrong_holds

A = {"Value": "a", "Created": 2, "Modified": 2, "Count": 1}
B = {"Value": "b", "Created": 2, "Modified": 3, "Count": 2}
LOG = [{"Key": "k", "Value": "a", "Revision": 2}, {"Key": "k", "Value": "b", "Revision": 3}]


def put(value, **fields):
    return {"Kind": "put", "Value": value, "Applied": True, **fields}


def get(before, revision, **fields):
    return {"Kind": "get", "Before": before, "Revision": revision, **fields}


async def violations(tmp_path, ops, watch=LOG, timeout="60s"):
    """`ops` follow a put of "a", one after another unless they say otherwise."""
    ops = [
        {"Key": "k", "Outcome": "answered", "Call": 10 * turn, "Return": 10 * turn + 5, **op}
        for turn, op in enumerate([put("a", Revision=2), *ops])
    ]
    file = tmp_path / "history.json"
    file.write_text(json.dumps({"Ops": ops, "Log": LOG, "Watches": {"proxy": watch}}))
    return "\n".join((await check(file, timeout))[0])


@pytest.mark.parametrize(
    "ops",
    [
        pytest.param([put("b", Guard=2, Before=A, Revision=3), get(B, 3)], id="update"),
        pytest.param([put("b", Outcome="unknown"), get(A, 2), get(B, 3)], id="unknown put applies late"),
        pytest.param([put("c", Outcome="unknown"), get(A, 2)], id="unknown put never applies"),
        pytest.param([{"Kind": "delete", "Outcome": "unknown"}, get(A, 2), get({}, 3)], id="late delete"),
    ],
)
async def test_right_history_passes(tmp_path, ops):
    assert await violations(tmp_path, ops) == ""


@pytest.mark.parametrize(
    "ops",
    [
        pytest.param([put("b", Before=A, Revision=3), get(A, 3)], id="stale read"),
        pytest.param([put("b", Guard=2, Applied=False, Before=B, Revision=3)], id="conflict with itself"),
        pytest.param([put("b", Guard=1, Before=A, Revision=3)], id="false guard passes"),
        pytest.param([put("b", Outcome="refused"), get(B, 3)], id="refused put applies"),
        pytest.param([put("b", Outcome="unknown"), get(B | {"Modified": 4, "Count": 3}, 4)], id="put twice"),
        pytest.param([get({}, 3)], id="key vanishes"),
    ],
)
async def test_wrong_history_fails(tmp_path, ops):
    assert "not linearizable" in await violations(tmp_path, ops)


async def test_revision_that_goes_back_across_keys_fails(tmp_path):
    assert "went back" in await violations(tmp_path, [get({}, 1, Key="other")])


@pytest.mark.parametrize("watch", [LOG[:1], LOG[1:], [LOG[0], *LOG]], ids=["stops", "skips", "repeats"])
async def test_watch_that_differs_from_the_log_fails(tmp_path, watch):
    assert "a watch differs" in await violations(tmp_path, [], watch)


async def test_check_that_runs_out_of_time_fails(tmp_path):
    # To refute the last read, Porcupine must try every subset of the others.
    reads = [get(A, 2, Call=10, Return=20)] * 50
    assert "no verdict" in await violations(tmp_path, [*reads, get(B, 3)], timeout="50ms")


def test_leak_counts_as_growth_but_warming_up_and_bursts_do_not():
    flat = [Footprint(min(50 + 5 * n, 70), 30 + 20 * (n % 4 == 3), 25 + n % 2) for n in range(30)]
    assert growth(flat) == []
    for name in Footprint._fields:
        leaking = [sample._replace(**{name: getattr(sample, name) + n / 2}) for n, sample in enumerate(flat)]
        assert [text.split()[0] for text in growth(leaking)] == [name]


@pytest.mark.parametrize(
    ("key", "first", "last", "is_wrong"),
    [(b"a", 2, 4, False), (b"b", 5, 9, False), (b"b", 4, 9, True), (b"a", 2, 5, True), (b"a", 6, 6, True)],
)
def test_a_lock_is_held_only_by_the_key_that_stands_first(key, first, last, is_wrong):
    def event(key, revision, version):
        kv = pb.KeyValue(key=key, mod_revision=revision, version=version)
        return pb.Event(type=pb.Event.PUT if version else pb.Event.DELETE, kv=kv)

    log = [event(b"a", 2, 1), event(b"b", 3, 1), event(b"a", 4, 2), event(b"a", 5, 0), event(b"a", 6, 1)]
    assert bool(wrong_holds([Hold("", key, first, last)], log)) == is_wrong
