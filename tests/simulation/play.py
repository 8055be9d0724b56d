"""The driver: it carries out a story's steps in order, and then asks the oracles."""

import asyncio
import inspect

from etcd_retry_proxy._config.settings import Secret
from tests.simulation import clients, disasters, faults, load  # noqa: F401 - they add steps.
from tests.simulation.auth import Auth
from tests.simulation.member import Entry
from tests.simulation.story import STEPS, StoryError, bind, step, switches
from tests.simulation.world import World


class Play(World):
    patience_seconds = 600

    def __init__(self, story, *, traced=False):
        super().__init__(story.seed, traced=traced)
        self._error = None
        self._steps = [(line, *bind(line)) for line in story.lines]
        match self._steps:
            case [(_, function, [int(size), *_], _), *_] if function is cluster and size > 0:
                self.size = size
            case _:
                raise StoryError("the first step is the cluster's size, as in `cluster 3`")

    def run(self):
        super().run()
        if self._error:
            raise self._error
        return self

    def set_up(self):
        self.histories = [self.etcd]
        self.snapshot = None
        self.misleading = False
        """A diverged member is ahead, or is all that some proxy sees at first."""
        self.clients = {}
        """By proxy."""
        self.told = set()
        """The name of each step so far."""
        self.endings, self.judges = [], []
        """What steps leave to be done once the faults are over, and once the proxy is at rest."""
        self._background = []

    async def story(self):
        try:
            for line, function, arguments, options in self._steps:
                self.log("> {}", line)
                name = line.split()[0]
                self.seen[name] += 1
                self.told.add(name)
                await function(self, *arguments, **options)
        except StoryError as error:
            self._error = StoryError(f"`{line}`: {error}")
        await asyncio.gather(*self._background)
        self.network.traps.clear()
        self.etcd.full = False
        await asyncio.sleep(max(0, self.network.quiet_at - self.loop.time()))
        self.log("> the faults are over")
        await asyncio.gather(*(ending() for ending in self.endings))

    def judge(self):
        for judge in self.judges:
            judge()

    async def meanwhile(self, job):
        """Begin the job, and go on with the story."""
        self._background.append(asyncio.create_task(job))
        await asyncio.sleep(0)

    def member(self, name):
        """`m2` is the member on the second machine. `leader` and `follower` are of the newest history."""
        etcd = self.histories[-1]
        if name == "leader":
            return etcd.leader or etcd.members[0]
        if name == "follower":
            return next((member for member in etcd.members if member is not etcd.leader), etcd.members[0])
        for member in self.network.machines.values():
            if str(member) == name:
                return member
        raise StoryError(f"there is no {name}")

    def client(self, via=1):
        if via not in range(1, len(self.sidecars) + 1):
            raise StoryError(f"there is no proxy {via}")
        return self.clients[self.sidecars[via - 1]]

    def emitted(self, sidecar, record):
        super().emitted(sidecar, record)
        if sidecar in self.clients:
            self.clients[sidecar].witness.emitted(record)

    def may_seem_restored(self):
        """A proxy that has taken a diverged member for the cluster must make its clients start over too."""
        return len(self.histories) > 1 or self.misleading


@step
async def cluster(play, size, *words, election=None):
    (auth,), etcd = switches(words, "auth"), play.etcd
    etcd.election_seconds = election or etcd.election_seconds
    etcd.entries[0] = Entry(1, Auth(enabled=auth))
    for member in etcd.members:
        member.has_applied(0)


@step
async def proxy(play, *words, endpoints=None, **limits):
    """Start one. `login` gives it `--user`, `state` gives it `--state-dir`, and `pinned` `--cluster-id`."""
    known = ("exactly-once", "discover", "state", "login", "pinned")
    exactly_once, discover, state, login, pinned = switches(words, *known)
    if unknown := limits.keys() - {"retry_window", "join_window", "max_held_calls"}:
        raise StoryError(f"it has no option {unknown.pop()}")
    sidecar = play.add_sidecar(
        endpoints and tuple(play.member(name).machine for name in endpoints.split(",")),
        lambda sidecar, call, result: play.clients[sidecar].heard(call, result),
        exactly_once=exactly_once,
        discover=discover,
        state_dir=state,
        cluster_id=play.histories[-1].id if pinned else None,
        **({"user": "root", "password": Secret("password")} if login else {}),
        **limits,
    )
    play.clients[sidecar] = clients.Client(play, sidecar)


@step
async def wait(play, seconds):
    await asyncio.sleep(seconds)


@step
async def pause_proxy(play, seconds, *, via=1):
    await play.meanwhile(play.client(via).sidecar.pause(seconds))


@step
async def starve_proxy(play, seconds, *, via=1):
    """It stops for 400 ms and runs for 30 ms, over and over."""

    async def starve(sidecar, until):
        while play.loop.now < until:
            await sidecar.pause(0.4)
            await asyncio.sleep(0.03)

    await play.meanwhile(starve(play.client(via).sidecar, play.loop.now + seconds))


@step
async def restart_proxy(play, *, via=1):
    client = play.client(via)
    await client.sidecar.stop()
    client.start_over()
    client.sidecar.start()


@step
async def slow_name(play, name, seconds):
    """From now on, it takes that long to look the machine up."""
    play.network.look_up_seconds[play.member(name).machine] = seconds


@step
async def distance(play, name, seconds):
    """From now on, a round trip to the member takes that much longer."""
    play.member(name).distance = seconds / 2


def _add_fault(fault):
    """A fault that passes goes on beside the steps that follow it."""

    async def of_member(play, name, seconds):
        member = play.member(name)
        await play.meanwhile(fault(member.etcd, play.network, member, seconds))

    async def for_a_time(play, seconds):
        await play.meanwhile(fault(play.histories[-1], play.network, seconds))

    async def plain(play):
        await play.meanwhile(fault(play.histories[-1], play.network))

    further = len(inspect.signature(fault).parameters) - 2
    STEPS[faults.name_of(fault)] = (plain, for_a_time, of_member)[further]


for _fault in (*faults.PASSING, *faults.GRAY, *faults.DESTROYING_PROOF):
    _add_fault(_fault)
