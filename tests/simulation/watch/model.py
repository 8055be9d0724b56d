"""A small model of etcd's Watch service (server/etcdserver/api/v3rpc/watch.go, storage/mvcc/).

Each method is one step of one of etcd's goroutines, so a caller can interleave them in any order.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

from etcd_retry_proxy._wire import etcd_pb2 as pb

EMPTY_RANGE = "mvcc: watcher range is empty"
CLUSTER_ID = 0xC1
BATCH_REVISIONS = 3
CHANNEL_LENGTH = 6


@dataclass(frozen=True)
class Release:
    version: tuple
    sound_progress: bool
    keeps_delete_at_compaction: bool
    future_start_blocks_progress: bool


RELEASES = (
    Release((3, 6, 14), True, True, True),
    Release((3, 5, 13), True, False, False),
    Release((3, 4, 16), False, False, False),
)


def in_range(request, key):
    return request.key <= key < request.range_end if request.range_end else key == request.key


def wanted(request, event):
    return in_range(request, event.kv.key) and event.type not in request.filters


class Store:
    """What the cluster has committed."""

    def __init__(self):
        self.revision = 1
        self.events = defaultdict(list)
        """By revision. Each has its `prev_kv`, if the key existed."""
        self.compactions = {}
        """For each compaction revision, the store's revision when it was committed."""
        self.keys = {}

    def write(self, puts=(), deletes=()):
        self.revision += 1
        for key in [*puts, *deletes]:
            before = self.keys.pop(key, None)
            event = pb.Event(kv=pb.KeyValue(key=key, mod_revision=self.revision), prev_kv=before)
            if key in puts:
                event.kv.create_revision = before.create_revision if before else self.revision
                event.kv.value = b"%d" % self.revision
                self.keys[key] = event.kv
            else:
                event.type = pb.Event.DELETE
            self.events[self.revision].append(event)

    def compacted(self, as_of):
        return max((to for to, at in self.compactions.items() if at <= as_of), default=0)

    def compact(self, revision):
        self.compactions.setdefault(revision, self.revision)

    def between(self, request, first, last):
        return [e for r in range(first, last + 1) for e in self.events[r] if wanted(request, e)]


@dataclass
class Watcher:
    request: pb.WatchCreateRequest
    next_revision: int
    synced: bool
    compacted: bool = False


class Member:
    def __init__(self, store, release):
        self.store, self.release = store, release
        self.revision = 1
        self.stream = None

    @property
    def compacted(self):
        return self.store.compacted(self.revision)

    def apply(self, through):
        while self.revision < min(through, self.store.revision):
            self.revision += 1
            if self.stream:
                self.stream.notify()


class Stream:
    """Replies to requests and messages of watchers wait in two queues, and either may go first."""

    def __init__(self, member, rng, *, races=True):
        self.member, self.rng, self._races = member, rng, races
        member.stream = self
        self.watchers = {}
        self.control, self.channel, self.wire = deque(), deque(), deque()
        self._used_ids = set()
        self._announced = set()
        self._pending = defaultdict(list)

    @property
    def behind(self):
        return any(not (watcher.synced or watcher.compacted) for watcher in self.watchers.values())

    def _response(self, **fields):
        header = pb.Header(cluster_id=CLUSTER_ID, revision=self.member.revision)
        return pb.WatchResponse(header=header, **fields)

    def handle(self, raw):
        request, member = pb.WatchRequest.FromString(raw), self.member
        if request.HasField("create"):
            self._create(request.create)
        elif request.HasField("cancel"):
            if self.watchers.pop(request.cancel.watch_id, None):
                self.control.append(self._response(watch_id=request.cancel.watch_id, canceled=True))
        elif not member.release.sound_progress:
            self.control.append(self._response(watch_id=-1))
        elif self.watchers:
            self._progress(-1, self.watchers.values())

    def _create(self, request):
        member, start = self.member, request.start_revision
        if request.range_end and request.key >= request.range_end:
            refusal = self._response(watch_id=-1, created=True, canceled=True, cancel_reason=EMPTY_RANGE)
            self.control.append(refusal)
            return
        id_ = request.watch_id
        assert id_ not in self._used_ids, "a late response could be taken for the new watcher's"
        self._used_ids.add(id_)
        self.watchers[id_] = Watcher(request, start or member.revision + 1, not 0 < start <= member.revision)
        # The header is read after the watcher is registered.
        member.apply(member.revision + (self._races and self.rng.random() < 0.2))
        self.control.append(self._response(watch_id=id_, created=True))

    def _progress(self, id_, watchers):
        member = self.member
        blocks = member.release.future_start_blocks_progress
        if len(self.channel) < CHANNEL_LENGTH and all(
            w.synced and not (blocks and w.request.start_revision > member.revision) for w in watchers
        ):
            self.channel.append((self._response(watch_id=id_), None))

    def periodic_progress(self):
        for id_, watcher in self.watchers.items():
            if watcher.request.progress_notify:
                self._progress(id_, [watcher])

    def notify(self):
        for id_, watcher in self.watchers.items():
            if watcher.synced and watcher.next_revision <= self.member.revision:
                self._queue_events(id_, watcher)

    def sync(self):
        member = self.member
        for id_, watcher in self.watchers.items():
            if watcher.synced or watcher.compacted or len(self.channel) >= CHANNEL_LENGTH:
                continue
            if watcher.next_revision < member.compacted:
                watcher.compacted = True
                cancel = pb.WatchResponse(watch_id=id_, canceled=True, compact_revision=member.compacted)
                self.channel.append((cancel, None))
            else:
                self._queue_events(id_, watcher)

    def _queue_events(self, id_, watcher):
        member = self.member
        last = min(member.revision, watcher.next_revision + BATCH_REVISIONS - 1)
        events = member.store.between(watcher.request, watcher.next_revision, last)
        compacted = member.compacted
        if watcher.request.start_revision == compacted and not member.release.keeps_delete_at_compaction:
            events = [e for e in events if e.type != e.DELETE or e.kv.mod_revision != compacted]
        if events and len(self.channel) >= CHANNEL_LENGTH:
            watcher.synced = False
            return
        if events:
            self.channel.append((self._response(watch_id=id_, events=events), watcher.request))
        watcher.next_revision, watcher.synced = last + 1, last == member.revision

    def send_control(self):
        if self.control:
            response = self.control.popleft()
            self.wire.append(response)
            if response.canceled:
                self._announced.discard(response.watch_id)
            elif response.created:
                self._announced.add(response.watch_id)
                self.wire += self._pending.pop(response.watch_id, ())

    def send_from_channel(self):
        if not self.channel:
            return
        response, request = self.channel.popleft()
        for event in response.events:
            if not request.prev_kv or event.kv.mod_revision <= self.member.compacted:
                event.ClearField("prev_kv")
        if response.watch_id != -1 and response.watch_id not in self._announced:
            self._pending[response.watch_id].append(response)
            return
        events = list(response.events)
        while request and request.fragment and len(events) > (size := self.rng.randint(1, 3)):
            part = pb.WatchResponse(header=response.header, watch_id=response.watch_id, fragment=True)
            part.events.extend(events[:size])
            self.wire.append(part)
            events = events[size:]
            response = pb.WatchResponse(header=response.header, watch_id=response.watch_id, events=events)
        self.wire.append(response)
