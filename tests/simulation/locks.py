"""One lock, contended through three proxies and directly, under the faults of the other schedules.

`python -m tests.simulation.locks --seed N` replays one schedule, and `--count N` runs many.
"""

import asyncio
from collections import Counter

import click

from etcd_retry_proxy._core import records
from etcd_retry_proxy._core.metadata import HAS_LEADER
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.callers import Responder
from tests.simulation.world import World

_NAME, _PREFIX = b"lock", b"lock/"
_LOCK, _CAMPAIGN = "/v3lockpb.Lock/Lock", "/v3electionpb.Election/Campaign"
_UNLOCK, _OBSERVE = "/v3lockpb.Lock/Unlock", "/v3electionpb.Election/Observe"
_BUSY_SECONDS = 1.5
_FIRST_LEASE = 1000
_LONER = _FIRST_LEASE + 3


class Contest(World):
    """Odd seeds run with `--exactly-once`.

    A holder's key must stand first in every revision for as long as it holds. A waiter's key must stay. In
    the end everybody must get a turn, and a client that has given up must have left no key without cause.
    """

    patience_seconds = 120

    def set_up(self):
        for _ in range(3):
            self.add_sidecar(exactly_once=bool(self.seed % 2), retry_window=30)
        rng = self.rng
        self._faults = rng.choices((*faults.PASSING, self.pause_proxy), k=rng.randint(1, 4))
        if rng.random() < 0.3:
            self._faults.append(rng.choice((*faults.GRAY, faults.compaction)))
        self._holders, self._over, self._excuses = set(), False, 0
        stored = self.etcd.store.on_commit
        self.etcd.store.on_commit = lambda: (stored(), self._check_holders())

    async def story(self):
        observer = _Observer(self)
        leases = range(_FIRST_LEASE, _FIRST_LEASE + 5)
        self.etcd.store.leases.update(leases)
        turns = [
            *map(self._ask_again_and_again, leases[:3]),
            self._ask_once(_LONER),
            self._directly(leases[4]),
        ]
        contenders = asyncio.gather(*turns)
        try:
            await asyncio.gather(*map(self._strike, self._faults), asyncio.sleep(_BUSY_SECONDS))
            self.network.traps.clear()
            await asyncio.sleep(max(0, self.network.quiet_at - self.loop.time()))
            self._over = True
            await contenders
        finally:
            contenders.cancel()
        await observer.close()

    @property
    def line(self):
        keys = [kv for key, kv in self.etcd.store.history[-1].items() if key.startswith(_PREFIX)]
        return [kv.key for kv in sorted(keys, key=lambda kv: kv.create_revision)]

    # Faults

    async def pause_proxy(self, etcd, network):
        await self.rng.choice(self.sidecars).pause(faults.a_while(self.rng))

    async def _strike(self, fault):
        await asyncio.sleep(self.rng.uniform(0, _BUSY_SECONDS))
        self.log("fault: {}", fault.__name__)
        self.seen[fault.__name__] += 1
        await fault(self.etcd, self.network)

    # Contenders

    async def _ask_again_and_again(self, lease):
        while True:
            last = self._over
            patience = None if last else self.rng.choice([0.01, 0.05, 0.3, 2])
            if await self._take_turn(lease, patience) is True and last:
                self.etcd.store.revoke(lease)
                return
            await asyncio.sleep(self.rng.choice([0, 0.001, 0.05]))

    async def _ask_once(self, lease):
        """It keeps its lease, so nothing but the proxy takes its key out of the others' way.

        It has the last proxy to itself, so that any report of a key left in line is about its own.
        """
        await asyncio.sleep(self.rng.uniform(0, _BUSY_SECONDS))
        result = await self._take_turn(lease, self.rng.choice([0.01, 0.3, 1]))
        await self.until(lambda: self._over, self.patience_seconds)
        accounted_for = await self.until(lambda: _key_of(lease) not in self.line or self._excuses, 40)
        # A win and a cancellation can cross, on any connection.
        if not accounted_for and result is not False:
            self.complain(f"left behind: the key of {lease:x}, after {result}")
        self.etcd.store.revoke(lease)

    async def _directly(self, lease):
        """What a direct Lock and clientv3's Mutex do to the keys."""
        store, key = self.etcd.store, _key_of(lease)
        while not self._over:
            await self.until(self.etcd.leads, self.patience_seconds)
            store.apply(pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=key, lease=lease))]))
            await self.until(lambda: self.line[0] == key, self.patience_seconds, step=0.01)
            await self._hold(key)
            await self.until(self.etcd.leads, self.patience_seconds)
            store.apply(pb.TxnRequest(success=[pb.Op(delete=pb.DeleteRangeRequest(key=key))]))
            await asyncio.sleep(self.rng.uniform(0, 0.3))

    async def _take_turn(self, lease, patience):
        """True for a win, False for a win that came too late, None if it gave up, or else the `Failure`."""
        method, key = self.rng.choice([_LOCK, _CAMPAIGN]), _key_of(lease)
        result, came_late = await self._call(
            lease, method, pb.ContendRequest(name=_NAME, lease=lease), patience
        )
        self.log("{}: {}", key, "won" if isinstance(result, bytes) else result)
        if isinstance(result, Failure):
            self.seen[result.message] += 1
            if self.settings.exactly_once or result.message != "etcdserver: request timed out":
                self._needless(result, key)
        if not isinstance(result, bytes):
            self.seen["gave up"] += result is None
            return False if isinstance(came_late, bytes) else result
        await self._hold(key)
        held = self.etcd.store.history[-1].get(key)
        while isinstance(
            result := (await self._call(lease, _UNLOCK, pb.UnlockRequest(key=key), None))[0], Failure
        ):
            # A call that was given up can still adopt the key, under the Unlock.
            self.seen["an Unlock was asked again"] += 1
            if self.etcd.store.history[-1].get(key, held) == held:
                self._needless(result, key)
        return True

    def _needless(self, failure, key):
        # Overload is reported when the retry budget is spent.
        if failure.message != "etcdserver: too many requests":
            self.complain(f"needless error: {failure.message!r} for {key}")

    async def _call(self, lease, path, request, patience):
        """Its result, and what the proxy answered while the cancellation was on its way."""
        rng, responder = self.rng, Responder(self.loop)
        caller = Caller((HAS_LEADER,) * (rng.random() < 0.3))
        gives_up_at = patience and self.loop.time() + patience * rng.random()
        if rng.random() < 0.5:
            caller.deadline = gives_up_at
        sidecar = self.sidecars[2] if lease == _LONER else rng.choice(self.sidecars[:2])
        self.log("{} to {}: {}", path, sidecar, request)
        connection = sidecar.call(path, caller, request.SerializeToString(), responder, lambda: None)
        await asyncio.wait([responder.result], timeout=gives_up_at and gives_up_at - self.loop.time())
        if responder.result.done() and not (gives_up_at and self.loop.time() >= gives_up_at):
            connection.ended()
            return responder.result.result(), None
        connection.cancel()
        return None, responder.result.result() if responder.result.done() else None

    async def _hold(self, key):
        self.seen["won"] += 1
        self._holders.add(key)
        self._check_holders()
        await asyncio.sleep(self.rng.choice([0, 0.01, 0.01, 0.1, 0.5]))
        self._holders.remove(key)

    def _check_holders(self):
        if self._holders and list(self._holders) != self.line[:1]:
            self.complain(f"wrong holder: {sorted(self._holders)} hold, and the line is {self.line}")

    def emitted(self, sidecar, record):
        if isinstance(record, records.Problem) and "left in line" in record.what:
            self.seen[f"left in line{record.detail[record.detail.index(':') :]}"] += 1
            self._excuses += sidecar is self.sidecars[2]
            if self.settings.exactly_once and "unknown" in record.detail:
                self.complain(f"left behind: {record.detail}")
        super().emitted(sidecar, record)


class _Observer:
    """Each key that it is told of has stood first as it is told, and it never goes back."""

    writable = True

    def __init__(self, world):
        self._world, self._latest = world, (0, 0)
        self._connection = world.sidecars[0].stream(_OBSERVE, Caller(), self, lambda: None)
        self._connection.send(pb.LeaderRequest(name=_NAME).SerializeToString())

    def send(self, message):
        world, kv = self._world, pb.LeaderResponse.FromString(message).kv
        told = kv.create_revision, kv.mod_revision
        if told <= self._latest or not any(
            _first_in(keys) == kv for keys in world.etcd.store.history[told[1] :]
        ):
            world.complain(f"wrong leader: told {kv.key} of {told} after {self._latest}")
        self._latest = told
        world.seen["observed"] += 1

    def end(self, failure):
        if self._connection in self._world.sidecars[0].connections:
            self._world.complain(f"the Observe ended: {failure}")

    async def close(self):
        world, store = self._world, self._world.etcd.store
        store.apply(pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=_PREFIX + b"last"))]))
        revision = store.revision
        if not await world.until(lambda: self._latest == (revision, revision), 30):
            world.complain("the Observe missed the last leader")
        self._connection.cancel()


def _key_of(lease):
    return b"%s%x" % (_PREFIX, lease)


def _first_in(keys):
    line = (kv for key, kv in keys.items() if key.startswith(_PREFIX))
    return min(line, key=lambda kv: kv.create_revision, default=None)


@click.command()
@click.option("--seed", type=int, help="Replay this schedule, and print all that happened in it.")
@click.option(
    "--count", type=click.IntRange(1), default=1000, show_default=True, help="How many seeds to run."
)
def main(seed, count):
    """Exits with 1 on any violation."""
    seen, failed = Counter(), 0
    for number in range(count) if seed is None else [seed]:
        contest = Contest(number, traced=seed is not None).run()
        seen.update(contest.seen)
        failed += bool(contest.violations)
        for text in (*contest.trace, *(f"--seed {number}: {text}" for text in contest.violations[:3])):
            click.echo(text)
    for event, times in sorted(seen.items()):
        click.echo(f"{times:8}  {event}")
    click.echo(f"{failed} schedules with violations")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
