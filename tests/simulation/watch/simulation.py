"""One seeded story of a client, the proxy's `WatchState` and three model members."""

import random

from etcd_retry_proxy._core.cluster.history import Epoch
from etcd_retry_proxy._core.streams.watch import WatchState
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.watch.guarantees import Client, require
from tests.simulation.watch.model import CLUSTER_ID, RELEASES, Member, Store, Stream

KEYS = (b"a", b"b", b"c", b"d")
UNWATCHED = b"z"
RANGES = ((b"a", b""), (b"c", b""), (b"a", b"c"), (b"a", b"e"), (b"a", b"e"), (b"q", b""), (b"c", b"a"))
PROGRESS = pb.WatchRequest(progress={})
PHASES, STEPS_PER_PHASE = 8, 60


class Simulation:
    def __init__(self, seed, releases=None):
        self.rng = rng = random.Random(seed)
        releases = releases or rng.choice([RELEASES[:1], RELEASES[:1], RELEASES[1:], RELEASES])
        self.store = Store()
        self.members = [Member(self.store, rng.choice(releases)) for _ in range(3)]
        self.client = Client(self.store, [member.release for member in self.members])
        self.state = WatchState(Epoch())
        self.member, self.stream = self.members[0], None

    def run(self):
        # Each story has rates of its own, so that some are idle, some lag and some never stop failing.
        rates = {
            self.write: 3,
            self.apply: 3,
            self.compact: 0.3,
            self.create: 1.5,
            self.cancel: 0.5,
            self.ask_progress: 2,
            self.tick: 1,
            self.fail: 0.4,
            self.outage: 0.2,
            self.fail_inside_a_response: 1,
            self.attach: 5,
            self.quorum_read: 5,
            self.send_request: 8,
            self.take_response: 10,
            lambda: self.stream and self.stream.sync(): 3,
            lambda: self.stream and self.stream.periodic_progress(): 0.5,
            lambda: self.stream and self.stream.send_control(): 6,
            lambda: self.stream and self.stream.send_from_channel(): 6,
        }
        weights = [rate * self.rng.choice((0.2, 1, 1, 3)) for rate in rates.values()]
        for _ in range(PHASES):
            # Races need a step to be held up while the others go on, so each phase stalls two.
            stalled = self.rng.sample(range(len(rates)), 2)
            in_phase = [0 if at in stalled else weight for at, weight in enumerate(weights)]
            for step in self.rng.choices(list(rates), in_phase, k=STEPS_PER_PHASE):
                step()
        self.check_liveness()

    def check_liveness(self):
        client, store = self.client, self.store
        self.settle()
        require(client.awaited is None and self.state.accepting, "Live")
        while any(watch.start > store.revision for watch in client.watches.values()):
            self.write()
        self.settle()
        require(not any(client.missing(watch, store.revision) for watch in client.watches.values()), "Live")
        require(len(self.stream.watchers) == len(client.watches), "Live")

        # A request for progress outlives a failover, on a cluster that has gone idle.
        self.ask_progress()
        self.fail()
        self.settle()
        require(not client.watches or client.progress == store.revision, "Live")

        # Quiet watches outlive a compaction and a failover.
        if all(member.release.sound_progress for member in self.members):
            alive = set(client.watches)
            for _ in range(3):
                store.write([UNWATCHED])
            self.settle()
            store.compact(store.revision)
            self.fail()
            self.settle()
            require(set(client.watches) == alive, "Live")

        # A delete that is compacted during an outage either arrives or cancels its watch.
        store.write(KEYS)
        self.settle()
        self.fail()
        store.write(deletes=KEYS)
        store.compact(store.revision)
        store.write(KEYS)
        self.settle()
        require(not any(client.missing(watch, store.revision) for watch in client.watches.values()), "Live")

    def settle(self):
        """Let everything that is under way finish, with no new fault."""
        self.attach()
        self.member.apply(self.store.revision)
        for _ in range(3):
            self.tick()
            for _ in range(10_000):
                self.quorum_read()
                self.stream.sync()
                stream = self.stream
                queued = self.state.to_member or stream.control or stream.channel or stream.wire
                if not (queued or stream.behind):
                    break
                self.send_request()
                stream.send_control()
                stream.send_from_channel()
                self.take_response()
            else:
                require(False, "Live")

    # The cluster

    def write(self):
        keys = self.rng.sample((*KEYS, UNWATCHED), self.rng.randint(1, 4))
        deletes = [key for key in keys if key in self.store.keys and self.rng.random() < 0.3]
        self.store.write([key for key in keys if key not in deletes], deletes)

    def apply(self):
        member = self.rng.choice([*self.members, self.member])
        member.apply(member.revision + self.rng.randint(1, 5))

    def compact(self):
        edges = [watch.through + 1 for watch in self.client.watches.values()]
        revision = self.rng.choice([self.store.revision - self.rng.randint(0, 6), *edges])
        if 0 < revision <= self.store.revision:
            self.store.compact(revision)

    # The client

    def create(self):
        rng = self.rng
        key, range_end = rng.choice(RANGES)
        create = pb.WatchCreateRequest(
            key=key,
            range_end=range_end,
            start_revision=rng.choice((0, max(self.store.revision + rng.randint(-8, 2), 1))),
            watch_id=rng.choice((0, 0, 1, rng.randint(1, 4))),
            filters=rng.choice(([], [], [0], [1])),
            prev_kv=rng.random() < 0.5,
            fragment=rng.random() < 0.5,
            progress_notify=rng.random() < 0.5,
        )
        if len(self.client.watches) < 5:
            self.request(pb.WatchRequest(create=create))

    def cancel(self):
        known = [*self.client.watches, *sorted(self.client.compacted)]
        self.request(pb.WatchRequest(cancel={"watch_id": self.rng.choice([*known, self.rng.randint(0, 9)])}))

    def ask_progress(self):
        self.request(PROGRESS)

    def request(self, request):
        if self.state.accepting:
            self.client.asked(request, self.store.revision)
            self.state.from_client(request.SerializeToString(), self.store.revision)
            self.deliver()

    def deliver(self):
        while self.state.to_client:
            self.to_client(pb.WatchResponse.FromString(self.state.to_client.popleft()))
        if not self.state.is_inside_revision:
            self.client.paused()

    def to_client(self, response):
        self.client.received(response, self.member.release)

    # The proxy's driver

    def tick(self):
        self.state.tick(self.store.revision)

    def fail(self):
        # A failure inside a revision would end the client's stream, and with it the run.
        while self.state.is_inside_revision:
            assert self.stream.wire, "the rest of the revision was lost"
            self.take_response()
        if self.stream:
            self.stream = self.member.stream = None
            self.client.failed_over()
            self.state.detach()
            self.deliver()

    def fail_inside_a_response(self):
        if self.stream and self.stream.wire and self.stream.wire[0].fragment:
            self.take_response()
            self.fail()

    def outage(self):
        """The cluster moves on while the stream has no member."""
        self.fail()
        self.write()
        self.compact()
        self.rng.choice(self.members).apply(self.store.revision)

    def attach(self):
        if not self.stream:
            self.member = self.rng.choice(self.members)
            self.stream = Stream(self.member, self.rng)
            self.state.attach(self.member.release.version, CLUSTER_ID)

    def quorum_read(self):
        if self.state.awaits_quorum_read:
            self.member.apply(self.store.revision)
            self.state.caught_up(self.member.revision)

    def send_request(self):
        if self.stream and self.state.to_member:
            self.stream.handle(self.state.to_member.popleft())

    def take_response(self):
        if self.stream and self.stream.wire:
            self.from_member(self.stream.wire.popleft())

    def from_member(self, response):
        self.state.take_response(response.SerializeToString())
        self.deliver()
