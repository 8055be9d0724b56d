"""A client that holds a watch stream to etcd's promises, knowing the true history.

The nine guarantees go by the names in etcd's tests/robustness/validate/watch.go. The others are:

Replies     each create and cancel gets one reply, with the ID that etcd would give it
Fresh       "from now" and progress are never older than what the client had seen when it asked
Compaction  a watch is cancelled only if revisions that it needs are gone
Cut         after a failover, a response holds one revision and names it, as if the watch had kept up
Live        once the faults end, everything arrives
"""

from collections import Counter
from dataclasses import dataclass, field

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch.model import EMPTY_RANGE, wanted

DUPLICATE_ID = "mvcc: duplicate watch ID provided on the WatchStream"


class Violation(AssertionError):
    def __init__(self, guarantee):
        super().__init__(guarantee)
        self.guarantee = guarantee


def require(holds, guarantee):
    if not holds:
        raise Violation(guarantee)


def name_of(event):
    return event.kv.mod_revision, event.kv.key


@dataclass
class Watch:
    request: pb.WatchCreateRequest
    start: int
    events: list = field(default_factory=list)
    bookmark: int = 0
    cancelling: bool = False
    failed_over: bool = False

    @property
    def last_event(self):
        return self.events[-1][0] if self.events else 0

    @property
    def through(self):
        return max(self.start - 1, self.last_event, self.bookmark)


class Client:
    def __init__(self, store, releases):
        self.store = store
        self._lossy = not all(release.keeps_delete_at_compaction for release in releases)
        self.watches = {}
        self.compacted = set()
        self.awaited = None
        self.progress_asked_at = []
        """For each progress request with no reply yet, the revision that the client had seen."""
        self.progress = 0
        self.seen = Counter()
        """What kinds of response have come, to show that a run was not idle."""
        self._created_after = 0
        self._next_id = 0
        self._parts = []

    def asked(self, request, seen_revision):
        require(self.awaited is None, "Replies")
        if request.HasField("progress"):
            self.progress_asked_at.append(seen_revision)
        elif request.HasField("create"):
            self.awaited, self._created_after = request, self.store.revision
        elif self._taken(request.cancel.watch_id):
            self.awaited = request
            if watch := self.watches.get(request.cancel.watch_id):
                watch.cancelling = True

    def received(self, response, release):
        """`release` is that of the member behind the stream, whose own bugs are excused."""
        if self._parts:
            require(response.events and response.watch_id == self._parts[0].watch_id, "Atomic")
        if response.created:
            self._created(response)
        elif response.compact_revision:
            self._compacted(response, release)
        elif response.canceled:
            self._cancelled(response)
        elif response.watch_id == -1:
            self._manual_progress(response.header.revision, release)
        else:
            require(response.watch_id in self.watches, "Replies")
            watch = self.watches[response.watch_id]
            if not response.events:
                require(watch.request.progress_notify, "Replies")
                self.seen["periodic progress"] += 1
                self._bookmark(watch, response.header.revision)
                return
            self._parts.append(response)
            self.seen["fragment" if response.fragment else "events"] += 1
            if not response.fragment:
                parts, self._parts = self._parts, []
                self._events(watch, [event for part in parts for event in part.events])
                named = {part.header.revision for part in parts}
                held = {event.kv.mod_revision for part in parts for event in part.events}
                require(not watch.failed_over or (len(held) == 1 and named == held), "Cut")

    def failed_over(self):
        for watch in self.watches.values():
            watch.failed_over = True

    def paused(self):
        """The proxy has nothing more to send for now, and its member may fail."""
        require(not self._parts, "Atomic")

    def missing(self, watch, through):
        """The events up to a revision that a watch should have had, and has not."""
        due = self.store.between(watch.request, watch.start, through)
        had = set(watch.events)
        # Old releases lose a delete at the compaction revision, even for a direct watch that starts there.
        edge = watch.request.start_revision
        excused = {name_of(e) for e in due if e.type == e.DELETE and e.kv.mod_revision == edge}
        if self._lossy and edge in self.store.compactions:
            had |= excused
        return [name_of(event) for event in due if name_of(event) not in had]

    def _taken(self, id_):
        return id_ in self.watches or id_ in self.compacted

    def _created(self, response):
        require(self.awaited is not None and self.awaited.HasField("create"), "Replies")
        request, self.awaited = self.awaited.create, None
        id_, reason = request.watch_id, ""
        if request.range_end and request.key >= request.range_end:
            id_, reason = -1, EMPTY_RANGE
        elif id_ and self._taken(id_):
            id_, reason = -1, DUPLICATE_ID
        elif not id_:
            while self._taken(self._next_id):
                self._next_id += 1
            id_, self._next_id = self._next_id, self._next_id + 1
        require(
            (response.watch_id, response.cancel_reason, response.canceled) == (id_, reason, bool(reason)),
            "Replies",
        )
        self.seen[reason or "created"] += 1
        if not reason:
            require(request.start_revision or response.header.revision >= self._created_after, "Fresh")
            self.watches[id_] = Watch(request, request.start_revision or response.header.revision + 1)

    def _cancelled(self, response):
        require(self.awaited == pb.WatchRequest(cancel={"watch_id": response.watch_id}), "Replies")
        self.awaited = None
        self.watches.pop(response.watch_id, None)
        self.compacted.discard(response.watch_id)
        self.seen["cancelled"] += 1

    def _compacted(self, response, release):
        require(response.canceled and response.watch_id in self.watches, "Replies")
        watch = self.watches.pop(response.watch_id)
        self.compacted.add(response.watch_id)
        lowest = watch.through + 1 + release.keeps_delete_at_compaction
        require(
            lowest <= response.compact_revision <= self.store.compacted(self.store.revision), "Compaction"
        )
        self.seen["compacted"] += 1

    def _manual_progress(self, revision, release):
        require(self.progress_asked_at, "Replies")
        require(revision >= self.progress_asked_at.pop(0), "Fresh")
        require(revision >= self.progress, "Bookmarkable")
        self.progress = revision
        self.seen["manual progress"] += 1
        if release.sound_progress:
            for watch in self.watches.values():
                if not watch.cancelling:
                    self._bookmark(watch, revision)

    def _bookmark(self, watch, revision):
        require(revision >= max(watch.last_event, watch.bookmark), "Bookmarkable")
        require(not self.missing(watch, revision), "Reliable")
        watch.bookmark = revision

    def _events(self, watch, events):
        names = [name_of(event) for event in events]
        revisions = [revision for revision, _ in names]
        require(all(wanted(watch.request, event) for event in events), "Filter")
        require(len({*watch.events, *names}) == len(watch.events) + len(names), "Unique")
        require(revisions == sorted(revisions) and revisions[0] >= watch.last_event, "Ordered")
        require(revisions[0] > watch.last_event, "Atomic")
        require(revisions[0] > watch.bookmark, "Bookmarkable")
        require(revisions[0] >= watch.start, "Resumable")
        first = not watch.events
        watch.events += names
        if missing := self.missing(watch, revisions[-1]):
            raise Violation("Resumable" if first and missing[0] < names[0] else "Reliable")
        compacted = self.store.compacted(self.store.revision)
        for event in events:
            (true,) = (e for e in self.store.events[event.kv.mod_revision] if e.kv.key == event.kv.key)
            is_create = event.type == event.PUT and event.kv.create_revision == event.kv.mod_revision
            require(is_create == (not true.HasField("prev_kv")) and event.kv == true.kv, "IsCreate")
            if event.HasField("prev_kv"):
                require(watch.request.prev_kv and event.prev_kv == true.prev_kv, "PrevKV")
            else:
                require(
                    not watch.request.prev_kv or is_create or event.kv.mod_revision <= compacted, "PrevKV"
                )
