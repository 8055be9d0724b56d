"""Which URLs are taken from a member list or from members.json. Nothing here dials."""

import json

import pytest

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.cluster.discovery import discovered
from etcd_retry_proxy._core.cluster.memory import Mark, Memory
from etcd_retry_proxy._core.cluster.report import Roster
from etcd_retry_proxy._members.saved_members import SavedMembers
from etcd_retry_proxy._wire import etcd_pb2 as pb

SEED, REMOTE, REMOTE_PEER = "https://127.0.0.1:2379", "https://192.0.2.2:2379", "https://192.0.2.2:2380"

# Released proxies have written this. Add new samples beside it; never change it.
FORMAT_1 = """\
{
  "format": 1,
  "cluster_id": "cdf818194e3a8c32",
  "seeds": [
    "https://127.0.0.1:2379"
  ],
  "endpoints": [
    "https://192.0.2.2:2379",
    "https://[2001:db8::3]:2379"
  ]
}
"""
WITH_HISTORY = json.loads(FORMAT_1) | {
    "history": {
        "revision": 64,
        "term": 3,
        "members": ["a", "b"],
        "voters": ["a"],
        "marks": {"left": {"f": ["0"], "cdf818194e3a8c32": ["c", "d"]}, "empty": {"e": ["0"]}},
        "provisional": False,
    }
}
SAVED = [parse_endpoint(REMOTE), parse_endpoint("https://[2001:db8::3]:2379")]


def found(client_urls, *, peer=REMOTE_PEER, seed=SEED, listeners=()):
    members = [pb.Member(peer_urls=[peer], client_urls=client_urls), pb.Member(peer_urls=[REMOTE_PEER])]
    return [str(url) for url in discovered(members, [parse_endpoint(seed)], listeners)]


def load(folder, text, seed=SEED):
    (folder / "members.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    problems = []
    return SavedMembers(folder, [parse_endpoint(seed)], problems.append), problems


@pytest.mark.parametrize(
    "ignored",
    [
        "https://127.0.0.1:2479",
        "https://localhost:2379",
        "https://[::1]:2379",
        "https://0.0.0.0:2379",
        "https://[::]:2379",
        "http://192.0.2.2:2378",
        "unix:///run/etcd.sock",
        "unixs://etcd:2379",
        "not a url",
        "HTTPS://192.0.2.2:2379/",
    ],
)
def test_unsafe_or_repeated_url_is_ignored_and_the_members_other_url_is_kept(ignored):
    assert found([ignored, REMOTE]) == [REMOTE]


def test_loopback_url_counts_only_if_the_peers_and_a_seed_are_on_loopback_too():
    url, peer = "https://127.0.0.1:2479", "https://127.0.0.1:2480"
    assert found([url, SEED], peer=peer) == [url, SEED]
    assert found([url], peer=peer, seed=REMOTE) == []


def test_plaintext_url_is_used_when_the_seeds_are_plaintext():
    assert found(["http://192.0.2.2:2379"], seed="http://127.0.0.1:2379") == ["http://192.0.2.2:2379"]


def test_member_that_advertises_the_proxy_does_not_make_it_call_itself():
    assert found([REMOTE], listeners=[parse_endpoint(REMOTE)]) == []
    here = {"peer": "http://127.0.0.1:2380", "seed": "http://127.0.0.1:2379"}
    assert found(["http://localhost:23790"], **here) == ["http://localhost:23790"]
    assert found(["http://localhost:23790"], **here, listeners=[parse_endpoint("127.0.0.1:23790")]) == []


@pytest.mark.parametrize(
    "text",
    [FORMAT_1, FORMAT_1.replace("\n", "\r\n"), json.dumps(json.loads(FORMAT_1) | {"later": 1})],
    ids=["as written", "CRLF", "unknown field"],
)
def test_format_1_is_read(tmp_path, text):
    saved, problems = load(tmp_path, text)
    assert (saved.memory, saved.endpoints, problems) == (Memory(0xCDF818194E3A8C32), SAVED, [])


async def test_format_1_is_written(tmp_path):
    folder, problems = tmp_path / "new", []
    await SavedMembers(folder, [parse_endpoint(SEED)], problems.append).save(
        Memory(0xCDF818194E3A8C32), SAVED
    )
    assert ({file.name: file.read_text() for file in folder.iterdir()}, problems) == (
        {"members.json": FORMAT_1},
        [],
    )


async def test_history_is_read_and_written(tmp_path):
    ours = 0xCDF818194E3A8C32
    roster, left = Roster(frozenset((0xA, 0xB)), frozenset((0xA,))), {(0xF, 0), (ours, 0xC), (ours, 0xD)}
    saved, problems = load(tmp_path, json.dumps(WITH_HISTORY))
    assert (saved.memory, problems) == (
        Memory(ours, roster, 64, 3, {Mark.LEFT: left, Mark.EMPTY: {(0xE, 0)}}),
        [],
    )
    await SavedMembers(tmp_path / "new", [parse_endpoint(SEED)], problems.append).save(saved.memory, SAVED)
    assert json.loads((tmp_path / "new" / "members.json").read_text()) == WITH_HISTORY


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(WITH_HISTORY).replace('["c", "d"]', "7"),
        "",
        FORMAT_1[:60],
        b"\xff\0\xfe",
        "[]",
        FORMAT_1.replace('"format": 1', '"format": 2'),
        FORMAT_1.replace("cdf8", "xyz"),
        FORMAT_1.replace("192.0.2.2:2379", "192.0.2.2:port"),
        FORMAT_1.replace("127.0.0.1", "192.0.2.9"),
    ],
    ids=[
        "bad history",
        "empty",
        "cut short",
        "binary",
        "no object",
        "later format",
        "bad ID",
        "bad URL",
        "other seeds",
    ],
)
def test_unusable_file_is_reported_and_ignored(tmp_path, text):
    saved, (problem,) = load(tmp_path, text)
    assert (saved.memory, saved.endpoints) == (None, [])
    assert str(tmp_path / "members.json") in problem.detail


def test_saved_plaintext_url_is_ignored_when_the_seeds_use_tls(tmp_path):
    saved, _ = load(tmp_path, FORMAT_1.replace("https://192", "http://192"))
    assert saved.endpoints == SAVED[1:]


async def test_folder_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "file").touch()
    problems = []
    await SavedMembers(tmp_path / "file", [parse_endpoint(SEED)], problems.append).save(Memory(1), SAVED)
    assert problems[-1].what == "cannot save the member list"
