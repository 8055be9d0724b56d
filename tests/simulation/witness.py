"""Judges which history a proxy serves, and which members it blames. It knows what the operator did.

It sees only what the members sent to the proxy, what the proxy's clients got, and the proxy's records.
"""

from etcd_retry_proxy._core.records import ClusterSummary

CALM_SECONDS = 5
"""When nothing has changed for this long, a proxy has had time to see how things are."""


class Witness:
    def __init__(self, play, sidecar):
        self._play, self._sidecar = play, sidecar
        self._served = []
        """Each history that has answered a client, again if it came back."""
        self._written = set()
        """The places in that list where a client's write was acknowledged."""
        self._served_since = 0
        self._provisional = False
        self._met = {}
        """When each member first answered this proxy."""
        self._shown = {}
        """By history, the highest term, index and revision that this process has been sent."""
        self._told_apart = {}
        self._blamed = []
        self._reigns_passed = 0

    @property
    def history(self):
        return self._served[-1] if self._served else None

    def restarted(self):
        """Call before the proxy starts again. It can know only what it has had the time to store."""
        # What is stored of a history must at least tell it from one that was never written to.
        self._shown = {etcd: (0, 0, min(revision, 2)) for etcd, (_, _, revision) in self._shown.items()}
        self._blamed, self._reigns_passed = [], 0
        if not (
            self._sidecar.settings.state_dir
            and self._sees_members()
            and self._had_time(self._served_since, 2)
        ):
            self._served, self._written, self._met = [], set(), {}

    def heard(self, call, result):
        member = call.member
        self._met.setdefault(member, self._play.loop.now)
        if call.shown and isinstance(result, bytes) and call.method in ("Range", "Status"):
            term, index, revision = call.shown
            index = (member.etcd.first_index + index) * (call.method == "Status")
            # A member that is cut off may have any term.
            shown = (term, index, revision) if member.etcd.in_touch(member) else (0, 0, 0)
            self._shown[member.etcd] = tuple(map(max, shown, self._shown.get(member.etcd, shown)))

    def reaches(self, member, since):
        """Whether the proxy has known the member, and could have asked it, from 2 s before `since` on."""
        play = self._play
        since -= 2 + 4 * play.network.look_up_seconds.get(member.machine, 0)
        return (
            self._met.get(member, since) < since
            and member.answers_since(since)
            and self._sidecar.running_since < since
        )

    def served(self, member, revision=0, *, wrote=False):
        """A client has got an answer or an event that came from this member."""
        old, new = self.history, member.etcd
        if new is not old:
            if old is None:
                there = [self._play.network.machines[machine] for machine in self._sidecar.machines]
                self._provisional = 2 * sum(m.etcd is new and not m.mute for m in there) <= len(there)
            elif wrong := self._fault_in_change(old, new):
                self._complain(f"{wrong}: {member} answered")
            if old is not None:
                self.could_tell_apart(old, new)
            self._served.append(new)
            self._served_since = self._play.loop.now
        term, index, highest = self._shown.get(new, (0, 0, 0))
        self._shown[new] = term, index, max(highest, revision * (not member.diverged))
        if wrote:
            self._written.add(len(self._served) - 1)
        if member.diverged and self._sees_majority(new):
            self._complain(f"served a diverged member: {member} answered")

    def _fault_in_change(self, old, new):
        if self._sidecar.settings.cluster_id not in (None, new.id):
            return "left the pinned cluster"
        if new in self._served and max(self._written, default=0) > self._served.index(new):
            return "went back to a history that it had left"
        alive = [m for m in old.members if m.healthy and self.reaches(m, self._play.loop.now)]
        if old.is_majority(alive) and not (self._provisional and len(self._served) == 1):
            return "left a live quorum"
        is_empty = self._has_data(old) and not self._has_data(new, of_its_own=True)
        if is_empty and self.could_tell_apart(old, new):
            return "served an empty cluster"
        return None

    def _has_data(self, etcd, *, of_its_own=False):
        """Receipts are no data. Nor, with `of_its_own`, is what this proxy wrote while it served another."""
        receipts, users = self._sidecar.settings.receipt_prefix.encode(), self._play.users
        inherited = etcd.entries[0].revision
        for revision, events in etcd.store.changes.events.items():
            for event in events:
                ask = users.get(event.kv.value.decode("latin-1"))
                ours = ask and ask.via is self._sidecar and ask.over_at > self._served_since
                if not (event.kv.key.startswith(receipts) or (of_its_own and ours and revision > inherited)):
                    return True
        return False

    def could_tell_apart(self, old, new):
        """Whether the new history, when a client first met it, had another ID or was visibly behind."""
        if (old, new) not in self._told_apart:
            now = (new.term, new.first_index + new.index, new.store.revision)
            behind = any(mark < shown for mark, shown in zip(now, self._shown.get(old, now), strict=True))
            self._told_apart[old, new] = behind or old.id != new.id
        return self._told_apart[old, new]

    def _had_time(self, since, seconds=CALM_SECONDS):
        return self._play.loop.now - max(since, self._sidecar.running_since) > seconds

    def _sees_members(self):
        return self._sidecar.settings.user or not any(e.auth.enabled for e in self._play.histories)

    def _sees_majority(self, etcd):
        now = self._play.loop.now
        sound = [m for m in etcd.members if etcd.in_touch(m) and not m.diverged and self.reaches(m, now)]
        return etcd.is_majority(sound) and self._had_time(etcd.changed_at, 3)

    def owed(self):
        """The history that the proxy must serve, now that the faults are over, if there is no doubt."""
        histories, ours = self._play.histories, self.history
        if len(histories) == 1:
            ours = histories[0]
        elif len(histories) == 2 and ours is histories[0] and all(member.off for member in ours.members):
            new = histories[1]
            # A history that answered beside ours is a wrong address, and no restore.
            beside = any(member.off_at > new.founded_at for member in ours.members)
            allowed = self._sidecar.settings.cluster_id in (None, new.id) and self._sees_members()
            ours = (
                new
                if allowed and not beside and new.entries[0].revision > 1 and self._has_data(new)
                else None
            )
        elif self._provisional or len(set(self._served)) < len(self._served):
            return None
        machines = self._play.network.machines
        listed = [machines[machine] for machine in self._sidecar.machines]
        reachable = any(m.etcd is ours and ours.in_touch(m) and not m.diverged for m in listed)
        return ours if reachable else None

    def emitted(self, record):
        if isinstance(record, ClusterSummary) and len(self._play.histories) == 1:
            machines = self._play.network.machines
            blamed = [
                machines[int(e.endpoint.rpartition(":")[2])]
                for e in record.endpoints
                if e.state == "diverged"
            ]
            self._blamed = [member for member in blamed if not member.diverged]
            if self._play.etcd.is_majority(self._blamed):
                self._complain(f"blamed a healthy majority: {self._blamed}")
            if record.leader_id:
                self._named_leader(int(record.leader_id, 16))

    def _named_leader(self, id_):
        """The proxy may miss a leader, but each that it names must have led after the one before."""
        ids = [member.id for member in self._play.etcd.leaders]
        if id_ in ids[self._reigns_passed :]:
            self._reigns_passed = ids.index(id_, self._reigns_passed)
        else:
            self._complain(f"went back to an earlier leader: {id_:x}")

    def wrongly_blamed(self):
        """The healthy members that count as diverged, though the majority can be asked."""
        return self._blamed if self._blamed and self._sees_majority(self._play.etcd) else []

    @property
    def blames_anyone_healthy(self):
        return bool(self._blamed)

    def _complain(self, text):
        self._play.complain(text)
