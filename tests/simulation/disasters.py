"""Steps that change what is on the members' disks, or that keep a member down until further notice."""

import asyncio

from tests.simulation import faults
from tests.simulation.etcd import Etcd
from tests.simulation.member import Member
from tests.simulation.story import StoryError, step

_BUMP = 200


def _switch_off(play, member):
    play.network.hang_up(member)
    if not member.off:
        member.off, member.off_at = True, play.loop.now
    member.etcd.changed()


def _found(play, members, ids, **history):
    """Start a new history on the machines of these members, whose disks are lost."""
    for member in members:
        _switch_off(play, member)
    etcd = Etcd(play.rng, play.log, play.applied, ids, **history)
    etcd.election_seconds = play.etcd.election_seconds
    play.histories.append(etcd)
    play.network.machines |= {member.machine: member for member in etcd.members}


def _bootstrap(play, words, **history):
    """etcd derives its IDs from the peer URLs and the token, so the same flags give the same IDs."""
    members = list(dict.fromkeys(play.member(word) for word in words if word not in ("same-id", "bump")))
    if "same-id" in words and not members:
        members, offset = list(play.network.machines.values()), 0
    elif members and "same-id" not in words:
        offset = 0x100 * len(play.histories)
    else:
        raise StoryError("name some machines, or say same-id to take them all")
    ids = {member.machine: offset + member.machine for member in members}
    _found(play, members, ids, id_=play.etcd.id + offset, **history)


@step
async def stop(play, name, *names):
    for member in map(play.member, (name, *names)):
        _switch_off(play, member)


@step
async def start(play, name, *names):
    for member in map(play.member, (name, *names)):
        if member.off:
            member.off = member.dead = False
            member.etcd.changed()


@step
async def lead(play, name):
    member = play.member(name)
    if member.etcd.in_touch(member) and member is not member.etcd.leader:
        member.etcd.hand_to(member)


@step
async def snapshot(play):
    etcd = play.histories[-1]
    play.snapshot = etcd.store, etcd.store.revision, etcd.auth


@step
async def restore(play, *words):
    """The log starts again. `bump` stands for `--bump-revision --mark-compacted`."""
    if play.snapshot is None:
        raise StoryError("no snapshot was taken")
    source, revision, users = play.snapshot
    store = source.copy(revision)
    if "bump" in words:
        for _ in range(_BUMP):
            store.repeat([])
        store.compact()
    _bootstrap(play, words, store=store, users=users)


@step
async def wipe(play, *words):
    _bootstrap(play, words)


@step
async def force_new_cluster(play, name):
    """The member keeps its IDs and its log, and drops the others from its list."""
    member = play.member(name)
    store, index = (
        member.store.copy(member.revision),
        member.etcd.first_index + member.index + len(member.etcd.members),
    )
    history = {
        "id_": member.etcd.id,
        "store": store,
        "users": member.auth,
        "term": member.term + 1,
        "index": index,
    }
    _found(play, [member], {member.machine: member.id}, **history)


@step
async def join(play, name):
    """Wipe the machine, and add it to the newest history as a new member."""
    old, etcd = play.member(name), play.histories[-1]
    replaced = old if old in etcd.members else None
    staying = [member for member in etcd.members if member is not old and etcd.in_touch(member)]
    if not (etcd.leads() and etcd.is_majority(staying)):
        return  # etcd would refuse.
    _switch_off(play, old)
    new = play.network.machines[old.machine] = Member(
        etcd, old.id + 0x10000 * len(play.histories), old.machine
    )
    etcd.members = [*(member for member in etcd.members if member is not old), new]
    etcd.roster.replace(replaced, new)
    new.listed = etcd.roster.listed
    etcd.append()
    etcd.changed()


@step
async def put_directly(play, name, count=1):
    """Another client writes to that member's cluster, and not through a proxy."""
    etcd = play.member(name).etcd
    for _ in range(count if etcd.leads() else 0):
        etcd.store.put(b"/direct", b"%d %d" % (play.histories.index(etcd), etcd.store.revision))


@step
async def put_elsewhere(play, count=1):
    """Likewise, but to a key that nobody watches."""
    etcd = play.histories[-1]
    for _ in range(count if etcd.leads() else 0):
        etcd.store.put(b"/unwatched")


@step
async def diverge(play, name, drift):
    """The member crashes, and comes back with revisions that the others lack, or without some of theirs."""
    member = play.member(name)
    etcd = member.etcd
    if len(etcd.members) < 3 or any(other.diverged for other in etcd.members):
        raise StoryError("the healthy members must be a majority")
    if not drift or etcd.store.revision + drift < 1:
        raise StoryError("no member could be that far off")
    await play.meanwhile(faults.kill(etcd, play.network, member, 0.1))
    member.sessions.clear()
    play.misleading |= drift > 0 or any(sidecar.machines == (member.machine,) for sidecar in play.sidecars)
    member.store, member.drift = etcd.store.copy(etcd.store.revision + min(drift, 0)), drift
    for _ in range(drift):
        member.store.put(b"/stray")
    member.has_applied(etcd.index)
    await asyncio.sleep(0.1)


@step
async def stale_read(play, name):
    play.member(name).stale_reads = 1


@step
async def compact(play):
    play.histories[-1].store.compact()
