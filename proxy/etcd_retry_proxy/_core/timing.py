"""The durations of policy, in one value that is handed to whatever judges by time."""

import math
from dataclasses import dataclass
from typing import Final

NEVER: Final = -math.inf
"""The time of something that has not happened."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    """Every field is in seconds. Raises ValueError if the fields are out of the order that the rules need."""

    # Probes
    probe_calm: float = 0.5
    probe_hurried: float = 0.1
    probe_leaderless: float = 0.02
    """The pauses between probes: when all is well, when something is changing, and when writes are held."""
    probe_spacing: float = 0.01
    """The shortest pause, however many events ask for a probe."""
    probe_timeout: float = 20
    """Past etcd's own request timeout, which is 15 s with a 5 s election timeout."""
    hurry_after_loss: float = 10
    hurry_after_delay: float = 1
    """How long probes stay quick after the leader was lost, and after a call or a read was late."""
    dial: float = 5
    balancer_dial: float = 1
    look_up: float = 10
    look_up_split: float = 2
    """The pauses between look-ups of a name in --endpoints, and of one that has several members."""
    own_pause: float = 0.05
    """A timer this late means that the proxy was not running."""
    removal: float = 1.5
    """A removed member runs on for a second, in which a Status call crashes it."""

    # Liveness
    overdue: float = 0.2
    longest_overdue: float = 2
    """The bounds of the time after which a small call or a probe is overdue."""
    stall: float = 0.9
    """A probe is stuck if one sent this much later, to another member, comes back first."""
    steady: float = 0.5
    """After an election members recover one by one. The first counts against the others only after this."""
    handover: float = 1
    """A leader that closes its connections is usually about to hand over, and would drop a forward."""
    new_term: float = 1
    """A proposal that survived a change of leader is answered well within this."""
    election: float = 3
    """With no leader for longer than this, the quorum counts as lost."""
    longest_election: float = 12
    """With an election timeout of 5 s. Only after this is a loss reported while enough voters may be up."""

    link_poll: float = 0.05
    quiet_link: float = 1
    """How long a connection may bring nothing before it is asked a cheap question."""
    dead_link: float = 1.25
    """Longer than TCP takes to get past two losses of one packet in a row."""

    # Latency
    latency_window: float = 5
    recent: float = 3
    """How long a slow read counts as a sign of what a member's reads take."""
    late_read: float = 0.15
    """A quicker read is never late, however quick the others are: distance must not make a member slow."""
    compared: float = 1
    """A read is compared with the other members' reads from this long before it."""
    slow_write: float = 0.25
    noticed_write: float = 0.075
    """A leader's writes are slow from the first. From the second, they are if they used to be far quicker."""
    writes_memory: float = 600
    slow_writes_memory: float = 6 * 3600
    """The time spent writing after which a new pace is the usual one, and the same for a far slower pace."""
    longest_counted_delay: float = 0.35
    slow_total: float = 1.4
    slow_span: float = 2
    """Delays persist when they add up to the total, each counted up to the longest, and cover the span."""
    slow_leader: float = 5
    """How long a leader stays slow after the last sign of it."""
    list_wait: float = 10
    """How long a verdict waits for an open list, whose size may explain the delays."""
    after_big_lists: float = 2
    first_penalty: float = 5
    longest_penalty: float = 300
    relapse: float = 60

    # History
    start_wait: float = 1
    """How long silent endpoints have to contradict the first answers."""
    silence: float = 3
    """A member that leaves a probe unanswered for this long no longer counts as answering."""
    probation: float = 10
    """How long a member's reads must agree to end a dispute. New writes hide a small lag from most reads."""
    disaster: float = 30
    """How long the served history must be gone before a minority of the voters can replace it."""

    # Calls
    deadline_slack: float = 0.05
    """Lets the caller's own timer fire first, so that it sees what a direct call would show it."""
    early_cancel: float = 0.05
    """A caller whose deadline passes cancels its call, up to this long before our copy of the deadline."""
    first_failover_pause: float = 0.004
    longest_failover_pause: float = 0.1
    first_backoff: float = 0.04
    longest_backoff: float = 1
    """The bounds of the pause before a retry. After a failover it only keeps a call from spinning."""
    budget_memory: float = 10
    sweep: float = 0.025
    """How often open calls are searched for overdue ones."""
    transfer: float = 10
    """How long a member that was given up may send nothing of a transfer that nobody else can take over."""
    replaceable_transfer: float = 0.5
    """The same for the reply to a read, when its client would get another member by asking again."""

    # Overload
    turn_per_call: float = 0.0005
    """Well above what a call costs, so that calls alone never make a turn long enough to allow more."""
    turn_pause: float = 0.02
    patient: float = 64
    """Calls with longer timeouts all share one lane."""
    hopeless: float = 0.25
    """A call with less time left is refused rather than started."""
    shedding_calm: float = 2
    shedding: float = 5
    """Refusals count as shedding once they have gone on for the second, with no gap longer than the first."""

    # Membership changes
    join_poll: float = 0.25
    join_answer: float = 0.3
    """Leaves time for etcd's refusal to reach the caller before its deadline."""
    first_join_attempt: float = 2
    member_update: float = 15
    """etcd has no timeout of its own here, and raft drops a change that overlaps another without a word."""

    # Locks and elections
    recipe_retry: float = 0.25
    prompt_withdrawal: float = 7
    """etcd's own request timeout, at its default settings."""
    late_claim: float = 30
    """How long after its caller's deadline a write may still be answered, so that it can be withdrawn."""
    last_withdrawals: float = 2

    # Streams
    progress: float = 3
    progress_retry: float = 0.01
    """How often a quiet watch asks for progress, and the first pause before it repeats a dropped request."""
    trial: float = 2
    """The time limit of the read that asks a member whether it would take a stream."""
    leave_ejected: float = 1
    leave_slow: float = 60
    """The pauses before a watch that no other member could resume asks again."""
    stay: float = 30
    """How long such a watch stays on an ejected member."""
    list_retry: float = 1
    """The pause before a streamed list looks for another member again."""

    # Planned work
    first_move_wait: float = 2
    """The shortest time from one change of leader to a request for the next."""
    command_wait: float = 20
    """How long `drain` and `undrain` wait for their member."""

    # Receipts
    inquiry_retry: float = 0.1
    inquiry: float = 1
    """A write that fell into doubt late still gets this long to be settled."""
    fallback_memory: float = 300
    """How long a write without a receipt is reported: enough for an alert to see a seldom writer."""
    slot_retry: float = 0.2
    slot_revoke: float = 2
    slot_lease: int = 60
    slot_renewal: float = 5
    slot_shrink: float = 30

    # The process
    login_retry: float = 5
    """The pause after a refused login. Checking a password costs the member about 100 ms of CPU."""
    certificate_poll: float = 1
    health_poll: float = 0.5
    shutdown_poll: float = 0.02
    top_grace: float = 5
    """A `top` that is suspended stops reading, and calls must not go on paying for it."""

    # Incidents
    incident_look_back: float = 2
    """Calls can stall, and even end, before a probe finds the cause."""
    incident_quiet: float = 2
    straggler: float = 60
    """How long an incident waits for a call that it caught. One with no deadline can hang for ever."""

    def __post_init__(self) -> None:
        for names in _ORDERS:
            values = [getattr(self, name) for name in names]
            if values != sorted(values):
                raise ValueError(f"these durations must not get shorter: {', '.join(names)}")


_ORDERS: Final = (
    ("probe_spacing", "probe_leaderless", "probe_hurried", "probe_calm", "start_wait", "silence", "disaster"),
    ("own_pause", "late_read", "overdue", "stall", "longest_overdue", "probe_timeout"),
    ("steady", "handover", "election", "hurry_after_loss", "longest_election"),
    ("noticed_write", "slow_write", "writes_memory", "slow_writes_memory"),
    ("longest_counted_delay", "slow_total", "slow_span", "recent", "latency_window"),
    ("first_penalty", "longest_penalty"),
    ("silence", "probation"),
    ("progress_retry", "leave_ejected", "trial", "progress", "stay", "leave_slow"),
    ("link_poll", "overdue", "quiet_link", "dead_link"),
    ("first_failover_pause", "first_backoff", "longest_failover_pause", "longest_backoff", "budget_memory"),
    ("sweep", "overdue", "replaceable_transfer", "list_retry", "transfer"),
    ("turn_per_call", "turn_pause", "hopeless", "shedding_calm", "shedding", "patient"),
    ("join_poll", "first_join_attempt", "member_update"),
    ("shutdown_poll", "recipe_retry", "last_withdrawals", "prompt_withdrawal", "late_claim"),
    ("deadline_slack", "inquiry_retry", "inquiry"),
    ("slot_retry", "slot_renewal", "slot_lease"),
    ("stall", "incident_look_back"),
    ("incident_quiet", "straggler"),
)
