"""One watch on the keys under `/`, judged against the true history and against direct clients' watches."""

from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.direct import DirectWatch
from tests.simulation.network import TAG

_NO_LEADER = "etcdserver: no leader"


class Watch:
    """A `ClientStream`."""

    writable = True

    def __init__(self, client, token, *, from_now, needs_leader):
        play = self._play = client.play
        self._client, self._token = client, token
        self.tag = f"stream {len(play.users)}"
        play.users[self.tag] = self
        etcd = self._etcd = client.witness.history or play.histories[-1]
        self._asked_at, self._asked_auth, self._asked_revision = play.loop.now, etcd.auth, etcd.store.revision
        self._forbidden = client.is_forbidden(token)
        self._through = None if from_now else max(self._asked_revision - 1, etcd.store.compacted)
        """It has had every event up to this revision."""
        self._revisions = set()
        self._carrier = None
        self._created = self.over = False
        self._unjudged = False
        """It has met a history that nobody could have told from its own."""
        start = 0 if from_now else self._through + 1
        create = pb.WatchCreateRequest(key=b"/a", range_end=b"/e", start_revision=start)
        metadata = (("token", token),) * bool(token) + (("hasleader", "true"),) * needs_leader
        self._twins = [DirectWatch(member, create, metadata) for member in etcd.members]
        self._request = create
        caller = Caller(((TAG, self.tag), *metadata))
        self._connection = client.sidecar.stream("/etcdserverpb.Watch/Watch", caller, self, self.close)
        self._connection.send(pb.WatchRequest(create=create).SerializeToString())

    def sent(self, call, now):
        pass

    def answered_by(self, call, result):
        if call.method == "Watch":
            self._carrier = call.member

    def pause(self):
        pass

    def resume(self):
        pass

    def send(self, message):
        response = pb.WatchResponse.FromString(message)
        self._play.log("{} gets {}", self.tag, response)
        if self.over:
            return
        if response.canceled:
            self._ended(response.cancel_reason or "compacted")
        elif response.created:
            self._begin(response.header.revision)
        elif response.events:
            self._take(response.events)

    def end(self, failure):
        self._connection.ended()
        if not self.over:
            self._ended(failure.message if failure else "OK")

    def close(self):
        self.over = True
        self._connection.cancel()
        for twin in self._twins:
            twin.close()

    def _begin(self, revision):
        self._created, carrier = True, self._carrier
        # A revision from one history says nothing in another.
        self._unjudged = carrier.diverged or (carrier.etcd is not self._etcd and self._through is not None)
        self._etcd = carrier.etcd
        if self._through is None:
            self._through = revision
        if self._forbidden and self._etcd.auth.revision == self._asked_auth.revision:
            self._broke(f"more rights than a direct client: {carrier} created the watch")

    def _take(self, events):
        carrier, names = self._carrier, [(e.kv.mod_revision, e.kv.key, e.kv.value) for e in events]
        self._client.witness.served(carrier)
        self._unjudged |= carrier.diverged
        if carrier.etcd is not self._etcd:
            self._follow(carrier.etcd)
        if self._unjudged or self.over:
            return
        first, last = names[0][0], names[-1][0]
        if not self._revisions and not self._request.start_revision:
            self._through = min(self._through, first - 1)
        due = self._etcd.store.changes.between(self._request, self._through + 1, last)
        if names != [(e.kv.mod_revision, e.kv.key, e.kv.value) for e in due]:
            self._broke(f"wrong events: {names} came after revision {self._through}")
        self._through = last
        self._revisions.update(name[0] for name in names)

    def _follow(self, new):
        old, self._etcd = self._etcd, new
        if not (self._unjudged or new.store.continues(old.store, self._through)):
            if self._client.witness.could_tell_apart(old, new):
                self._broke("missed a restore: the watch went on in another history")
            self._unjudged = True

    def _ended(self, why):
        self._play.seen[f"watch ended: {why.rpartition('desc = ')[2]}"] += 1
        etcd, twins = self._etcd, self._twins
        spared = not any(twin.failed or (twin.reconnected and why != _NO_LEADER) for twin in twins)
        if self._created:
            raced = (
                why == "compacted"
                and self._through < self._asked_revision
                and etcd.store.compacted > self._through
            )
        else:
            expired = any(self._token in member.expired for member in etcd.members)
            refused = not etcd.auth.knows(self._token) or etcd.auth.objection(self._token, b"/a")
            raced = expired or refused or etcd.auth.revision != self._asked_auth.revision
        if spared and not raced and not self._unjudged and not self._play.may_seem_restored():
            self._broke(f"ended a watch that direct clients kept: {why}")
        self.close()

    def owed(self, history):
        """Why the watch is not yet where it should be, now that `history` is served."""
        if self.over or self._unjudged:
            return None
        if not self._created:
            return "left a watch waiting: it was never created"
        if history is not self._etcd and not history.store.continues(self._etcd.store, self._through):
            told_apart = self._client.witness.could_tell_apart(self._etcd, history)
            return "missed a restore: the watch was never cancelled" if told_apart else None
        if history.store.changes.between(self._request, self._through + 1, history.store.revision):
            return f"left a watch waiting: it has nothing after revision {self._through}"
        return None

    def judge(self):
        """On one connection, a watch is in place before any write that is sent after it."""
        if self._created and not self._unjudged and len(self._play.histories) == 1:
            for ask in self._client.asks:
                later = ask.started_at > self._asked_at and ask.method == "Put" and len(ask.applied) == 1
                if (
                    later
                    and (revision := ask.applied[0][1]) <= self._through
                    and revision not in self._revisions
                ):
                    self._broke(f"missed a later write: {ask.tag} made revision {revision}")

    def _broke(self, what):
        self._play.complain(f"{self.tag}: {what}")
        self.close()
