"""One etcd cluster, as a client can tell it from outside: one log, and views of it that go stale.

It is no raft. A proposal that meets a change of leader is committed or lost by chance, and its sender is told
what etcd would tell it, which is often nothing. An `Etcd` is one history: a restore makes another.
"""

import asyncio
from functools import cache

from etcd_retry_proxy._core.rpc import Code, Failure, RpcError
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import auth
from tests.simulation.lists import ListSession
from tests.simulation.member import Entry, Member
from tests.simulation.roster import CHANGES, Roster
from tests.simulation.sessions import RenewalSession, WatchSession
from tests.simulation.store import Store, as_reply, as_txn, first_key, is_serializable, refusal, writes
from tests.simulation.watch.model import CLUSTER_ID

_SLOW_DISK_SECONDS = 0.3
_HAS_LEADER = ("hasleader", "true")
_KEY_METHODS = ("Range", "Put", "DeleteRange", "Txn")
_SESSIONS = {"Watch": WatchSession, "LeaseKeepAlive": RenewalSession, "RangeStream": ListSession}
_COUNT_OF_NOTHING = pb.RangeRequest(key=b"health", count_only=True).SerializeToString()
"""The commonest call by far. Nobody writes that key, so the reply is a bare header."""


class Etcd:
    def __init__(
        self, rng, log, on_write, ids=None, *, id_=CLUSTER_ID, store=None, users=None, term=2, index=0
    ):
        """`ids` has each member's ID, by the number of its machine."""
        self.rng, self.log, self.loop = rng, log, asyncio.get_running_loop()
        self.id, self.term, self.first_index = id_, term, index
        self.store = store or Store()
        self.store.on_commit = self._stored
        self.entries = [Entry(self.store.revision, users or auth.Auth())]
        """The log, as the state after each entry."""
        self.members = [Member(self, id_, machine) for machine, id_ in (ids or {1: 1, 2: 2, 3: 3}).items()]
        self.roster = Roster(self.members, self.loop.time)
        self.leader = rng.choice(self.members)
        self.leaders = [self.leader]
        """Each so far, in order."""
        self.handing_over = False
        self.full = False
        """The next write is applied, and then refused for want of space."""
        for member in self.members:
            member.leader, member.listed = self.leader, self.roster.listed
        self._on_write = on_write
        self.disk_seconds = [0.002, 0.01, 0.01, 0.05, 0.2]
        self.election_seconds = rng.choice([0.1, 0.1, 0.3, 1])
        # etcd's is 7 s. Shorter ones make timeouts meet the other faults, and cost fewer probes to wait for.
        self.request_seconds = rng.choice([0.5, 0.5, 1, 1, 2, 7])
        self.founded_at = self.changed_at = self.loop.time()
        self._quorum = True
        self._electing = self._changing_members = False
        self._waiting = []
        self._leases_granted = max(self.store.leases, default=0)

    @property
    def index(self):
        return len(self.entries) - 1

    @property
    def auth(self):
        return self.entries[-1].auth

    def is_majority(self, members):
        return 2 * len(members) > len(self.members)

    # Leadership

    def leads(self):
        return self.leader and self.leader.healthy and self._quorum

    def in_touch(self, member):
        return member.healthy and member.term == self.term and member.leader is self.leader and self.leads()

    def changed(self):
        """Call after any change to a member."""
        self.changed_at = self.loop.time()
        for member in self.members:
            member.dead |= member.off
            if member.was_mute or member.mute:
                member.was_mute, member.mute_at = member.mute, self.changed_at
            member.healthy = not (member.dead or member.frozen or member.isolated)
        self._quorum = self.is_majority([member for member in self.members if member.healthy])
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
        self.leaders.append(member)
        self.log("{} leads in term {}", member, self.term)
        self.append()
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
        if not self.leads() and self._quorum:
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

    def append(self, users=None):
        self.entries.append(Entry(self.store.revision, users or self.auth))
        self._replicate()

    def _stored(self):
        for member in self.members:
            if member.diverged:
                member.store.repeat(self.store.changes.events[self.store.revision])
        self.append()

    def _replicate(self):
        index = self.index
        for member in self.members:
            if member.index < index and self.in_touch(member):
                lag = 0 if member is self.leader else self.rng.choice([0.001, 0.001, 0.02])
                lag += _SLOW_DISK_SECONDS * member.slow_disk
                self.loop.call_later(lag, self._apply, member, index)

    def _apply(self, member, index):
        if member.index < index and self.in_touch(member) and not member.lagging:
            member.has_applied(index)
            for session in list(member.sessions.values()):
                session.applied()
            self._wake()

    def _once_applied(self, member, action):
        index = self.index
        self.when(lambda: member.index >= index and self.in_touch(member), action)

    # Serving

    def serve(self, call):
        """Handle a call that has reached a running member. `call.reply` takes bytes or an error."""
        member = call.member
        if not call.path.startswith("/etcdserverpb."):
            call.reply(RpcError(Failure(Code.UNIMPLEMENTED, "unknown service")))
        elif _HAS_LEADER in call.metadata and member.leader is None:
            call.reply(refusal(Code.UNAVAILABLE, "no leader"))
        else:
            self._once_token_is_applied(call, lambda: self._dispatch(call))

    def _dispatch(self, call):
        member = call.member
        match call.method:
            case "Status":
                leader = member.leader.id if member.leader else 0
                status = _status(member.version, leader, member.term, self.first_index + member.index)
                call.reply(self.objection(call, None) or self.header_of(member) + status)
            case "Range" if call.request == _COUNT_OF_NOTHING:
                self._read(call, lambda revision: b"", b"health")
            case "MemberList" if call.request:
                self._read(call, lambda revision: self.roster.listed[1], None)
            case "MemberList":
                call.reply(self.objection(call, None) or self.header_of(member) + self._listed_by(member)[1])
            case method if method in CHANGES:
                self._propose(call, lambda: self._change_members(call), b"")
            case method if method in auth.CHANGES:
                self._propose(call, lambda: self.append(self.auth.after(method)) or b"", b"")
            case "Authenticate":
                self._propose(call, lambda: self._log_in(call), None)
            case "LeaseGrant":
                self._propose(call, self._grant, None)
            case "LeaseKeepAlive":
                lease = pb.LeaseRequest.FromString(call.request).id
                self._read(call, lambda revision: self._lease(lease), None)
            case method if method in _KEY_METHODS:
                txn = as_txn(method, call.request)
                if writes(txn):
                    self._propose(call, lambda: self._write(call, txn), first_key(txn))
                else:
                    read = self._read_locally if is_serializable(txn) else self._read
                    read(call, lambda revision: self._look_up(call, txn, revision), first_key(txn))
            case _:
                raise NotImplementedError(call.path)

    def serve_stream(self, stream, request):
        """Handle a message that has reached a running member. `stream.reply` may be called many times."""
        member = stream.member
        if stream not in member.sessions:
            if _HAS_LEADER in stream.metadata and member.leader is None:
                stream.reply(refusal(Code.UNAVAILABLE, "no leader"))
                return
            member.sessions[stream] = _SESSIONS[stream.method](self, stream)
        session = member.sessions[stream]
        self._once_token_is_applied(stream, lambda: stream.ended or session.take(request))

    def _once_token_is_applied(self, call, action):
        member, token = call.member, auth.token_in(call.metadata)
        # A token from beyond the log's end is another history's.
        if token and member.auth.enabled and member.index < auth.index_of(token) <= self.index:
            self.when(lambda: member.index >= auth.index_of(token), action)
        else:
            action()

    def objection(self, call, key):
        """The error for a caller who may not use `key`, by what the call's member has applied."""
        member = call.member
        if not member.auth.enabled:
            return None
        token = auth.token_in(call.metadata)
        text = member.auth.objection(token, key) if _knows_token(call) else auth.INVALID_TOKEN
        return text and auth.error(text)

    def header_of(self, member):
        return _header(self.id, member.id, member.term, member.revision)

    def _listed_by(self, member):
        if self.in_touch(member):
            member.listed = self.roster.listed
        return member.listed

    def _look_up(self, call, txn, revision):
        reply, _ = call.member.store.evaluate(txn, revision)
        return as_reply(call.method, reply).SerializeToString()

    def _change_members(self, call):
        reply, member_id = self.roster.change(call.method, call.request)
        self.log("commit of {}: member {}", call, member_id)
        self.append()
        self._on_write(call, member_id)
        return reply

    def _log_in(self, call):
        if not self.auth.enabled:
            raise refusal(Code.FAILED_PRECONDITION, "authentication is not enabled")
        token = f"{pb.AuthenticateRequest.FromString(call.request).name}.{self.index + 1}"
        self.append(self.auth.with_token(token))
        return pb.AuthenticateResponse(token=token).SerializeToString()

    def _grant(self):
        self._leases_granted += 1
        self.store.leases.add(self._leases_granted)
        self.append()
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

    def _read(self, call, read, key):
        member, term = call.member, call.member.term

        def finish():
            if member.term != term:
                call.reply(refusal(Code.UNAVAILABLE, "leader changed"))
            elif member.stale_reads and not call.is_direct:
                member.stale_reads -= 1
                self.log("{} is stale", call)
                self._read_locally(call, read, key, max(member.revision - 2, 1))
            else:
                self._read_locally(call, read, key)

        if self.in_touch(member) and member.index == self.index:
            finish()
        else:
            self._time_out(call)
            self.when(lambda: self.in_touch(member), lambda: self._once_applied(member, finish))

    def _read_locally(self, call, read, key, revision=None):
        revision = revision or call.member.revision
        result = self.objection(call, key) or self._run(call.member, lambda: read(revision), lambda: revision)
        call.reply(result)

    def _propose(self, call, write, key):
        """The member judges the token before it proposes. Rights are judged when the entry applies."""
        member = call.member
        if member.overloaded:
            call.reply(refusal(Code.UNKNOWN, "too many requests"))
            return
        logs_in = call.method == "Authenticate"
        if not (logs_in or _knows_token(call)):
            call.reply(auth.error(auth.INVALID_TOKEN))
            return
        known = member.auth
        token = auth.token_in(call.metadata) if known.enabled else None

        def write_if_allowed():
            if not logs_in and (text := self.auth.objection(token, key)):
                raise auth.error(text)
            if token and key and self.auth.enabled and known.revision < self.auth.revision:
                raise refusal(Code.INVALID_ARGUMENT, "revision of auth store is old")
            return write()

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
                    result = self._run(member, write_if_allowed, lambda: member.store.revision)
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

        self.loop.call_later(self.request_seconds, expire)

    def _run(self, member, operation, revision):
        try:
            body = operation()
        except RpcError as error:
            return error
        return _header(self.id, member.id, member.term, revision()) + body


def _knows_token(call):
    """A direct client uses its token on one member all the time, so it never expires there."""
    member, token = call.member, auth.token_in(call.metadata)
    return member.auth.knows(token) and (call.is_direct or token not in member.expired)


@cache
def _header(cluster_id, member_id, term, revision):
    """A reply's first field. Protobuf lets the others be appended."""
    header = pb.Header(cluster_id=cluster_id, member_id=member_id, revision=revision, raft_term=term)
    return pb.Reply(header=header).SerializeToString()


@cache
def _status(version, leader_id, term, index):
    """What a member says of itself, without asking the others."""
    status = pb.StatusResponse(
        version=version, leader=leader_id, raft_term=term, raft_index=index, raft_applied_index=index
    )
    return status.SerializeToString()
