"""A watcher has a part of a long revision when its member freezes. The model sends none, so the test does."""

import asyncio

import pytest

from etcd_retry_proxy._core.retry.methods import WATCH
from etcd_retry_proxy._core.rpc import Caller, Code
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.play import Play
from tests.simulation.story import STEPS, Story


class Watcher:
    writable, events, ending = True, 0, None

    def send(self, message):
        self.events += len(pb.WatchResponse.FromString(message).events)

    def end(self, failure):
        self.ending = self.ending or failure.code

    def pause(self):
        pass

    resume = pause


@pytest.mark.parametrize(
    ("seconds", "outcome"), [(2, (5, None)), (8, (5, None)), (20, (3, Code.UNAVAILABLE))]
)
async def test_watch_stays_inside_a_revision_until_its_member_has_long_been_silent(
    monkeypatch, seconds, outcome
):
    outcomes = []

    async def freeze_inside_a_revision(play):
        watcher = Watcher()
        stream = play.client().sidecar.stream(WATCH.path, Caller(), watcher, lambda: None)
        stream.send(
            pb.WatchRequest(create={"key": b"z", "range_end": b"zz", "fragment": True}).SerializeToString()
        )
        await asyncio.sleep(0.2)
        await STEPS["put"](play)
        await asyncio.sleep(0.05)
        calls = (call for link in play.network.links for call in link.calls)
        (upstream,) = (call for call in calls if call.method == "Watch" and not call.ended)
        member = upstream.member
        response = pb.WatchResponse(
            header={"cluster_id": member.etcd.id, "revision": member.revision},
            events=[{"kv": {"key": b"z1", "mod_revision": member.revision, "value": bytes(1_500_000)}}],
            fragment=True,
        )
        for _ in range(4):
            upstream.reply(response.SerializeToString())
        await asyncio.sleep(0.03)
        await STEPS["freeze"](play, str(member), seconds)
        response.fragment = False
        upstream.reply(response.SerializeToString())
        await asyncio.sleep(seconds + 1)
        outcomes.append((watcher.events, watcher.ending))
        stream.cancel()

    monkeypatch.setitem(STEPS, "test", freeze_inside_a_revision)
    story = Story.parse("seed 1\ncluster 3\nproxy\nlead m2\nwait 1\ntraffic 0.01 read-only\ntest")
    assert await asyncio.to_thread(lambda: Play(story).run().violations) == []
    assert outcomes == [outcome]
