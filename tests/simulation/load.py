"""The step `load`: many clients at once, whose calls chance picks. All go through the first proxy."""

import asyncio

from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import faults
from tests.simulation.callers import KEYS, any_request, call, join_and_leave
from tests.simulation.oracle import Operation, violation
from tests.simulation.roster import CHANGES
from tests.simulation.story import step, switches
from tests.simulation.stream_users import Renewer, Watcher

AMPLE_WINDOW_SECONDS = 30
_RECOVERY_SECONDS = 60


@step
async def load(play, seconds, *words, callers=0, joiners=0):
    """`callers` read and write, and `joiners` add a member, promote it and remove it."""
    play.client()
    busy = _Load(play, seconds)
    kinds = zip((Watcher, Renewer), switches(words, "watcher", "renewer"), strict=True)
    await play.meanwhile(busy.run([kind for kind, wanted in kinds if wanted], callers, joiners))
    play.endings.append(busy.finish)
    play.judges.append(busy.judge)


class _Load:
    def __init__(self, play, seconds):
        self._play, self._seconds, self._until = play, seconds, play.loop.time() + seconds

    async def run(self, kinds, callers, joiners):
        play = self._play
        play.etcd.store.apply(pb.TxnRequest(success=[pb.Op(put=pb.PutRequest(key=key)) for key in KEYS]))
        hasty = play.settings.retry_window < AMPLE_WINDOW_SECONDS
        self._users = [
            kind(play, needs_leader=play.rng.random() < 0.5, may_lose_leader=hasty) for kind in kinds
        ]
        await asyncio.gather(
            *(self._keep_doing(self._any_call) for _ in range(callers)),
            *(self._keep_doing(user.act) for user in self._users),
            *(self._join(f"http://joiner-{number}") for number in range(joiners)),
        )

    async def finish(self):
        """With the faults over, the proxy must serve again."""
        play = self._play
        async with asyncio.timeout(_RECOVERY_SECONDS):
            while not isinstance((await call(play, "Put", pb.PutRequest(key=b"/a"))).result, bytes):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        for user in self._users:
            await user.close()

    async def _join(self, url):
        await asyncio.sleep(self._play.rng.uniform(0, self._seconds))
        await join_and_leave(self._play, url)

    async def _keep_doing(self, action):
        """Actions overlap the faults, and the last one comes after whatever held the one before."""
        while True:
            await asyncio.sleep(self._play.rng.uniform(0, self._seconds / 5))
            last = self._play.loop.time() > self._until
            await action()
            if last:
                return

    async def _any_call(self):
        play = self._play
        await call(play, *any_request(play), patience=play.rng.choice([None] * 6 + [0.02, 0.3, 2]))

    def judge(self):
        play, settings = self._play, self._play.settings
        ample = settings.retry_window == AMPLE_WINDOW_SECONDS and settings.max_held_calls > 2
        provable = settings.exactly_once and play.told.isdisjoint(
            map(faults.name_of, faults.DESTROYING_PROOF)
        )
        for operation in play.users.values():
            if type(operation) is not Operation:
                continue
            wrong = violation(operation, play.etcd.store)
            # A change of members may rightly outlast the short join window.
            excused = operation.method in CHANGES or (
                operation.unknown and operation.is_write and not provable
            )
            if not wrong and ample and isinstance(operation.result, Failure) and not excused:
                wrong = f"needless error: {operation.result.message!r}"
            if wrong:
                play.complain(f"{operation.tag} ({operation.method}): {wrong}")
