"""Makes up a story from a seed. Each kind of schedule draws on the steps that bear on one of the promises."""

import inspect
import random

from tests.simulation import faults
from tests.simulation.load import AMPLE_WINDOW_SECONDS
from tests.simulation.story import Story

_BUSY_SECONDS = 0.4


class _Author:
    def __init__(self, seed, sizes):
        # The play's own generator starts from the bare seed.
        self.rng, self.lines, self.proxies = random.Random(f"story {seed}"), [], 0
        self.size = self.rng.choice(sizes)
        self.all = [f"m{number}" for number in range(1, self.size + 1)]

    def say(self, *words):
        self.lines.append(" ".join(str(word) for word in words if word))

    def maybe(self, chance, word):
        return word if self.rng.random() < chance else ""

    def any(self, *choices):
        return self.rng.choice(choices)

    def member(self):
        """The first endpoint gets the reads and the watches, and the leader the writes."""
        return self.any("m1", "m1", "leader", "follower", self.any(*self.all))

    def machines(self):
        some = sorted(self.rng.sample(self.all, self.rng.randint(1, self.size)))
        return " ".join(self.any(self.all[:1], self.all[1:] or self.all, self.all, some))

    def via(self):
        return self.maybe(0.3 * (self.proxies > 1), "via=2")

    def proxy(self, *words):
        """With all members as endpoints, or as `kubeadm-patches` writes it."""
        self.proxies += 1
        local = f"endpoints=m{min(self.proxies, self.size)}"
        reach = self.any("", "", "state", f"{local} discover", f"{local} discover state")
        self.say("proxy", reach, self.maybe(0.3, "exactly-once"), *words)

    def draw(self, count, *choices):
        """Each choice is a weight, and a function that gives a step's words."""
        weights, makers = zip(*choices, strict=True)
        for make in self.rng.choices(makers, weights, k=count):
            if words := make():
                self.say(*words)

    def proxy_trouble(self):
        return *self.any(("restart-proxy",), ("pause-proxy", self.any(0.3, 2, 5))), self.via()


def calls(seed, only=(), users=None, **flags):
    """Many clients, and a few short faults. Odd seeds run with `--exactly-once`.

    `only` limits the faults. `users`, the words of the step `load`, and `flags` win over chance.
    """
    author = _Author(seed, [3] if only else [1, 3, 3, 3, 3, 3, 3, 5])
    rng = author.rng
    chosen = rng.choices(only or faults.PASSING, k=rng.randint(1, 4))
    for rare in (faults.GRAY, faults.DESTROYING_PROOF):
        if not only and rng.random() < 0.15:
            chosen.append(rng.choice(rare))
    # The same number of calls is spread over the seconds that a gray fault takes to be judged.
    seconds = _BUSY_SECONDS * (10 if set(chosen) & set(faults.GRAY) else 1)
    flags = {
        "exactly_once": bool(seed % 2),
        "retry_window": rng.choice([AMPLE_WINDOW_SECONDS] * 3 + [0.05, 0.3]),
        "max_held_calls": rng.choice([4096] * 7 + [2]),
        "join_window": 5,
        **flags,
    }
    receipts = "exactly-once" * flags.pop("exactly_once")
    author.say("cluster", author.size)
    author.say("proxy", receipts, *(f"{name.replace('_', '-')}={value}" for name, value in flags.items()))
    author.say("load", seconds, users or f"watcher renewer callers=3 joiners={author.any(0, 0, 0, 1, 2)}")
    now = 0
    times = [rng.uniform(0, _BUSY_SECONDS if fault in faults.GRAY else seconds) for fault in chosen]
    for at, fault in sorted(zip(times, chosen, strict=True), key=lambda pair: pair[0]):
        author.say("wait", f"{at - now:.3f}")
        now, takes = at, inspect.signature(fault).parameters
        gray = fault in faults.GRAY
        victim = author.any(*author.all) if rng.random() < (0.75 if gray else 0.25) else "leader"
        length = (faults.a_long_while if gray else faults.a_while)(rng)
        author.say(faults.name_of(fault), victim * ("member" in takes), length * ("seconds" in takes))
    return Story(seed, tuple(author.lines))


def reads(seed):
    """Members that fall behind for longer, and clients that read from whichever is left."""
    a = _Author(seed, [1, 3, 3, 3, 5])
    a.say("cluster", a.size)
    for _ in range(a.any(1, 1, 2)):
        a.proxy()
    a.say("traffic", a.any(1, 3))
    for _ in range(a.rng.randint(2, 5)):
        a.draw(
            a.any(1, 1, 2),
            (8, lambda: (a.any("partition", "lag", "freeze", "kill"), a.member(), a.any(0.3, 2, 6, 12))),
            (1, lambda: ("lead", a.member())),
            (1, lambda: ("join", a.member())),
            (1, lambda: ("slow-name", a.member(), a.any(0.3, 1))),
            (1, a.proxy_trouble),
        )
        a.say("traffic", a.any(0.3, 1, 3))
    return Story(seed, tuple(a.lines))


def divergence(seed):
    """One member holds other data than the rest, or gives one old answer."""
    a = _Author(seed, [3, 3, 3, 5])
    a.say("cluster", a.size)
    a.proxy()
    a.say("put 6")
    a.say("watch")
    a.say("wait", a.any(0.1, 2))
    victim = a.any("m1", a.any(*a.all))
    a.say(*a.any(("stale-read", victim), *(("diverge", victim, drift) for drift in ("+1", "+5", "-1", "-5"))))
    for _ in range(a.rng.randint(1, 4)):
        a.say(*a.any(("wait", 2), ("traffic", 1), ("traffic", 6), ("traffic", 6, "read-only")))
        a.draw(
            a.any(1, 2),
            (3, lambda: ("lead", a.any(victim, a.member()))),
            (3, a.proxy_trouble),
            (2, lambda: (a.any("partition", "freeze", "kill"), a.member(), a.any(0.3, 2, 6))),
            (1, lambda: ("put-directly", "m1", a.any(1, 10))),
            (1, lambda: ("join", victim)),
        )
    a.say("traffic", 6, a.maybe(0.5, "read-only"))
    return Story(seed, tuple(a.lines))


def histories(seed):
    """An operator restores, wipes and forces members, and old machines come back."""
    a = _Author(seed, [1, 3, 3, 3, 3, 5])
    auth = a.maybe(0.2, "auth")
    a.say("cluster", a.size, auth)
    a.proxy(auth and a.maybe(0.5, "login"), a.maybe(0.15, "pinned"))
    a.say("put 2")
    a.say("snapshot")
    a.say("watch")
    a.say(a.maybe(0.5, "handover") or "put 3")
    a.say("traffic", 3)

    def disaster():
        """Returns the machines that it leaves stopped."""
        stopped = a.any("", " ".join(a.all), " ".join(a.all), a.machines())
        machines = a.any("m1", "m1", a.machines(), "same-id", "same-id")
        restore = ("restore", machines, a.maybe(0.2, "bump"))
        if stopped:
            a.say("stop", stopped)
        a.say(*a.any(restore, restore, ("wipe", machines), ("force-new-cluster", a.any("m1", a.member()))))
        if a.rng.random() < 0.3:
            a.say("put-directly leader", a.any(1, 30, 30))
        return stopped if machines != "same-id" else ""

    def go_on(*seconds):
        a.draw(
            a.any(0, 0, 1, 2),
            (1, lambda: (a.any("stop", "start"), a.machines())),
            (1, lambda: ("put-directly", a.member(), a.any(1, 30))),
            (1, lambda: ("join", a.any(*a.all))),
            (2, a.proxy_trouble),
            (1, lambda: a.proxies < 2 and a.proxy("exactly-once", auth and "login")),
            (1, lambda: ("watch", a.via())),
        )
        a.say("traffic", a.any(*seconds), a.maybe(0.2, "read-only"))

    for _ in range(a.any(1, 1, 1, 2)):
        stopped = disaster()
        # A proxy waits 30 s for a cluster that has gone.
        go_on(1, 6, 40 if stopped else 6, 40 if stopped else 3)
        if stopped and a.rng.random() < 0.7:
            a.say("start", stopped)
            go_on(6)
    return Story(seed, tuple(a.lines))


def rights(seed):
    """Rights change while members lag, and clients go on with the tokens that they have."""
    a = _Author(seed, [1, 3, 3, 3, 3, 5])
    auth = a.maybe(0.6, "auth")
    a.say("cluster", a.size, auth)
    for _ in range(a.any(1, 1, 1, 2)):
        a.proxy(a.maybe(0.5, "login"))
    a.say("put")
    a.say("log-in")
    a.say("wait", a.any(0.1, 1.5))

    def user():
        return a.any("as=alice", "as=alice", "as=nobody")

    for _ in range(a.rng.randint(1, 4)):
        a.draw(
            a.any(1, 1, 2),
            (6, lambda: (a.any("freeze", "lag"), a.member(), a.any(0.1, 0.3, 0.3, 2))),
            (1, lambda: (a.any("partition", "kill"), a.member(), a.any(0.3, 2))),
            (1, lambda: ("expire-tokens", a.machines())),
            (1, lambda: ("log-in", a.via())),
        )
        a.say(
            a.any(
                "enable-auth",
                "enable-auth",
                "change-password",
                "change-password",
                "revoke",
                "grant",
                "disable-auth",
                "log-in",
            ),
            a.via(),
        )
        a.draw(
            a.rng.randint(1, 3),
            (2, lambda: ("read", a.maybe(0.7, "serializable"), user(), a.via())),
            (1, lambda: ("put", user(), a.via())),
            (2, lambda: ("watch", a.maybe(0.3, "from-now"), user(), a.via())),
        )
        a.say("traffic", a.any(0.3, 1))
    return Story(seed, tuple(a.lines))


def watches(seed):
    """Watches begin and go on among pauses, outages, compactions and tokens that expire."""
    a = _Author(seed, [1, 3, 3, 3, 5])
    auth = a.maybe(0.3, "auth")
    a.say("cluster", a.size, auth)
    a.proxy(auth and a.maybe(0.5, "login"))
    a.say("put 2")
    if auth:
        a.say("log-in")
    a.say("wait", a.any(0.1, 1.5))
    a.draw(
        a.rng.randint(4, 12),
        (4, lambda: ("watch", a.maybe(0.6, "from-now"), a.maybe(0.3, "needs-leader"), auth and "as=alice")),
        (
            4,
            lambda: (
                a.any("freeze", "freeze", "lag", "partition", "kill"),
                a.member(),
                a.any(0.3, 0.3, 2, 4),
            ),
        ),
        (0.3, lambda: ("kill", a.member(), 15)),
        (4, lambda: ("put",)),
        (3, lambda: ("wait", a.any(0.05, 0.2, 1, 3))),
        (1, lambda: ("put-elsewhere", a.any(1, 5))),
        (1, lambda: ("compact",)),
        (1 * bool(auth), lambda: ("expire-tokens", a.machines())),
        (0.5, lambda: ("pause-proxy", a.any(0.3, 2))),
    )
    return Story(seed, tuple(a.lines))


KINDS = {kind.__name__: kind for kind in (calls, reads, divergence, histories, rights, watches)}
_MIX = (*KINDS.values(), *[calls] * 24)
"""The other kinds last far longer, so this gives `calls` about half of the time."""


def schedule(seed, kind=None):
    """With no kind, each gets its share of the seeds, odd and even alike."""
    return (KINDS[kind] if kind else _MIX[seed // 2 % len(_MIX)])(seed)
