"""One seed's story: a few clients, a few faults, and then the oracle."""

import asyncio

from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.callers import KEYS, any_request, call, join_and_leave
from tests.simulation.oracle import Operation, violation
from tests.simulation.roster import CHANGES
from tests.simulation.stream_users import Renewer, Watcher
from tests.simulation.world import World

_BUSY_SECONDS = 0.4
_AMPLE_WINDOW_SECONDS = 30
_JOIN_WINDOW_SECONDS = 5


class Schedule(World):
    """Odd seeds run with `--exactly-once`. `only` limits the faults, and `flags` win over chance."""

    def __init__(self, seed, *, only=(), traced=False, **flags):
        super().__init__(seed, traced=traced)
        rng, self._flags = self.rng, flags
        self._faults = rng.choices(only or faults.PASSING, k=rng.randint(1, 4))
        for rare in (faults.GRAY, faults.DESTROYING_PROOF):
            if not only and rng.random() < 0.15:
                self._faults.append(rng.choice(rare))
        # The same number of steps is spread over the seconds that a gray fault takes to be judged.
        self._busy_seconds = _BUSY_SECONDS * (10 if set(self._faults) & set(faults.GRAY) else 1)

    def flags(self):
        return {
            "exactly_once": bool(self.seed % 2),
            "retry_window": self.rng.choice([_AMPLE_WINDOW_SECONDS] * 3 + [0.05, 0.3]),
            "max_held_calls": self.rng.choice([4096] * 7 + [2]),
            "join_window": _JOIN_WINDOW_SECONDS,
            **self._flags,
        }

    async def story(self):
        rng, etcd, network = self.rng, self.etcd, self.network
        etcd.store.apply(pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=key)) for key in KEYS]))
        hasty = self.settings.retry_window < _AMPLE_WINDOW_SECONDS
        users = [
            kind(self, needs_leader=rng.random() < 0.5, may_lose_leader=hasty) for kind in (Watcher, Renewer)
        ]
        joins = [f"http://joiner-{number}" for number in range(rng.choice([0, 0, 0, 1, 2]))]
        await asyncio.gather(
            *map(self._strike, self._faults),
            *(self._keep_doing(self._any_call) for _ in range(3)),
            *(self._keep_doing(user.act) for user in users),
            *(self._soon(join_and_leave, self, url) for url in joins),
        )

        # With the faults over, the proxy must serve again.
        network.traps.clear()
        etcd.full = False
        await asyncio.sleep(max(0, network.quiet_at - self.loop.time()))
        while not isinstance((await call(self, "Put", pb.PutRequest(key=b"/a"))).result, bytes):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for user in users:
            await user.close()

    async def _soon(self, job, *arguments):
        await asyncio.sleep(self.rng.uniform(0, self._busy_seconds))
        await job(*arguments)

    async def _strike(self, fault):
        await asyncio.sleep(
            self.rng.uniform(0, _BUSY_SECONDS if fault in faults.GRAY else self._busy_seconds)
        )
        self.log("fault: {}", fault.__name__)
        self.seen[fault.__name__] += 1
        await fault(self.etcd, self.network)

    async def _keep_doing(self, step):
        """Steps overlap the faults, and the last one comes after whatever held the one before."""
        while True:
            await asyncio.sleep(self.rng.uniform(0, self._busy_seconds / 5))
            last = self.loop.time() > self.started_at + self._busy_seconds
            await step()
            if last:
                return

    async def _any_call(self):
        await call(self, *any_request(self), patience=self.rng.choice([None] * 6 + [0.02, 0.3, 2]))

    def judge(self):
        settings = self.settings
        ample = settings.retry_window == _AMPLE_WINDOW_SECONDS and settings.max_held_calls > 2
        provable = settings.exactly_once and not set(self._faults) & set(faults.DESTROYING_PROOF)
        for operation in self.users.values():
            if not isinstance(operation, Operation):
                continue
            wrong = violation(operation, self.etcd.store)
            # A change of members may rightly outlast the short join window.
            excused = operation.method in CHANGES or (
                operation.unknown and operation.is_write and not provable
            )
            if not wrong and ample and isinstance(operation.result, Failure) and not excused:
                wrong = f"needless error: {operation.result.message!r}"
            if wrong:
                self.violations.append(f"{operation.tag} ({operation.method}): {wrong}")


def outcome(seed):
    """A schedule's violations and counts, in a form that can cross between processes."""
    schedule = Schedule(seed).run()
    return schedule.violations, schedule.seen
