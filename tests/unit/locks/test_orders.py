"""One client with one lease, whose calls overlap in any order: it never loses a lock that it has won.

The proxy may learn at any later time that the client has given a call up, and a request that was reported
as lost may apply at any later time.
"""

import random

import pytest

from etcd_retry_proxy._core.locks import contest, line, release
from etcd_retry_proxy._core.locks.contest import Campaign, Lock
from etcd_retry_proxy._core.locks.recipe import Ask, Done, Pause, Watch
from etcd_retry_proxy._core.locks.release import Unlock
from etcd_retry_proxy._core.retry.outcomes import OUTCOME_UNKNOWN
from etcd_retry_proxy._core.rpc import Caller, Failure, Reply
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.store import Store, as_reply, as_txn, writes
from tests.support import delete_op, put_op

KEY, RIVAL = b"lock/b", b"lock/a"
SEEDS = range(2000)
TIMING = Timing()


def _method_of(ask):
    return ask.method.name.removeprefix("KV/")


def serve(store, ask):
    method = _method_of(ask)
    reply = as_reply(method, store.apply(as_txn(method, ask.request)))
    reply.header.revision = store.revision
    return reply.SerializeToString()


class Run:
    """One call inside a proxy."""

    def __init__(self, order, recipe):
        self.order, self.recipe = order, recipe
        self.step = self.reply = None
        self.has_caller = True
        self.take(recipe.begin(0))

    def take(self, steps):
        for step in steps:
            self.step, self.reply = step, None
            if isinstance(step, Reply | Failure):
                self.order.ended(self, step)
            if isinstance(step, Failure):
                self.leave()

    def leave(self):
        self.has_caller, self.recipe = False, self.recipe.left(0)
        if self.recipe is None:
            self.step = Done()
        else:
            self.take(self.recipe.begin(0))

    def moves(self):
        step, order = self.step, self.order
        if isinstance(step, Reply | Done):
            return
        if self.has_caller and self is not order.current:
            yield self.leave
        if isinstance(step, Ask):
            yield self.deliver if self.reply else self.apply
            if order.losses and writes(as_txn(_method_of(step), step.request)):
                yield self.lose
        elif isinstance(step, Pause):
            yield lambda: self.take(self.recipe.woke(0))
        elif isinstance(step, Watch) and RIVAL not in order.keys:
            yield lambda: self.take(self.recipe.watched(pb.WatchResponse(events=[pb.Event()]), 0))

    def apply(self):
        self.reply = serve(self.order.store, self.step)

    def deliver(self):
        self.take(self.recipe.answered(self.reply, 0))

    def lose(self):
        self.order.losses -= 1
        if not self.reply:
            self.order.late.append(self.step)
        self.take(self.recipe.failed(OUTCOME_UNKNOWN, 0))


class Order:
    def __init__(self, seed):
        self.rng, self.store = random.Random(seed), Store()
        self.store.leases.add(0xB)
        self.store.apply(pb.TxnRequest(success=[put_op(RIVAL)]))
        self.losses, self.calls = self.rng.choice([0, 1, 4]), self.rng.choice([2, 3, 6])
        self.runs, self.late, self.current = [], [], None
        self.holds, self.wins = False, 0

    @property
    def keys(self):
        return self.store.history[-1]

    def ended(self, run, result):
        if run is self.current:
            self.current = None
            self.holds = isinstance(run.recipe, Lock) and isinstance(result, Reply)
            self.wins += self.holds

    def call(self):
        self.calls -= 1
        if self.holds and self.rng.random() < 0.7:
            self.holds, recipe = False, Unlock(pb.UnlockRequest(key=KEY).SerializeToString(), Caller())
        else:
            request = pb.ContendRequest(name=b"lock", lease=0xB).SerializeToString()
            recipe = self.rng.choice([Lock, Campaign])(request, Caller(), TIMING)
        self.current = Run(self, recipe)
        self.runs.append(self.current)

    def moves(self):
        """Each actor, with one thing that it can do."""
        for run in self.runs:
            yield from ((run, move) for move in run.moves())
        if self.late:
            yield "late", lambda: serve(self.store, self.late.pop(self.rng.randrange(len(self.late))))
        if RIVAL in self.keys:
            yield "rival", lambda: self.store.apply(pb.TxnRequest(success=[delete_op(RIVAL)]))
        # An Unlock that is given up before it has read the key cannot be told from one that was sent later.
        current = self.current and self.current.recipe
        if self.calls and not (isinstance(current, Unlock) and current._revision is None):
            yield "client", self.call

    def is_safe(self):
        # Uneven speeds reach the orders in which one actor sleeps through all that another does.
        speeds = {}
        while moves := list(self.moves()):
            names = [(actor, move.__name__ in ("leave", "lose") and move.__name__) for actor, move in moves]
            weights = [speeds.setdefault(name, self.rng.choice([1, 0.3, 0.01, 0.001])) for name in names]
            self.rng.choices(moves, weights)[0][1]()
            if self.holds and (KEY not in self.keys or RIVAL in self.keys):
                return False
        return True


def test_a_winner_keeps_its_key_in_every_order():
    orders = [Order(seed) for seed in SEEDS]
    assert [seed for seed, order in enumerate(orders) if not order.is_safe()] == []
    assert sum(order.wins for order in orders) > len(orders) / 2


def withdrawal_deletes_by_name(patch):
    patch(line, "delete", lambda key, _, caller, behind=None: line.transaction([], [delete_op(key)], caller))


def key_adopted_in_first_place_is_withdrawn(patch):
    def left(lock, now):
        lock._wrote_in_first_place, lock._has_waited = False, True
        return real(lock, now)

    real = Lock.left
    patch(Lock, "left", left)


def adoption_does_not_require_the_key_ahead(patch):
    patch(line, "still_there", lambda kv: [])


def any_claim_wins(patch):
    def saw(lock, sight):
        if lock._joined and sight.own and not sight.ahead:
            lock._claim = sight.own.mod_revision
        return real(lock, sight)

    real = Lock._saw
    patch(contest.Lock, "_saw", saw)


def unlock_deletes_by_name(patch):
    def saw(unlock, read):
        (step,) = real(unlock, read)
        return [line.transaction([], [delete_op(KEY)], step.caller) if isinstance(step, Ask) else step]

    real = Unlock._saw
    patch(release.Unlock, "_saw", saw)


@pytest.mark.parametrize(
    "plant",
    [
        withdrawal_deletes_by_name,
        key_adopted_in_first_place_is_withdrawn,
        adoption_does_not_require_the_key_ahead,
        any_claim_wins,
        unlock_deletes_by_name,
    ],
)
def test_each_rule_is_needed(plant, monkeypatch):
    plant(monkeypatch.setattr)
    assert not all(Order(seed).is_safe() for seed in SEEDS)
