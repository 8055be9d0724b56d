"""The application behind one proxy, whose calls a story spells out one by one.

Each answer is held against what this client was told before, and against what a direct client gets.
"""

import asyncio
from dataclasses import dataclass, field

from etcd_retry_proxy._core.rpc import Caller
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation import auth
from tests.simulation.callers import KEYS, Responder
from tests.simulation.direct import DirectRead
from tests.simulation.network import TAG
from tests.simulation.oracle import Operation, violation
from tests.simulation.story import STEPS, StoryError, step, switches
from tests.simulation.watchers import Watch
from tests.simulation.witness import Witness

_DEADLINE_SECONDS = 3
_RECOVERY_SECONDS = 45
"""Past the 30 s for which a proxy waits for a cluster that has gone."""


@dataclass
class Ask(Operation):
    via: object = None
    started_at: float = 0
    sources: dict = field(default_factory=dict)
    """By reply, the member that gave it."""

    def answered_by(self, call, result):
        if isinstance(result, bytes):
            self.sources[result] = call.member


class Client:
    def __init__(self, play, sidecar):
        self.play, self.sidecar, self.witness = play, sidecar, Witness(play, sidecar)
        self.asks, self.watches = [], []
        self.tokens = {"root": auth.ROOT_TOKEN, "nobody": None, "alice": None}
        self._floor = (None, 0)
        """The history that it is told of, and the highest revision so far."""
        self._anchor = None
        """The member that acknowledged its last change of rights, when, and the rights that it made."""
        self._last_writer = None
        """The member that last answered a Txn. A reply that no member gave was made from a receipt there."""
        play.endings.append(self._finish)
        play.judges.append(self._judge)

    def start_over(self):
        """Its connection has broken. A direct client's next one could be to any member."""
        self._floor, self._anchor = (None, 0), None
        self.witness.restarted()

    def heard(self, call, result):
        self.witness.heard(call, result)
        if call.method == "Txn":
            self._last_writer = call.member
        if call.tag and hasattr(user := self.play.users[call.tag], "answered_by"):
            user.answered_by(call, result)

    def token_of(self, user):
        if user not in self.tokens:
            raise StoryError(f"the users are {', '.join(self.tokens)}")
        return self.tokens[user]

    def is_forbidden(self, token):
        """Whether a direct client is refused on the connection over which it made the same changes."""
        if self._anchor is None:
            return False
        member, since, rights = self._anchor
        current = member.etcd is self.witness.history and member.etcd.auth.revision == rights.revision
        return current and member.answers_since(since) and DirectRead(member, token).refused

    async def ask(self, path, request, token):
        play, loop = self.play, self.play.loop
        tag, method = f"call {len(play.users)}", path.rpartition("/")[2]
        if method == "Put":
            request.value = tag.encode()
        revision = play.etcd.store.revision
        ask = play.users[tag] = Ask(tag, method, request.SerializeToString(), revision, via=self.sidecar)
        ask.started_at, ask.over_at = loop.now, loop.now + _DEADLINE_SECONDS
        self.asks.append(ask)
        (history, floor), forbidden = self._floor, path.startswith("KV") and self.is_forbidden(token)
        rights = history and history.auth.revision
        local = method == "Range" and request.serializable
        twins = (
            [DirectRead(member, auth.ROOT_TOKEN) for member in history.members] if local and history else []
        )

        play.log("{}: {} {}", tag, method, request)
        responder = Responder(loop)
        caller = Caller(((TAG, tag), ("token", token))[: 1 + bool(token)], ask.over_at)
        connection = self.sidecar.call(
            f"/etcdserverpb.{path}", caller, ask.request, responder, lambda: responder.reply(None)
        )
        try:
            async with asyncio.timeout_at(ask.over_at):
                ask.result = await responder.result
            connection.ended()
        except TimeoutError:
            connection.cancel()
        ask.over_at, ask.last_revision = min(loop.now, ask.over_at), play.etcd.store.revision
        ending = "gave up" if ask.result is None else getattr(ask.result, "message", "answered")
        play.seen[ending] += 1
        if not isinstance(ask.result, bytes):
            play.log("{}: {}", tag, ending)
            return None

        source, revision = ask.sources.get(ask.result) or self._last_writer, ask.reply.header.revision
        play.log("{}: {} answered at revision {}", tag, source, revision)
        self.witness.served(source, revision, wrote=method == "Put")
        if source.etcd is history and not source.diverged:
            if forbidden and history.auth.revision == rights:
                play.complain(f"{tag} ({method}): more rights than a direct client: {source} accepted it")
            if revision < floor and (not local or self._could_do_better(ask, floor, twins)):
                play.complain(
                    f"{tag} ({method}): went back in time: {source} gave revision {revision} after {floor}"
                )
        if not source.diverged:
            self._floor = source.etcd, max(revision, self._floor[1] * (self._floor[0] is source.etcd))
        if method in auth.CHANGES:
            self._anchor = source, loop.now, source.auth
        return ask

    def _could_do_better(self, ask, floor, twins):
        return any(
            isinstance(twin.result, int)
            and twin.result >= floor
            and not twin.member.diverged
            and self.witness.reaches(twin.member, ask.started_at)
            for twin in twins
        )

    async def put(self, token=auth.ROOT_TOKEN):
        return await self.ask("KV/Put", pb.PutRequest(key=self.play.rng.choice(KEYS)), token)

    async def read(self, token=auth.ROOT_TOKEN, *, serializable=False):
        # A read of one key may be hedged, and a list may not.
        request = pb.RangeRequest(
            key=b"/a", range_end=self.play.rng.choice([b"", b"/c"]), serializable=serializable
        )
        return await self.ask("KV/Range", request, token)

    async def _finish(self):
        """In the end, the proxy must serve again, blame nobody wrongly, and complete every watch."""
        play, witness = self.play, self.witness
        if self.asks or self.watches:
            await play.until(lambda: any(etcd.leads() for etcd in play.histories), 3)
            await asyncio.sleep(0.05)
            deadline = play.loop.now + _RECOVERY_SECONDS
            while (owed := witness.owed()) and not (await self.read() and witness.history is owed):
                if play.loop.now > deadline:
                    play.complain(f"never served again: {owed.leader} leads a cluster that it should serve")
                    break
                await asyncio.sleep(0.1)
            if (
                not await play.until(lambda: not witness.blames_anyone_healthy, 15)
                and witness.wrongly_blamed()
            ):
                play.complain(f"kept blaming a healthy member: {witness.wrongly_blamed()}")
            for watch in self.watches if owed and witness.history is owed else ():
                if not await play.until(lambda watch=watch: not watch.owed(owed), 15):
                    play.complain(f"{watch.tag}: {watch.owed(owed)}")
        for watch in self.watches:
            watch.close()

    def _judge(self):
        play = self.play
        for watch in self.watches:
            watch.judge()
        # Only one history, which every member holds, gives each call one right answer.
        if len(play.histories) == 1 and not play.told & {"diverge", "stale-read"}:
            for ask in self.asks:
                exact = ask.method == "Put" or (
                    ask.method == "Range" and not pb.RangeRequest.FromString(ask.request).serializable
                )
                if exact and (wrong := violation(ask, play.etcd.store)):
                    play.complain(f"{ask.tag} ({ask.method}): {wrong}")


@step
async def put(play, count=1, *, user="root", via=1):
    client = play.client(via)
    for _ in range(count):
        await client.put(client.token_of(user))


@step
async def read(play, *words, user="root", via=1):
    client, (serializable,) = play.client(via), switches(words, "serializable")
    await client.read(client.token_of(user), serializable=serializable)


@step
async def watch(play, *words, user="root", via=1):
    """From the present revision, or `from-now` with none. The story does not wait for etcd's reply."""
    client, (from_now, needs_leader) = play.client(via), switches(words, "from-now", "needs-leader")
    client.watches.append(Watch(client, client.token_of(user), from_now=from_now, needs_leader=needs_leader))
    await asyncio.sleep(0.001)


@step
async def traffic(play, seconds, *words, count=16):
    """Each proxy gets about `count` calls in that time: both kinds of reads and, unless `read-only`, puts."""
    (read_only,), rng = switches(words, "read-only"), play.rng
    until = play.loop.now + seconds
    while play.loop.now < until:
        for client in play.clients.values():
            kind = rng.randrange(3 - read_only)
            await play.meanwhile(client.put() if kind == 2 else client.read(serializable=kind == 1))
        await asyncio.sleep(min(rng.uniform(0, 2 * seconds / count), until - play.loop.now))


@step
async def log_in(play, *, via=1):
    """As alice, who keeps the token whatever happens to it."""
    client = play.client(via)
    if ask := await client.ask("Auth/Authenticate", pb.AuthenticateRequest(name="alice"), None):
        for other in play.clients.values():
            other.tokens["alice"] = ask.reply.token


@step
async def expire_tokens(play, name, *names):
    for member in map(play.member, (name, *names)):
        member.expired |= member.auth.tokens


def _add_change(name, method):
    async def change(play, *, via=1):
        # The model reads no field of these requests.
        await play.client(via).ask(f"Auth/{method}", pb.AuthenticateRequest(name="alice"), auth.ROOT_TOKEN)

    STEPS[name] = change


for _name, _method in zip(
    ("enable-auth", "disable-auth", "change-password", "grant", "revoke"), auth.CHANGES, strict=True
):
    _add_change(_name, _method)
