"""Three etcd members, as a client can tell them from outside: one log, and views of it that go stale.

It is no raft. A proposal that meets a change of leader is committed or lost by chance, and its sender is told
what etcd would tell it, which is often nothing.
"""

import asyncio
import math
from dataclasses import dataclass, field
from functools import cache

from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._members.links import QUORUM_READ
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.roster import CHANGES, Roster
from tests.simulation.sessions import RenewalSession, WatchSession
from tests.simulation.store import Store, as_reply, as_txn, refusal, writes
from tests.simulation.watch.model import CLUSTER_ID

_IDS = (1, 2, 3)
_SLOW_DISK_SECONDS = 0.3
_HAS_LEADER = ("hasleader", "true")


@dataclass(eq=False)
class Member:
    id: int
    leader: "Member | None" = None
    """Whom it takes for the leader."""
    term: int = 2
    revision: int = 1
    """What it has applied."""
    listed: tuple = ()
    """The number of changes in the member list that it last saw, and that list."""
    sessions: dict = field(default_factory=dict)
    """By open stream."""
    slow_disk: bool = False
    path_bytes: float = math.inf
    """The largest message that gets through between it and the proxy."""
    dead: bool = False
    frozen: bool = False
    isolated: bool = False
    overloaded: bool = False
    closing: bool = False
    """It is shutting down, and takes no new connections."""
    healthy: bool = True
    """Neither dead, frozen nor isolated. `Etcd.changed` keeps it so."""

    def __repr__(self):
        return f"m{self.id}"


class Etcd:
    def __init__(self, rng, log, on_write):
        self.rng, self.log, self.loop = rng, log, asyncio.get_running_loop()
        self.store = Store(self._replicate)
        self.roster = Roster(_IDS, self.loop.time)
        self.members = [Member(number, listed=self.roster.listed) for number in _IDS]
        self.leader = rng.choice(self.members)
        self.term = 2
        self.handing_over = False
        self.full = False
        """The next write is applied, and then refused for want of space."""
        for member in self.members:
            member.leader = self.leader
        self._on_write = on_write
        self.disk_seconds = [0.002, 0.01, 0.01, 0.05, 0.2]
        self.election_seconds = rng.choice([0.1, 0.1, 0.3, 1])
        # etcd's is 7 s. Shorter ones make timeouts meet the other faults, and cost fewer probes to wait for.
        self._request_seconds = rng.choice([0.5, 0.5, 1, 1, 2, 7])
        self._quorum = True
        self._electing = self._changing_members = False
        self._waiting = []
        self._leases_granted = 0

    # Leadership

    def leads(self):
        return self.leader and self.leader.healthy and self._quorum

    def in_touch(self, member):
        return member.healthy and member.term == self.term and member.leader is self.leader and self.leads()

    def changed(self):
        """Call after any change to a member."""
        for member in self.members:
            member.healthy = not (member.dead or member.frozen or member.isolated)
        self._quorum = sum(member.healthy for member in self.members) >= 2
        if self.leader and self.leader.dead:
            self.leader = None
        if not self.leads() and not self._electing:
            self._electing = True
            self.loop.call_later(self.election_seconds * self.rng.uniform(1, 2), self._elect)
        for member in self.members:
            if not self.in_touch(member):
                lag = 0.01 if member.healthy and self.leads() else self.election_seconds
                self.loop.call_later(lag * self.rng.uniform(1, 2), self._update_view, member)
        self._replicate()
        self._wake()

    def hand_to(self, member):
        self.leader, self.term = member, self.term + 1
        member.leader, member.term = member, self.term
        self.log("{} leads in term {}", member, self.term)
        self.changed()

    def when(self, condition, action):
        if condition():
            action()
        else:
            self._waiting.append((condition, action))

    def _wake(self):
        waiting, self._waiting = self._waiting, []
        for condition, action in waiting:
            self.when(condition, action)

    def _elect(self):
        self._electing = False
        candidates = [member for member in self.members if member.healthy]
        if not self.leads() and len(candidates) >= 2:
            self.hand_to(self.rng.choice(candidates))

    def _update_view(self, member):
        if member.healthy and self.leads():
            member.leader, member.term = self.leader, self.term
        elif not member.frozen:
            member.leader = None
            if member is self.leader:
                self.leader = None
                self.changed()
            self.loop.call_later(3 * self.election_seconds, self._end_leaderless_streams, member)
        self._replicate()
        self._wake()

    def _end_leaderless_streams(self, member):
        if member.leader is None:
            for stream in list(member.sessions):
                if _HAS_LEADER in stream.metadata:
                    stream.reply(refusal(Code.UNAVAILABLE, "no leader"))

    # Applying

    def _replicate(self):
        for member in self.members:
            if member.revision < self.store.revision and self.in_touch(member):
                lag = 0 if member is self.leader else self.rng.choice([0.001, 0.001, 0.02])
                lag += _SLOW_DISK_SECONDS * member.slow_disk
                self.loop.call_later(lag, self._apply, member, self.store.revision)

    def _apply(self, member, revision):
        if member.revision < revision and self.in_touch(member):
            member.revision = revision
            for session in list(member.sessions.values()):
                session.applied()
            self._wake()

    def _once_applied(self, member, action):
        revision = self.store.revision
        self.when(lambda: member.revision >= revision and self.in_touch(member), action)

    # Serving

    def serve(self, call):
        """Handle a call that has reached a running member. `call.reply` takes bytes or an error."""
        member = call.member
        if not call.path.startswith("/etcdserverpb."):
            call.reply(RpcError(Failure(Code.UNIMPLEMENTED, "unknown service")))
            return
        if _HAS_LEADER in call.metadata and member.leader is None:
            call.reply(refusal(Code.UNAVAILABLE, "no leader"))
            return
        match call.method:
            case "Status":
                leader = member.leader.id if member.leader else 0
                index = member.revision + self._listed_by(member)[0]
                call.reply(self.header_of(member) + _status(leader, member.term, index))
            case "MemberList" if call.request:
                self._read(call, lambda: self.roster.listed[1])
            case "MemberList":
                call.reply(self.header_of(member) + self._listed_by(member)[1])
            case method if method in CHANGES:
                self._propose(call, lambda: self._change_members(call))
            case "LeaseGrant":
                self._propose(call, self._grant)
            case "LeaseKeepAlive":
                lease = pb.LeaseRequest.FromString(call.request).id
                self._read(call, lambda: self._lease(lease))
            case "Range" if call.request == QUORUM_READ:
                self._read(call, bytes)  # It counts a key that nobody writes, so its reply is a bare header.
            case _:
                txn = as_txn(call.method, call.request)
                if writes(txn):
                    self._propose(call, lambda: self._write(call, txn))
                else:
                    self._read(call, lambda: self._look_up(call, txn))

    def serve_stream(self, stream, request):
        """Handle a message that has reached a running member. `stream.reply` may be called many times."""
        member = stream.member
        if stream not in member.sessions:
            if _HAS_LEADER in stream.metadata and member.leader is None:
                stream.reply(refusal(Code.UNAVAILABLE, "no leader"))
                return
            member.sessions[stream] = (WatchSession if stream.method == "Watch" else RenewalSession)(
                self, stream
            )
        member.sessions[stream].take(request)

    def header_of(self, member):
        return _header(member.id, member.term, member.revision)

    def _listed_by(self, member):
        if self.in_touch(member):
            member.listed = self.roster.listed
        return member.listed

    def _look_up(self, call, txn):
        reply, _ = self.store.evaluate(txn, call.member.revision)
        return as_reply(call.method, reply).SerializeToString()

    def _change_members(self, call):
        reply, member_id = self.roster.change(call.method, call.request)
        self.log("commit of {}: member {}", call, member_id)
        self._on_write(call, member_id)
        return reply

    def _grant(self):
        self._leases_granted += 1
        self.store.leases.add(self._leases_granted)
        return self._lease(self._leases_granted)

    def _lease(self, lease):
        return pb.LeaseResponse(id=lease, ttl=60 * (lease in self.store.leases)).SerializeToString()

    def _write(self, call, txn):
        before = self.store.revision
        reply = self.store.apply(txn)
        self.log("commit of {}: succeeded={}, revision {}", call, reply.succeeded, self.store.revision)
        if reply.succeeded:
            self._on_write(call, (before, self.store.revision))
        if self.full and call.tag:
            self.full = False
            raise refusal(Code.RESOURCE_EXHAUSTED, "mvcc: database space exceeded")
        return as_reply(call.method, reply).SerializeToString()

    def _read(self, call, read):
        member, term = call.member, call.member.term

        def finish():
            if member.term == term:
                call.reply(self._run(member, read, lambda: member.revision))
            else:
                call.reply(refusal(Code.UNAVAILABLE, "leader changed"))

        if self.in_touch(member) and member.revision == self.store.revision:
            finish()
        else:
            self._time_out(call)
            self.when(lambda: self.in_touch(member), lambda: self._once_applied(member, finish))

    def _propose(self, call, write):
        member = call.member
        if member.overloaded:
            call.reply(refusal(Code.UNKNOWN, "too many requests"))
            return
        changes_members = call.method in CHANGES
        if not changes_members:
            self._time_out(call)

        def propose():
            if changes_members and (self.handing_over or self._changing_members):
                return  # Raft drops it, and etcd sets no time limit.
            if self.handing_over:
                # A follower's forward is dropped without a word.
                if member is self.leader:
                    call.reply(RpcError(Failure(Code.UNKNOWN, "raft proposal dropped")))
                return
            term, replicated = member.term, self.in_touch(member)
            self._changing_members |= changes_members and bool(replicated)

            def commit():
                if changes_members and replicated:
                    self._changing_members = False
                if term == self.term or (replicated and self.rng.random() < 0.5):
                    result = self._run(member, write, lambda: self.store.revision)
                    if call.method == "MemberPromote" and self.rng.random() < 0.1:
                        # It had been deposed, forwarded the call, and lost the next leader too.
                        result = refusal(Code.UNAVAILABLE, "no leader")
                    self._once_applied(member, lambda: call.reply(result))

            disk_seconds = self.rng.choice(self.disk_seconds) * self.rng.random()
            self.loop.call_later(
                disk_seconds, self.when, lambda: self.leads() if replicated else self.in_touch(member), commit
            )

        self.when(lambda: member.leader is not None, propose)

    def _time_out(self, call):
        def expire():
            if not call.ended:
                call.reply(refusal(Code.UNAVAILABLE, "request timed out"))

        self.loop.call_later(self._request_seconds, expire)

    def _run(self, member, operation, revision):
        try:
            body = operation()
        except RpcError as error:
            return error
        return _header(member.id, member.term, revision()) + body


@cache
def _header(member_id, term, revision):
    """A reply's first field. Protobuf lets the others be appended."""
    header = pb.Header(cluster_id=CLUSTER_ID, member_id=member_id, revision=revision, raft_term=term)
    return pb.Reply(header=header).SerializeToString()


@cache
def _status(leader_id, term, index):
    """What a member says of itself, without asking the others."""
    status = pb.StatusResponse(version="3.6.17", leader=leader_id, raft_term=term, raft_applied_index=index)
    return status.SerializeToString()
