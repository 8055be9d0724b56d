"""The receipt slots of this process, each lent to one copy at a time.

A slot's name is never used twice, and no value of it comes back. It is lent again only when its value is
known, no request that could change it is still on its way, and every member is sure to hold the same.

They are kept in etcd by rounds of upkeep. `woke` begins one, and each `Ask` in it ends with `answered` or
`failed`, until the step is a `Rest`.
"""

import itertools
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Final

from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.records import CallEnded, Emit, Problem
from etcd_retry_proxy._core.retry import methods, outcomes, receipts
from etcd_retry_proxy._core.retry.delivery import Hold, World
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.receipts import FREE, Skip, Slot
from etcd_retry_proxy._core.retry.settling import GiveBack
from etcd_retry_proxy._core.rpc import Caller, Failure
from etcd_retry_proxy._wire import etcd_pb2 as pb

_BATCH: Final = 32
_SPARE: Final = 4


def _own_call(method: Method) -> Method:
    """It is sent again until it is answered, so it must be safe to repeat."""
    return Method(method.path, "receipts", methods.REPEATABLE)


OWN_TXN: Final = _own_call(methods.TRANSACTION)
_CREATE: Final = replace(OWN_TXN, plan=methods.WRAPPED_WRITE)
"""It is never repeated. A late copy could bring a deleted slot back with its first value, and so let a fenced
write apply."""


@dataclass(frozen=True, slots=True)
class Ask:
    """Make this call under the proxy's own identity."""

    method: Method
    request: bytes


@dataclass(frozen=True, slots=True)
class Rest:
    """Call `woke` after this long or, unless the round has failed, once an event asks for upkeep."""

    seconds: float
    has_failed: bool = False


class _Chore(IntEnum):
    """A round does each once, so that a long queue of one kind cannot starve the others.

    Deletes come before the rest because a full database still takes them.
    """

    RENEW = auto()
    DELETE = auto()
    GRANT = auto()
    CREATE = auto()


def without_a_slot(
    world: World, caller: Caller, arrived_at: float, size: int, stats: CallEnded, now: float
) -> tuple[Hold, float] | Skip | Failure:
    """While no slot is free, a write is held until a time, goes without a receipt, or fails."""
    stats.trouble = stats.trouble or "no_slot"
    limit, failure = world.patience.limit_of(caller, arrived_at)
    if now < limit and (hold := world.hold(size, stats, now)):
        return hold, limit
    if world.cluster.view.routes[Route.LEADER] is not None:
        return Skip.NO_SLOT  # On a healthy cluster, the want of a slot must not fail a write.
    return outcomes.HOLD_FULL if now < limit else failure


class Slots:
    def __init__(self, prefix: str, limit: int, cluster: Cluster, emit: Emit, now: float) -> None:
        """`prefix` is this process's own."""
        self._names = (f"{prefix}{n}".encode() for n in itertools.count())
        self._limit, self._cluster, self._timing, self._emit = limit, cluster, cluster.timing, emit
        self._epoch = cluster.view.epoch
        self._members_may_disagree = False
        self._lent = 0
        self._fewest_free = 0
        self._free: list[Slot] = []
        self._retired: list[bytes] = []
        """The keys that are yet to be deleted."""
        self._generation = 0
        self._lease_id = 0
        self._obstacle: Skip | None = None
        self._renewed_at = self._shrunk_at = now
        self._batch = _BATCH
        self._chore = _Chore.RENEW
        self._keys: list[bytes] = []
        """Those that the round has deleted or created last."""
        self._keys_generation = 0

    def __len__(self) -> int:
        return len(self._free) + self._lent + len(self._retired)

    @property
    def obstacle(self) -> Skip | None:
        """Why etcd will not let us create slots."""
        return self._obstacle

    @property
    def is_worth_asking(self) -> bool:
        """Whether `borrow` has an answer."""
        return bool(self._free or self._obstacle)

    # Events that also say whether upkeep is due

    def borrow(self) -> tuple[Slot | Skip | None, bool]:
        """A slot, or why there will be none. None means that one is worth waiting for."""
        slot = None
        if self._free:
            self._lent += 1
            slot = self._free.pop()
            self._fewest_free = min(self._fewest_free, len(self._free))
        return slot or self._obstacle, len(self._free) <= _SPARE and self._obstacle is None

    def give_back(self, step: GiveBack) -> bool:
        slot = step.slot
        if step.was_lost and slot.generation == self._generation:
            self._retire_all()
        self._lent -= 1
        if step.value is None or slot.generation != self._generation or self._members_may_disagree:
            self._retired.append(slot.key)
        else:
            self._free.append(Slot(slot.key, step.value, slot.generation))
        return bool(self._retired)

    def cluster_changed(self) -> bool:
        generation = self._generation
        if self._epoch is not self._cluster.view.epoch:
            self._epoch = self._cluster.view.epoch
            self._lose_lease()
        # A diverged member can fail a compare that the others pass. It then keeps the slot's old value, and
        # would skip every later write on that slot too.
        diverged = any(member.state is State.DIVERGED for member in self._cluster.view.members)
        if diverged and not self._members_may_disagree:
            self._retire_all()
        self._members_may_disagree = diverged
        return generation != self._generation

    # Upkeep

    def woke(self, now: float) -> Ask | Rest:
        self._chore, self._keys = _Chore.RENEW, []
        if self._lease_id and now - self._renewed_at >= self._timing.slot_renewal:
            # One request and a half-close make a unary call of it.
            return self._about_the_lease(methods.KEEP_ALIVE)
        return self._next_chore(now)

    def answered(self, reply: bytes, now: float) -> Ask | Rest:
        match self._chore:
            case _Chore.RENEW:
                self._renewed_at = now
                if pb.LeaseResponse.FromString(reply).ttl <= 0:
                    self._lose_lease()
            case _Chore.DELETE:
                del self._retired[: len(self._keys)]
            case _Chore.GRANT:
                self._lease_id, self._renewed_at = pb.LeaseResponse.FromString(reply).id, now
            case _Chore.CREATE:
                if pb.TxnResponse.FromString(reply).succeeded and self._keys_generation == self._generation:
                    self._free += (Slot(key, FREE, self._generation) for key in self._keys)
                else:
                    self._retired += self._keys
        return self._next_chore(now)

    def failed(self, failure: Failure) -> Rest:
        if self._chore is _Chore.CREATE and outcomes.verdict_of(failure).outcome is outcomes.Outcome.UNKNOWN:
            self._retired += self._keys
        return Rest(self._adapt_to(failure), has_failed=True)

    def closed(self) -> Ask | None:
        """The proxy stops. Returns the call that removes every slot."""
        self._limit = 0
        return self._about_the_lease(methods.LEASE_REVOKE) if self._lease_id else None

    def _next_chore(self, now: float) -> Ask | Rest:
        if self._chore is _Chore.RENEW and now - self._shrunk_at >= self._timing.slot_shrink:
            # All but a batch of the slots that no write has needed since the last time.
            self._retire_oldest(max(self._fewest_free - _BATCH, 0))
            self._fewest_free, self._shrunk_at = len(self._free), now
        if self._chore < _Chore.DELETE and self._retired:
            self._chore, self._keys = _Chore.DELETE, self._retired[: self._batch]
            deletes = [pb.Op(delete=pb.DeleteRangeRequest(key=key)) for key in self._keys]
            return Ask(OWN_TXN, pb.TxnRequest(success=deletes).SerializeToString())
        if self._chore < _Chore.GRANT and not self._lease_id:
            self._chore = _Chore.GRANT
            grant = pb.LeaseGrantRequest(ttl=self._timing.slot_lease)
            return Ask(_own_call(methods.LEASE_GRANT), grant.SerializeToString())
        if self._chore < _Chore.CREATE and len(self._free) <= _SPARE and len(self) < self._limit:
            self._chore, self._keys_generation = _Chore.CREATE, self._generation
            self._keys = list(itertools.islice(self._names, min(self._batch, self._limit - len(self))))
            return Ask(_CREATE, receipts.create_slots(self._keys, self._lease_id))
        self._obstacle = None
        return Rest(0 if self._keys else self._timing.slot_renewal)

    def _adapt_to(self, failure: Failure) -> float:
        """Returns how long to pause. Writes may be waiting, so there is no pause when we have a remedy."""
        if failure.message == outcomes.LEASE_NOT_FOUND:
            self._lose_lease()
            return 0
        if failure.message in (outcomes.TOO_MANY_OPS, outcomes.TOO_LARGE) and self._batch > 1:
            self._batch //= 2
            return 0
        if outcomes.verdict_of(failure).retryable:
            return 0 if failure is outcomes.OUTCOME_UNKNOWN else self._timing.slot_retry
        denied = failure.message in outcomes.RIGHTS_ERRORS
        full = failure.message == outcomes.NO_SPACE
        self._obstacle = Skip.PERMISSION_DENIED if denied else Skip.NO_SPACE if full else Skip.NO_SLOT
        self._emit(Problem("cannot create receipt slots; writes follow the default rules", failure.message))
        return self._timing.slot_renewal

    def _about_the_lease(self, method: Method) -> Ask:
        return Ask(_own_call(method), pb.LeaseRequest(id=self._lease_id).SerializeToString())

    def _lose_lease(self) -> None:
        self._lease_id = 0
        self._retire_all()

    def _retire_all(self) -> None:
        self._generation += 1
        self._retire_oldest(len(self._free))

    def _retire_oldest(self, count: int) -> None:
        self._retired += (slot.key for slot in self._free[:count])
        del self._free[:count]
        self._fewest_free = min(self._fewest_free, len(self._free))
