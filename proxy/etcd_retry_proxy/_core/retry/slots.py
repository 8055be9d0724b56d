"""The receipt slots of this process, each lent to one copy at a time.

A slot's name is never used twice, and no value of it comes back. It is lent again only when its value is
known, no request that could change it is still on its way, and every member is sure to hold the same.
"""

import itertools
from dataclasses import replace
from typing import Final

from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.delivery import Hold, World
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.retry.receipts import FREE, Skip, Slot
from etcd_retry_proxy._core.rpc import Caller, Failure


def own_call(method: Method) -> Method:
    """It is sent again until it is answered, so it must be safe to repeat."""
    return Method(method.path, "receipts", methods.REPEATABLE)


OWN_TXN: Final = own_call(methods.TRANSACTION)
CREATE: Final = replace(OWN_TXN, plan=methods.WRAPPED_WRITE)
"""It is never repeated. A late copy could bring a deleted slot back with its first value, and so let a fenced
write apply."""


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
    def __init__(self, prefix: str, cluster: Cluster) -> None:
        """`prefix` is this process's own."""
        self._names = (f"{prefix}{n}".encode() for n in itertools.count())
        self._cluster = cluster
        self._epoch = cluster.view.epoch
        self._members_may_disagree = False
        self._lent = 0
        self._fewest_free = 0
        self.free: list[Slot] = []
        self.retired: list[bytes] = []
        """The keys that are yet to be deleted."""
        self.generation = 0
        self.lease_id = 0
        self.obstacle: Skip | None = None
        """Why etcd will not let us create slots."""

    def __len__(self) -> int:
        return len(self.free) + self._lent + len(self.retired)

    def borrow(self) -> Slot | None:
        if not self.free:
            return None
        self._lent += 1
        slot = self.free.pop()
        self._fewest_free = min(self._fewest_free, len(self.free))
        return slot

    def give_back(self, slot: Slot, value: bytes | None) -> None:
        """`value` is what the slot holds now, or None if it must not be used again."""
        self._lent -= 1
        if value is None or slot.generation != self.generation or self._members_may_disagree:
            self.retired.append(slot.key)
        else:
            self.free.append(Slot(slot.key, value, slot.generation))

    def new_names(self, count: int) -> list[bytes]:
        return list(itertools.islice(self._names, count))

    def created(self, keys: list[bytes], generation: int) -> None:
        if generation == self.generation:
            self.free += (Slot(key, FREE, generation) for key in keys)
        else:
            self.retired += keys

    def cluster_changed(self) -> None:
        if self._epoch is not self._cluster.view.epoch:
            self._epoch = self._cluster.view.epoch
            self.lose_lease()
        # A diverged member can fail a compare that the others pass. It then keeps the slot's old value, and
        # would skip every later write on that slot too.
        diverged = any(member.state is State.DIVERGED for member in self._cluster.view.members)
        if diverged and not self._members_may_disagree:
            self.retire_all()
        self._members_may_disagree = diverged

    def lose_lease(self) -> None:
        self.lease_id = 0
        self.retire_all()

    def retire_all(self) -> None:
        self.generation += 1
        self._retire_oldest(len(self.free))

    def shrink(self, keep: int) -> None:
        """Retire all but `keep` of the slots that no write has needed since the last time."""
        self._retire_oldest(max(self._fewest_free - keep, 0))
        self._fewest_free = len(self.free)

    def _retire_oldest(self, count: int) -> None:
        self.retired += (slot.key for slot in self.free[:count])
        del self.free[:count]
        self._fewest_free = min(self._fewest_free, len(self.free))
