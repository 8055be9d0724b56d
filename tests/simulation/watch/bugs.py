"""Mistakes that a proxy could make with a watch. Each must be caught, or the checks are too weak to trust.

A bug is planted around `WatchState`: in the messages that enter and leave it, or in what it is told.
"""

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.streams.progress import Progress
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch.guarantees import DUPLICATE_ID
from tests.simulation.watch.simulation import PROGRESS, Simulation

EVERY_RELEASE, NO_RELEASE = ((0,),), ((99,),)
PLANTED = []


class Bug(Simulation):
    breaks = ""
    """The guarantee that it must be seen to break."""
    replaces = ()
    """Arguments for `setattr`."""

    def __init_subclass__(cls):
        PLANTED.append(cls)

    def __init__(self, seed):
        super().__init__(seed)
        self.latest = {}
        """By the client's watch ID, its latest `created` or events."""

    def attach(self):
        if not self.stream:
            super().attach()
            queue = self.state.to_member
            for at, (watch_id, watch) in enumerate(list(self.client.watches.items())):
                request = pb.WatchRequest.FromString(queue[at])
                self.resume(request.create, watch, self.latest[watch_id])
                queue[at] = request.SerializeToString()

    def to_client(self, response):
        self.alter(response)
        if response.created or response.events:
            self.latest[response.watch_id] = response
        super().to_client(response)

    def resume(self, create, watch, latest):
        """May change the request that resumes a watch."""

    def alter(self, response):
        """May change a response on its way to the client."""


# Resuming


class ResumeFromTheHeadersRevision(Bug):
    breaks = "Reliable"

    def resume(self, create, watch, latest):
        if latest.events:
            create.start_revision = max(create.start_revision, latest.header.revision + 1)


class ResumeFromNow(Bug):
    breaks = "Reliable"

    def resume(self, create, watch, latest):
        create.start_revision = 0


class ResumeOnePastTheLastRevision(Bug):
    breaks = "Live"

    def resume(self, create, watch, latest):
        create.start_revision += create.start_revision > watch.start


class TakeCreatedForProgress(Bug):
    breaks = "Resumable"

    def resume(self, create, watch, latest):
        if latest.created:
            create.start_revision = max(create.start_revision, latest.header.revision + 1)


class RepeatTheLastRevision(Bug):
    breaks = "Unique"

    def resume(self, create, watch, latest):
        if latest.events:
            self.to_client(latest)


class SendASecondCreated(Bug):
    breaks = "Replies"

    def resume(self, create, watch, latest):
        if latest.created:
            self.to_client(latest)


class LoseTheFilters(Bug):
    breaks = "Filter"

    def resume(self, create, watch, latest):
        del create.filters[:]


class LosePrevKv(Bug):
    breaks = "PrevKV"

    def resume(self, create, watch, latest):
        create.prev_kv = False


# Events


class PassAFragmentOnAtOnce(Bug):
    breaks = "Atomic"

    def to_client(self, response):
        super().to_client(response)
        self.client.paused()


class KeepFragmentsOverAFailover(Bug):
    breaks = "Unique"
    kept = ()

    def fail_inside_a_response(self):
        if self.stream and self.stream.wire and self.stream.wire[0].fragment:
            self.kept = self.stream.wire[0].events
        super().fail_inside_a_response()

    def alter(self, response):
        if self.kept and response.events and response.events[0] == self.kept[0]:
            response.events.extend(self.kept)


class JoinFragmentsBackwards(Bug):
    breaks = "Ordered"

    def alter(self, response):
        response.events.reverse()


class RebuildEventsWithoutTheirCreation(Bug):
    breaks = "IsCreate"

    def alter(self, response):
        for event in response.events:
            event.kv.create_revision = 0


class KeepTheMembersRevisionInACatchUp(Bug):
    breaks = "Cut"

    def alter(self, response):
        if response.events:
            response.header.revision = self.member.revision


# Progress


class PassALaggingMembersProgress(Bug):
    breaks = "Bookmarkable"

    def from_member(self, response):
        watcher = self.stream.watchers.get(response.watch_id)
        if watcher and not (response.events or response.created or response.canceled):
            for watch_id, watch in self.client.watches.items():
                had = max(watch.last_event, watch.bookmark)
                if watch.request.progress_notify and had > response.header.revision:
                    self.to_client(pb.WatchResponse(header=response.header, watch_id=watch_id))
        super().from_member(response)


class BelieveProgressThatOvertookCreated(Bug):
    breaks = "Reliable"

    def attach(self):
        if not self.stream:
            super().attach()
            self.state.to_member.insert(1, PROGRESS.SerializeToString())

    def from_member(self, response):
        if response.watch_id == -1 and not response.created and self.client.progress_asked_at:
            self.to_client(response)
        else:
            super().from_member(response)


class BelieveProgressMadeBeforeAWatch(Bug):
    breaks = "Reliable"
    replaces = ((Progress, "watch_created", lambda *_: None),)


class ResumeFromAnOldReleasesProgress(Bug):
    breaks = "Reliable"
    replaces = ((versions, "SOUND_PROGRESS", EVERY_RELEASE),)


class ReportProgressBelowASeenWrite(Bug):
    breaks = "Fresh"

    def ask_progress(self):
        if self.state.accepting:
            self.client.asked(PROGRESS, self.store.revision)
            self.state.from_client(PROGRESS.SerializeToString(), 0)


class PassTheProxysOwnProgress(Bug):
    breaks = "Replies"

    def tick(self):
        self.state.from_client(PROGRESS.SerializeToString(), self.store.revision)


class ForgetAProgressRequest(Bug):
    breaks = "Live"
    replaces = ((Progress, "upstream_lost", Progress.drop_requests),)


class LetQuietWatchesFallBehind(Bug):
    breaks = "Live"

    def tick(self):
        self.state.tick(0)


class StartFromNowOnALaggingMember(Bug):
    breaks = "Fresh"

    def quorum_read(self):
        if self.state.awaits_quorum_read:
            self.state.caught_up(0)


# Compaction


class SkipACompaction(Bug):
    breaks = "Reliable"

    def resume(self, create, watch, latest):
        create.start_revision = max(create.start_revision, self.member.compacted)


class GiveUpAtTheEdgeOfACompaction(Bug):
    breaks = "Compaction"
    replaces = ((versions, "KEEPS_DELETE_AT_COMPACTION", NO_RELEASE),)


class TrustAnOldReleaseAtThatEdge(Bug):
    breaks = "Reliable"
    replaces = ((versions, "KEEPS_DELETE_AT_COMPACTION", EVERY_RELEASE),)


class LeaveACompactedWatchOnTheMember(Bug):
    breaks = "Live"

    def from_member(self, response):
        queue = self.state.to_member
        before = len(queue)
        super().from_member(response)
        if response.compact_revision and len(queue) > before:
            del queue[before]


# Requests


class LoseARequestInAFailover(Bug):
    breaks = "Replies"
    lost = False

    def fail(self):
        super().fail()
        self.lost = self.client.awaited is not None

    def to_client(self, response):
        if not (self.lost and response.created):
            super().to_client(response)


class AllowADuplicateId(Bug):
    breaks = "Replies"

    def alter(self, response):
        if response.cancel_reason == DUPLICATE_ID:
            response.watch_id = self.client.awaited.create.watch_id
            response.canceled, response.cancel_reason = False, ""
