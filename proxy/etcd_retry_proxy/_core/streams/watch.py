"""One client's Watch stream, kept whole across any number of upstream streams.

Each watch has a revision through which it is fully delivered. Only an event's own revision or a progress
reply moves it: a response's header can be ahead of its events. A new upstream stream starts each watch
*at* that revision and drops what was already delivered, because starting one past the store's revision
silences progress on an idle cluster.

Each upstream stream numbers its watches anew; the client's IDs are assigned here, by etcd's rules. The
client's creates and cancels are taken one at a time, which keeps etcd's order of replies across a failover.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Final

from etcd_retry_proxy._core import versions
from etcd_retry_proxy._core.cluster.history import Epoch
from etcd_retry_proxy._core.order import StartLimit
from etcd_retry_proxy._core.retry.outcomes import RIGHTS_ERRORS
from etcd_retry_proxy._core.rpc import Unfinished
from etcd_retry_proxy._core.streams.base import QuorumIsBack, ResumeRefused, StaleMember, StreamState
from etcd_retry_proxy._core.streams.catch_up import by_revision
from etcd_retry_proxy._core.streams.cutting import without_head
from etcd_retry_proxy._core.streams.progress import Progress
from etcd_retry_proxy._wire import etcd_pb2 as pb

_NO_WATCH: Final = -1
_MAX_QUEUED: Final = 8
_FRAGMENT_BYTES: Final = 4 << 20
"""Once this much of a response has come in fragments, its whole revisions go on ahead of the rest."""
_REVISION_BYTES: Final = 4 << 20
"""Once this much of one revision has, so do its fragments."""
_DUPLICATE_ID: Final = "mvcc: duplicate watch ID provided on the WatchStream"
_ID_ZERO: Final = b"\x10\x00"
"""`watch_id` 0, which an encoder would leave out."""
_parse_response: Final = pb.WatchResponse.FromString
_ASK_PROGRESS: Final = pb.WatchRequest(progress=pb.WatchProgressRequest()).SerializeToString()


@dataclass(eq=False, slots=True)
class _Watch:
    request: pb.WatchCreateRequest
    id: int | None = None
    """The client's ID; None until the client has its `created`."""
    delivered: int = 0
    """Every event at or below this revision has gone to the client, or lies before the watch's start."""
    upstream_id: int | None = None
    upstream_start: int = 0
    renumbering: bytes = b""
    """Appended to a response, it gives it the client's ID: of two values of a field, the last counts."""
    cancelling: bool = False
    resumed: bool = False
    resumed_at: int = 0
    """The member's revision at the latest resume."""
    long_revision: int = 0
    long_bytes: int = 0
    """The size of that revision's events, once it is no longer being measured."""
    is_measuring: bool = False

    def renumber(self) -> None:
        same = self.id == self.upstream_id
        self.renumbering = b"" if same else pb.WatchResponse(watch_id=self.id).SerializeToString() or _ID_ZERO


class WatchState(StreamState):
    def __init__(self, epoch: Epoch) -> None:
        super().__init__()
        self._epoch = epoch
        self._version: versions.Version = ()
        self._watches: dict[int, _Watch] = {}
        self._compacted: set[int] = set()
        """As in etcd, these IDs stay taken until the client cancels them."""
        self._next_id = 0
        self._request: pb.WatchRequest | None = None
        """The client's create or cancel, until it has its reply."""
        self._limit: StartLimit | None = None
        self._request_sent = False
        self._caught_up = False
        self._read_revision = 0
        self._unjudged = False
        """A watch was created with no quorum, so by rights that may be out of date. It gets the history
        that its member had then. Before anything newer, it is resumed after a quorum read."""
        self._unjudged_through: float = math.inf
        self._resume_waits = False
        self._refusal: pb.WatchResponse | None = None
        self._revision = 0
        """The highest revision that a header has shown."""
        self._header = pb.Header()
        """For the replies that are worded here."""
        self._progress = Progress()
        self._compaction = 0
        """A compaction that some watch's resume point has yet to reach."""
        self._promised = 0
        """The highest manual progress that the client has had."""
        self._by_upstream_id: dict[int, _Watch] = {}
        self._upstream_creates = 0
        self._creating: deque[_Watch] = deque()
        """`created` replies come in request order, which is the only way to match them."""
        self._fragments: list[tuple[pb.WatchResponse, bytes]] = []
        self._missing = 0
        """The bytes that the client lacks of an `Unfinished` message."""
        self._postponed: list[bytes] = []
        """Replies that must not come between the parts of a revision."""

    # The upstream stream

    def attach(self, version: versions.Version, cluster_id: int = 0) -> None:
        super().attach(version, cluster_id)
        self._version, self._resume_waits = version, self._unjudged
        if not self._resume_waits:
            self._resume()

    def _resume(self) -> None:
        for watch in self._watches.values():
            self._create_upstream(
                watch, watch.delivered if watch.delivered > 0 else watch.request.start_revision
            )
        self._advance()

    def detach(self) -> None:
        super().detach()
        self._by_upstream_id.clear()
        self._upstream_creates = 0
        self._creating.clear()
        self._fragments.clear()
        self._progress.upstream_lost()
        self._request_sent = self._caught_up = self._resume_waits = False
        self._unjudged_through = math.inf
        self._refusal = None
        for watch in self._watches.values():
            watch.upstream_id, watch.long_revision, watch.is_measuring = None, 0, False
        self._advance()

    def trial_read(self) -> bytes:
        """A read of one key that needs the token, the rights and the history of the watch furthest behind."""
        if not self._watches:
            return b""
        watch = min(self._watches.values(), key=lambda watch: watch.delivered)
        revision = watch.delivered + self._may_start_at_compaction(watch, watch.delivered + 1)
        key = watch.request.key or b"\0"
        return pb.RangeRequest(
            key=key, revision=revision, serializable=True, count_only=True
        ).SerializeToString()

    def _may_start_at_compaction(self, watch: _Watch, revision: int) -> bool:
        keeps_delete = versions.has(self._version, versions.KEEPS_DELETE_AT_COMPACTION)
        return keeps_delete or revision == watch.request.start_revision

    def history_changed(self, epoch: Epoch) -> None:
        """After a restore the clients' revisions mean nothing. "Compacted" is what makes them list again."""
        self._epoch, self._promised = epoch, 0
        self._progress.drop_requests()
        self._revision = epoch.first_revision
        for watch in list(self._watches.values()):
            self._end_as_compacted(watch, epoch.first_revision)
        self.detach()

    # The client's requests

    @property
    def accepting(self) -> bool:
        return self._request is None and len(self.to_member) < _MAX_QUEUED

    def starts_now(self, request: bytes) -> bool:
        parsed = pb.WatchRequest.FromString(request)
        return parsed.HasField("create") and not parsed.create.start_revision

    def from_client(self, request: bytes, seen_revision: int, limit: StartLimit | None = None) -> None:
        parsed = pb.WatchRequest.FromString(request)
        if parsed.HasField("progress"):
            if self._watches:
                self._progress.client_asked(seen_revision)
                self._ask_progress()
        elif parsed.WhichOneof("kind"):
            self._request, self._limit = parsed, limit
            self._advance()
        elif self.attached:
            self.to_member.append(request)

    @property
    def awaits_quorum_read(self) -> bool:
        """On a lagging member, "from now" would replay writes that the client has seen acknowledged.

        Such a member would also judge the caller by old rights, or not know yet that auth is on, and etcd
        judges a watch only once.
        """
        request = self._request
        creates = request is not None and self.attached and not self._caught_up and request.HasField("create")
        return creates or self._resume_waits

    def caught_up(self, revision: int = 0, *, quorum: bool = True) -> None:
        if self._resume_waits:
            self._resume_waits, self._unjudged = False, not quorum
            self._resume()
        else:
            self._caught_up, self._read_revision = True, revision
            self._unjudged |= not quorum
            self._advance()

    @property
    def token_accepted(self) -> bool:
        return not self._creating and not self.refused and not self.awaits_quorum_read

    def ask_again(self) -> None:
        self._refusal, self.refused, self._request_sent = None, False, False
        self._advance()

    def pass_refusal(self) -> None:
        assert self._refusal is not None
        self._send(self._refusal)
        self._refusal, self.refused = None, False
        self._request_done()

    def _advance(self) -> None:
        """Act on the client's request, once every watch is live upstream."""
        request = self._request
        if request is None or self._request_sent or self._creating or self.awaits_quorum_read:
            return
        if request.HasField("create"):
            if self.attached:
                self._request_sent = True
                self._create_upstream(_Watch(request.create), request.create.start_revision)
            return
        watch_id = request.cancel.watch_id
        watch = self._watches.get(watch_id)
        if watch is not None and watch.upstream_id is not None:
            self._request_sent = watch.cancelling = True
            self._cancel_upstream(watch.upstream_id)
            return
        # etcd does not answer the cancel of an ID that it does not know.
        if self._watches.pop(watch_id, None) or watch_id in self._compacted:
            self._compacted.discard(watch_id)
            self._send(self._cancellation(watch_id))
        self._request_done()

    def _request_done(self) -> None:
        self._request, self._request_sent, self._caught_up = None, False, False

    def _create_upstream(self, watch: _Watch, start: int) -> None:
        request = pb.WatchRequest(create=watch.request)
        # In early 3.4 and 3.5 releases a refusal echoes its ID, and silences any watch that has it.
        request.create.watch_id, request.create.start_revision = self._upstream_creates, start
        self._upstream_creates += 1
        watch.upstream_start = start
        self._creating.append(watch)
        self.to_member.append(request.SerializeToString())

    def _cancel_upstream(self, upstream_id: int) -> None:
        cancel = pb.WatchCancelRequest(watch_id=upstream_id)
        self.to_member.append(pb.WatchRequest(cancel=cancel).SerializeToString())

    # The member's responses

    def take_response(self, response: bytes) -> pb.Header:
        parsed = _parse_response(response)
        header = parsed.header
        if header.cluster_id != self._cluster_id:
            self._check_cluster(header.cluster_id)
        revision = header.revision
        if revision > self._unjudged_through:
            raise QuorumIsBack
        if revision > self._revision:
            self._revision = revision
        if events := parsed.events:
            if (watch := self._by_upstream_id.get(parsed.watch_id)) is None:
                return header
            # Nearly every response is one new event, which passes as it came.
            if len(events) == 1 and not (parsed.fragment or self._fragments or self.is_inside_revision):
                last = events[0].kv.mod_revision
                if (
                    last == revision
                    and last > watch.delivered
                    and type(response) is bytes
                    and not watch.is_measuring
                ):
                    watch.delivered = last
                    self.to_client.append(response + watch.renumbering)
                    return header
            if watch.request.fragment:
                self._events(watch, parsed, response)
            elif self.is_inside_revision:
                self._go_on_with_long_revision(watch, parsed, response)
            elif watch.is_measuring:
                self._measure(watch, response)
            elif isinstance(response, Unfinished):
                self._begin_long_revision(watch, parsed, response)
            else:
                self._events(watch, parsed, response)
            return header
        if parsed.created:
            # A copy, since a reference would keep the whole response in memory.
            self._header.CopyFrom(header)
            self._created(self._creating.popleft(), parsed)
        elif (watch := self._by_upstream_id.get(parsed.watch_id)) is None:
            if parsed.watch_id == _NO_WATCH and not parsed.canceled:
                self._stream_progress(revision, response)
        elif parsed.canceled:
            self._cancelled(watch, parsed)
        elif revision >= max(watch.delivered, self._promised):
            watch.delivered = revision
            self._send(parsed, watch)
        if self._request is not None:
            self._advance()
        return header

    def _created(self, watch: _Watch, response: pb.WatchResponse) -> None:
        resumed = watch.id is not None
        if response.canceled:
            if resumed:
                raise ResumeRefused
            if response.watch_id != _NO_WATCH:
                response.watch_id = watch.request.watch_id
            self._refusal, self.refused = response, True
            # A refusal gives the error in long form. Old releases say "permission denied" for a bad token.
            if response.cancel_reason.rpartition("desc = ")[2] not in RIGHTS_ERRORS:
                self.pass_refusal()
            return
        if self._unjudged:
            self._unjudged_through = min(self._unjudged_through, response.header.revision)
        elif not resumed and self._caught_up and response.header.revision < self._read_revision:
            # The read and the stream reached different servers, or this one has lost revisions.
            raise StaleMember
        self._progress.watch_created(response.header.revision)
        watch.upstream_id = response.watch_id
        self._by_upstream_id[response.watch_id] = watch
        if resumed:
            watch.resumed, watch.resumed_at = True, response.header.revision
            watch.renumber()
            if not self._creating and self._progress.awaited is not None:
                self._ask_progress()
            return

        self._request_done()
        if watch.request.watch_id and self._is_taken(watch.request.watch_id):
            self._drop_upstream(watch)
            response.watch_id, response.canceled, response.cancel_reason = _NO_WATCH, True, _DUPLICATE_ID
            self._send(response)
            return
        watch.id = watch.request.watch_id or self._assign_id()
        watch.renumber()
        self._watches[watch.id] = watch
        start, revision = watch.request.start_revision, response.header.revision
        if self._limit is not None:
            response.header.revision = self._limit.start_after(max(revision, self._read_revision))
        watch.delivered = start - 1 if start else response.header.revision
        self._send(response, watch)
        if self._may_be_lost(start, revision):
            self._end_as_compacted(watch, revision)
        elif response.header.revision < revision:
            # A later write may have reached the member before the create did.
            self._drop_upstream(watch)
            self._create_upstream(watch, watch.delivered)

    def _may_be_lost(self, start: int, revision: int) -> bool:
        """Whether a start revision that lies in the future was learnt from the history before a restore."""
        return revision + 1 < start <= self._epoch.lost_revision + 1

    def _cancelled(self, watch: _Watch, response: pb.WatchResponse) -> None:
        assert watch.id is not None
        compacted_at = response.compact_revision
        if watch.cancelling and compacted_at:
            # The member will answer the cancel too. Until then the watch only has to stay quiet.
            return
        self._drop_upstream(watch, tell_member=bool(compacted_at))
        nothing_lost = watch.upstream_start < compacted_at <= watch.delivered + 1
        if nothing_lost and self._may_start_at_compaction(watch, compacted_at):
            self._create_upstream(watch, compacted_at)
            return
        del self._watches[watch.id]
        if compacted_at:
            self._compacted.add(watch.id)
        self._send(response, watch)
        if watch.cancelling:
            self._request_done()

    def _drop_upstream(self, watch: _Watch, *, tell_member: bool = True) -> None:
        """A compacted watch must be cancelled too, or it blocks progress for the whole stream."""
        if watch.upstream_id is not None:
            del self._by_upstream_id[watch.upstream_id]
            if tell_member:
                self._cancel_upstream(watch.upstream_id)
            watch.upstream_id = None

    def _end_as_compacted(self, watch: _Watch, revision: int) -> None:
        assert watch.id is not None
        self._drop_upstream(watch)
        del self._watches[watch.id]
        self._compacted.add(watch.id)
        self._send(self._cancellation(watch.id, compacted_at=revision))

    def _cancellation(self, watch_id: int, compacted_at: int = 0) -> pb.WatchResponse:
        self._header.revision = self._revision
        return pb.WatchResponse(
            header=self._header, watch_id=watch_id, canceled=True, compact_revision=compacted_at
        )

    def _begin_long_revision(self, watch: _Watch, response: pb.WatchResponse, raw: Unfinished) -> None:
        """It goes on in parts of one message, whose size comes first. That is the rest of etcd's message.

        But in a catch-up that a resume caused, it must not be joined to later revisions. It is then read
        twice: once to learn its size, and once to pass it on.
        """
        revision, missing = response.events[0].kv.mod_revision, raw.missing
        if revision <= watch.delivered:
            return
        if revision == watch.long_revision:
            missing = watch.long_bytes - len(without_head(raw))
        elif revision <= watch.resumed_at and revision != response.header.revision:
            watch.long_revision, watch.long_bytes, watch.is_measuring = revision, len(without_head(raw)), True
            return
        else:
            watch.long_revision = 0
        if missing <= 0:
            raise ResumeRefused
        self.is_inside_revision, self._missing = True, missing
        if watch.long_revision:
            response.header.revision = revision  # Some clients resume from the header.
            head = response.SerializeToString()
        else:
            head = raw
        self.to_client.append(Unfinished(head + watch.renumbering, missing))

    def _measure(self, watch: _Watch, raw: bytes) -> None:
        watch.long_bytes += len(without_head(raw, watch.long_revision))
        if type(raw) is Unfinished:
            return
        watch.is_measuring = False
        self._drop_upstream(watch, tell_member=not watch.cancelling)
        if watch.cancelling:
            self._request_sent = False
            self._advance()
        else:
            self._create_upstream(watch, watch.delivered or watch.long_revision)

    def _go_on_with_long_revision(self, watch: _Watch, response: pb.WatchResponse, raw: bytes) -> None:
        part = without_head(raw, watch.long_revision)
        self._missing -= len(part)
        if watch.long_revision and (self._missing <= 0 if type(raw) is Unfinished else self._missing != 0):
            raise ResumeRefused  # A compaction has taken its old values since it was measured.
        self.to_client.append(part)
        if not self._missing:
            watch.delivered = watch.long_revision or response.events[-1].kv.mod_revision
            self._leave_revision()
            self._events(watch, response, raw)

    def _leave_revision(self) -> None:
        self.is_inside_revision = False
        self.to_client.extend(self._postponed)
        self._postponed.clear()

    def _events(self, watch: _Watch, response: pb.WatchResponse, raw: bytes) -> None:
        if type(raw) is Unfinished:
            response.fragment = True
            raw = response.SerializeToString()
        self._fragments.append((response, raw))
        if response.fragment:
            parts = self._take_whole_revisions(watch)
        else:
            parts, self._fragments = self._fragments, []
        delivered, news = watch.delivered, []
        for part, part_raw in parts:
            events = part.events
            if (last := events[-1].kv.mod_revision) <= delivered:
                continue
            watch.delivered = last
            repeats = events[0].kv.mod_revision <= delivered
            if repeats:
                del events[: sum(event.kv.mod_revision <= delivered for event in events)]
            news.append((part, None if repeats else part_raw))
        # If the last fragment was cut in transit, the header of the others names events that are yet to come.
        was_cut = len(parts) > 1 and len({part.header.revision for part, _ in parts}) > 1
        if watch.resumed or was_cut or self.is_inside_revision:
            for piece in by_revision([part for part, _ in news]):
                self._send_events(piece, watch)
            if news and self.is_inside_revision:
                self._leave_revision()
        else:
            for part, unchanged in news:
                if unchanged and not watch.renumbering:
                    self.to_client.append(unchanged)
                else:
                    self._send(part, watch)

    def _take_whole_revisions(self, watch: _Watch) -> list[tuple[pb.WatchResponse, bytes]]:
        """A fragment can end inside a revision, so the latest revision must wait for the next fragment.

        If that one alone is too long, only its latest fragment waits.
        """
        fragments = self._fragments
        latest = fragments[-1][0].events[-1].kv.mod_revision
        is_one_revision = fragments[0][0].events[0].kv.mod_revision == latest
        limit = _REVISION_BYTES if is_one_revision else _FRAGMENT_BYTES
        if sum(len(raw) for _, raw in fragments) <= limit and not self.is_inside_revision:
            return []
        if is_one_revision:
            self._fragments = [fragments.pop()]
            for fragment, _ in fragments if latest > watch.delivered else ():
                self.is_inside_revision, fragment.header.revision = True, latest
                self._send_events(fragment, watch)
            return []
        pieces = by_revision([part for part, _ in fragments])
        pieces[-1].fragment = True
        self._fragments = [(piece, b"") for piece in pieces if piece.header.revision == latest]
        return [(piece, b"") for piece in pieces if piece.header.revision != latest]

    # Progress

    @property
    def awaits_progress(self) -> bool:
        return (self._progress.awaited is not None or self._compaction > 0) and self.attached

    def tick(self, seen_revision: int) -> None:
        """Ask again for the progress that the client awaits, and keep quiet watches ahead of compaction."""
        if not self._lags(min(self._compaction, seen_revision)):
            self._compaction = 0
        if not self._watches:
            self._progress.drop_requests()
        elif self._progress.awaited is not None or self._lags(seen_revision):
            self._ask_progress()

    def compacting(self, revision: int) -> None:
        if self._lags(revision):
            self._compaction = revision
            self._ask_progress()

    def _lags(self, revision: int) -> bool:
        """Whether a progress reply would bring some watch's resume point nearer to this revision."""
        return self._progress_is_sound and any(w.delivered < revision for w in self._watches.values())

    @property
    def _progress_is_sound(self) -> bool:
        return versions.has(self._version, versions.SOUND_PROGRESS)

    def _ask_progress(self) -> None:
        # While the member is not reading, one queued request is as good as many.
        if self.attached and not self._creating and _ASK_PROGRESS not in self.to_member:
            self._progress.sent()
            self.to_member.append(_ASK_PROGRESS)

    def _stream_progress(self, revision: int, raw: bytes) -> None:
        watches = self._watches.values()
        covered = self._progress.covers_every_watch(revision)
        if any(w.upstream_id is None or w.delivered > revision for w in watches) or revision < self._promised:
            return
        if not covered and any(watch.delivered < revision for watch in watches):
            self._ask_progress()
            return
        if self._progress_is_sound:
            for watch in watches:
                watch.delivered = revision
        if self._progress.goes_to_client(revision):
            self._promised = revision
            self.to_client.append(raw)

    # The client's IDs

    def _is_taken(self, watch_id: int) -> bool:
        return watch_id in self._watches or watch_id in self._compacted

    def _assign_id(self) -> int:
        while self._is_taken(self._next_id):
            self._next_id += 1
        self._next_id += 1
        return self._next_id - 1

    def _send(self, response: pb.WatchResponse, watch: _Watch | None = None) -> None:
        if watch is not None and watch.id is not None:
            response.watch_id = watch.id
        (self._postponed if self.is_inside_revision else self.to_client).append(response.SerializeToString())

    def _send_events(self, response: pb.WatchResponse, watch: _Watch) -> None:
        assert watch.id is not None
        response.watch_id = watch.id
        self.to_client.append(response.SerializeToString())
