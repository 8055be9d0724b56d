"""How records become incidents, and which calls count toward each. There is no clock here."""

import pytest

from etcd_retry_proxy._core import incidents
from etcd_retry_proxy._core import records as r
from etcd_retry_proxy._core.cluster.report import State
from etcd_retry_proxy._core.incidents import Incidents, Kind
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.rpc import Code, Failure
from etcd_retry_proxy._core.timing import Timing


class Night:
    """Three members, a, b and c, of which a leads."""

    def __init__(self):
        self.now, self.ended = 0.0, []
        self.incidents = Incidents(lambda: 1000 + self.now, Timing())
        self.see("", writable=False, a="probing", b="probing", c="probing")
        self.see("a")

    def see(self, leader, *, writable=True, leader_is_slow=False, voters=None, **states):
        endpoints = tuple(
            r.EndpointSummary(m, State(states.get(m, "serving")), member_id=m * (states.get(m) != "down"))
            for m in "abc"
        )
        self.tell(r.ClusterSummary("1", leader, 2, writable, endpoints, leader_is_slow, voters=voters))

    def tell(self, record):
        self.incidents.record(record, self.now)

    def wait(self, seconds, *, oldest_call_from=None, **levels):
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            if oldest_call_from is not None:
                levels["longest_wait_seconds"] = self.now - oldest_call_from
            if incident := self.incidents.tick(r.Levels("", 0, 0, 1, 1, 0, 0, {}, **levels), self.now):
                self.ended.append(incident)

    def only(self):
        self.wait(3)
        (incident,) = self.incidents.history()
        assert self.ended == [incident]
        return incident


@pytest.fixture
def night():
    return Night()


def test_a_start_and_a_quiet_night_are_no_incident(night):
    night.incidents.waited(3)
    night.wait(60)
    assert night.incidents.history() == ()


def test_a_leaders_death_is_one_incident_with_all_that_it_cost(night):
    night.wait(10)
    night.see("a", writable=False, a="down")
    night.see("", writable=False, a="down", b="no_leader", c="no_leader")
    night.tell(r.Retried("KV/Put", "no_leader", "b"))
    night.wait(4)
    assert night.incidents.history()[0].ongoing
    night.see("b", a="down")
    night.tell(r.StreamResumed("Watch/Watch", "down", "b"))
    night.tell(r.CallEnded("KV/Put", None, 4.1, trouble="no_leader"))
    night.incidents.waited(4.1)
    for failure in (
        outcomes.OUTCOME_UNKNOWN,
        outcomes.CALLER_GAVE_UP,
        Failure(Code.NOT_FOUND, outcomes.LEASE_NOT_FOUND),
    ):
        night.tell(r.CallEnded("KV/Put", failure, 0.1))

    incident = night.only()
    assert (incident.kind, incident.time, incident.leaders) == (Kind.ELECTION, 1010, ("a", "b"))
    assert incident.troubled_at - incident.began_at == 4
    assert incident.effects == incidents.Effects(4.1, absorbed=1, errors=1, retries=1, streams_resumed=1)
    assert [event.detail for event in incident.events if event.kind is Kind.EJECTION] == ["a down"]
    assert incident.events[-1].detail == "from a to b"


def test_a_stall_that_ended_just_before_its_cause_was_found_counts_and_an_older_one_does_not(night):
    night.incidents.waited(9)
    night.wait(5)
    night.incidents.waited(1)
    night.wait(1)
    night.see("b")
    incident = night.only()
    assert (incident.kind, incident.effects.longest_wait_seconds) == (Kind.LEAD_MOVED, 1)


def test_a_frozen_leader_that_was_replaced_before_it_was_ejected_did_not_hand_over(night):
    night.see("b")
    night.see("b", a="stalled")
    assert night.only().kind is Kind.ELECTION


def test_it_lasts_until_the_calls_that_it_caught_have_ended(night):
    night.see("b")
    night.wait(7, oldest_call_from=-0.1)
    assert not night.ended
    night.tell(r.CallEnded("KV/Put", outcomes.OUTCOME_UNKNOWN, 7.1))
    effects = night.only().effects
    assert (effects.longest_wait_seconds, effects.errors) == (7.1, 1)


@pytest.mark.parametrize(("call_from", "seconds"), [(0.1, 2.5), (-1, Timing().straggler)])
def test_neither_a_later_call_nor_one_that_never_ends_keeps_it_open(night, call_from, seconds):
    night.see("b")
    night.wait(seconds, oldest_call_from=call_from)
    assert night.ended


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (lambda night: night.tell(r.Restored(5, 90)), Kind.RESTORE),
        (lambda night: night.tell(r.Shed("held_calls")), Kind.SHEDDING),
        (lambda night: night.tell(r.Overloaded("KV/Put", 3)), Kind.SHEDDING),
        (lambda night: night.see("a", c="slow"), Kind.EJECTION),
        (lambda night: night.see("a", c="no_leader"), Kind.EJECTION),
        (lambda night: (night.see("a", leader_is_slow=True), night.see("a")), Kind.SLOW_LEADER),
        (
            lambda night: (night.see("", voters=r.Voters(3, 1, r.Quorum.LOST)), night.see("b")),
            Kind.QUORUM_LOST,
        ),
        (lambda night: night.wait(30, receipts_off="no rights"), Kind.RECEIPTS_OFF),
    ],
)
def test_each_cause_has_its_name(night, cause, kind):
    cause(night)
    assert night.only().kind is kind


def test_the_history_and_each_incident_are_bounded_and_a_grave_event_is_never_dropped(night):
    for revision in range(incidents.MAX_INCIDENTS + 50):
        night.tell(r.Restored(1, revision))
        night.wait(2)
    for number in range(100):
        night.tell(r.Shed(f"limit {number}"))
    night.see("b", a="down")
    history = night.incidents.history()
    assert len(history) == incidents.MAX_INCIDENTS
    assert len(history[-1].events) <= incidents.MAX_EVENTS + 2
    assert history[-1].kind is Kind.ELECTION


def test_the_methods_that_wait_by_design_exist():
    assert {method.name for method in methods.METHODS.values()} >= incidents.WAIT_BY_DESIGN
