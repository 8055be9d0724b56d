"""Proclaim, Leader and Observe."""

from dataclasses import replace
from typing import Final

from etcd_retry_proxy._core.locks import line
from etcd_retry_proxy._core.locks.contest import NOT_LEADER
from etcd_retry_proxy._core.locks.line import Line
from etcd_retry_proxy._core.locks.recipe import Done, Pause, Recipe, Step, Tell, is_retryable, refusal
from etcd_retry_proxy._core.locks.release import NO_LEADER_KEY
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.rpc import Caller, Failure, Origin, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb

NO_LEADER: Final = refusal("election: no leader")


class Proclaim(Recipe):
    def __init__(self, request: bytes, caller: Caller) -> None:
        self._request, self._caller = pb.ProclaimRequest.FromString(request), caller

    def begin(self, now: float) -> list[Step]:
        if not self._request.HasField("leader"):
            return [NO_LEADER_KEY]
        leader = self._request.leader
        if not leader.lease:
            return [line.grant_lease(self._caller)]
        put = pb.Op(put=pb.PutRequest(key=leader.key, value=self._request.value, lease=leader.lease))
        return [line.transaction([line.created_at(leader.key, leader.rev)], [put], self._caller)]

    def answered(self, reply: bytes, now: float) -> list[Step]:
        if not self._request.leader.lease:
            self._request.leader.lease = pb.LeaseResponse.FromString(reply).id
            return self.begin(now)
        parsed = pb.TxnResponse.FromString(reply)
        return [Reply(pb.Reply(header=parsed.header).SerializeToString()) if parsed.succeeded else NOT_LEADER]


class Leader(Recipe):
    def __init__(self, request: bytes, caller: Caller) -> None:
        self._line, self._caller = Line(pb.LeaderRequest.FromString(request).name), caller

    def begin(self, now: float) -> list[Step]:
        return [self._line.read_first(self._caller)]

    def history_changed(self, now: float) -> list[Step]:
        return self.begin(now)

    def answered(self, reply: bytes, now: float) -> list[Step]:
        read = pb.RangeResponse.FromString(reply)
        return [Reply(_announcement(read.header, read.kvs[0])) if read.kvs else NO_LEADER]


class Observe(Recipe):
    """Tells the first key and each put to it, and starts over when it is deleted. Nothing is told twice."""

    def __init__(self, request: bytes, caller: Caller) -> None:
        self._line = Line(pb.LeaderRequest.FromString(request).name)
        self._caller = replace(caller, deadline=None)  # The stream's own timer ends it.
        self._leader: tuple[bytes, int] | None = None
        """The key that was told last, and its `mod_revision`. None while nobody leads."""
        self._read_at = 0

    def begin(self, now: float) -> list[Step]:
        return [self._line.read_first(self._caller)]

    def history_changed(self, now: float) -> list[Step]:
        self._leader = None
        return self.begin(now)

    def woke(self, now: float) -> list[Step]:
        return self.begin(now)

    def answered(self, reply: bytes, now: float) -> list[Step]:
        read = pb.RangeResponse.FromString(reply)
        self._read_at = read.header.revision
        if not read.kvs:
            self._leader = None
            return [self._line.watch_all(self._read_at, self._caller)]
        first = read.kvs[0]
        news = [] if self._leader == (first.key, first.mod_revision) else [self._tell(read.header, first)]
        return [*news, line.watch_key(first.key, self._read_at, self._caller, puts=True)]

    def failed(self, failure: Failure, now: float) -> list[Step]:
        if self._gives_up_at(failure):
            return [failure]
        if is_retryable(failure):
            return [Pause()]
        # A member ends the stream with OK whatever refuses its read, even a lack of rights.
        return [Done() if failure.origin is Origin.ETCD else failure]

    def watched(self, response: pb.WatchResponse, now: float) -> list[Step]:
        if response.canceled:
            return self.begin(now) if response.compact_revision else [Pause()]
        steps: list[Step] = []
        for event in response.events:
            kv = event.kv
            if kv.mod_revision <= self._read_at or (self._leader and kv.key != self._leader[0]):
                continue
            if event.type == pb.Event.DELETE:
                return [*steps, *self.begin(now)]
            header = pb.Header()
            header.CopyFrom(response.header)
            if self._leader is None:
                header.revision = kv.mod_revision
            steps.append(self._tell(header, kv))
        return steps

    def watch_ended(self, failure: Failure | None, now: float) -> list[Step]:
        return [failure] if failure and self._gives_up_at(failure) else [Pause()]

    def _gives_up_at(self, failure: Failure) -> bool:
        return failure.message == outcomes.NO_LEADER and HAS_LEADER in self._caller.metadata

    def _tell(self, header: pb.Header, kv: pb.KeyValue) -> Tell:
        self._leader = kv.key, kv.mod_revision
        return Tell(_announcement(header, kv))


def _announcement(header: pb.Header, kv: pb.KeyValue) -> bytes:
    return pb.LeaderResponse(header=header, kv=kv).SerializeToString()
