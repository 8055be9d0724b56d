"""Which cluster and which side is served, as stories told to `Cluster` on a fake clock."""

import itertools
from dataclasses import dataclass

import pytest

from etcd_retry_proxy._core.cluster.advice import advise
from etcd_retry_proxy._core.cluster.identity import Identity
from etcd_retry_proxy._core.cluster.member import Member, Probe, Report, Roster, State
from etcd_retry_proxy._core.cluster.state import Cluster

OURS, THEIRS = 0xA, 0xF
ALL = (1, 2, 3)


@dataclass
class Node:
    """What an endpoint answers. With no leader its reads fail; frozen, it answers nothing."""

    id: int
    leader: int = 1
    listed: tuple = ALL
    term: int = 2
    cluster_id: int = OURS
    frozen: bool = False
    revision: int = 7

    @property
    def report(self):
        return Report(self.cluster_id, self.id, self.leader, self.term)

    @property
    def roster(self):
        return Roster(frozenset(self.listed), frozenset(self.listed))


def forced(id):
    return Node(id, leader=id, listed=(id,), term=3)


def foreign(id=9, **fields):
    return Node(id, leader=id, listed=(id,), term=99, cluster_id=THEIRS, **fields)


class Story:
    """Endpoints are named by a letter. The revision never moves, so only `Identity` can start an epoch."""

    def __init__(self, configured, *, pinned=None, remembered=None):
        self.now = 0.0
        identity = Identity(configured, pinned=pinned, remembered=remembered)
        self.cluster = Cluster(configured, identity, self.now)
        self.nodes = {}
        self.routed = set()
        """Each epoch and endpoint that any call could have gone to."""

    def connect(self, **nodes):
        for endpoint, node in nodes.items():
            self.nodes[endpoint] = node
            member = Member(endpoint, node.report)
            self.cluster.listed(member, node.roster)
            self.cluster.connected(member, self.now)
            self._refresh()

    def lose(self, endpoints):
        for endpoint in endpoints:
            del self.nodes[endpoint]
            self.cluster.disconnected(endpoint, "gone", self.now)
            self._refresh()

    def elect(self, endpoints, leader, term):
        for endpoint in endpoints:
            self.nodes[endpoint].leader, self.nodes[endpoint].term = leader, term

    def run(self, seconds=5.0):
        """Probe ten times a second. Returns the endpoints that serve in the end."""
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for endpoint, node in self.nodes.items():
                self._probe(self.cluster.endpoints[endpoint].member, node)
        return "".join(sorted(member.endpoint for member in self.cluster.serving))

    def routed_in(self, epoch):
        return "".join(sorted(endpoint for number, endpoint in self.routed if number == epoch))

    def state(self, endpoint):
        return self.cluster.endpoints[endpoint].state

    @property
    def restores(self):
        return self.cluster.epoch.number

    def _probe(self, member, node):
        cluster = self.cluster
        if node.frozen:
            for probe in set(Probe) - member.asked_at.keys():
                cluster.ask(member, probe, self.now)
            return
        cluster.ask(member, Probe.STATUS, self.now)
        cluster.listed(member, node.roster)
        cluster.status_answered(member, node.report, self.now)
        self._refresh()
        mark = cluster.ask(member, Probe.READ, self.now)
        if node.leader:
            cluster.read_passed(member, mark, revision=node.revision, term=node.term, now=self.now)
        else:
            cluster.read_failed(member, "no leader")
        self._refresh()

    def _refresh(self):
        self.now += 0.001
        self.cluster.refresh(self.now)
        usable = (*self.cluster.routes.values(), *self.cluster.serving)
        self.routed |= {(self.restores, member.endpoint) for member in usable if member}


def healthy(configured="abc"):
    story = Story(configured)
    story.connect(a=Node(1), b=Node(2), c=Node(3))
    assert story.run() == "abc"
    story.routed.clear()
    return story


# Which cluster


@pytest.mark.parametrize("arrival", list(itertools.permutations("fab")), ids="".join)
def test_foreign_endpoint_gets_no_call_though_first_in_the_list_and_highest_in_term(arrival):
    story, nodes = Story("fab"), {"f": foreign(), "a": Node(1), "b": Node(2)}
    for endpoint in arrival:
        story.connect(**{endpoint: nodes[endpoint]})
        story.run(0.3)
    assert story.run() == "ab"
    assert "f" not in story.routed_in(0)
    assert (story.state("f"), story.cluster.term, story.restores) == (State.FOREIGN, 2, 0)


def test_unanimous_minority_is_served_only_after_a_wait_for_the_silent():
    story = Story("abc")
    story.connect(a=Node(1))
    assert story.run(0.8) == ""
    assert story.run(0.4) == "a"


def test_tie_serves_nothing_unless_an_id_is_pinned_or_remembered():
    for options, served in ({}, ""), ({"pinned": OURS}, "a"), ({"remembered": OURS}, "a"):
        story = Story("fa", **options)
        story.connect(f=foreign(), a=Node(1))
        assert (story.run(), story.routed_in(0)) == (served, served)


def test_member_under_two_urls_has_one_vote():
    story = Story("fga")
    story.connect(a=Node(1), f=foreign(), g=foreign())
    assert (story.run(), story.routed) == ("", set())


def test_majority_changes_the_cluster_at_once():
    story = healthy()
    story.lose("abc")
    story.connect(a=foreign(7))
    assert story.run(10) == ""
    story.connect(b=foreign(7), c=Node(8, leader=7, listed=(7, 8), term=99, cluster_id=THEIRS))
    story.nodes["a"].listed = story.nodes["b"].listed = (7, 8)
    assert (story.run(), story.restores) == ("abc", 1)


def test_no_majority_overrules_a_pinned_id():
    story = Story("f", pinned=OURS)
    story.connect(f=foreign())
    assert (story.run(60), story.routed) == ("", set())


def test_discovered_endpoints_have_no_vote():
    story = Story("a")
    story.connect(a=Node(1))
    story.connect(f=foreign(8), g=foreign(9))
    assert (story.run(), story.routed_in(0)) == ("a", "a")


def test_local_member_under_two_urls_is_served_at_once_alone_and_has_one_vote_among_others():
    story = Story("ab")
    story.connect(a=Node(1, listed=(1,)), b=Node(1, listed=(1,)))
    assert story.run(0.1) == "ab"
    story = Story("abcd")
    story.connect(a=Node(1), b=Node(1))
    assert story.run(0.8) == ""
    story.connect(c=Node(2))
    assert story.run(0.1) == "abc"


# After a disaster


def after_disaster(**options):
    story = Story("abc", **options)
    story.connect(a=Node(1), b=Node(2), c=Node(3))
    story.run(2)
    story.lose("abc")
    return story


def assert_refused(story, why):
    assert story.run(40) == ""
    (advice,) = advise(story.cluster)
    assert why in advice
    assert f"restart the proxy with --cluster-id={THEIRS:x}" in advice


def test_one_restored_member_is_served_after_30_s_of_silence():
    story = after_disaster()
    story.run(10)
    story.connect(b=foreign())
    assert story.run(18) == ""
    assert "30 s of silence" in advise(story.cluster)[0]
    assert (story.run(3), story.restores, advise(story.cluster)) == ("b", 1, ())


def test_restart_with_a_remembered_id_serves_the_restored_member_too():
    story = Story("abc", remembered=OURS)
    story.connect(a=foreign())
    assert (story.run(28), story.run(3)) == ("", "a")


def test_frozen_members_are_silent_too():
    story = healthy()
    story.nodes["b"].frozen = story.nodes["c"].frozen = True
    story.connect(a=foreign())
    assert story.run(31) == "a"


def test_empty_cluster_stays_foreign():
    story = after_disaster()
    story.connect(a=foreign(revision=1))
    assert_refused(story, "it is empty")


def test_pinned_id_outlasts_a_disaster():
    story = after_disaster(pinned=OURS)
    story.connect(a=foreign())
    assert_refused(story, "--cluster-id names another")


def test_cluster_that_was_seen_beside_ours_stays_foreign():
    story = Story("abf")
    story.connect(a=Node(1), b=Node(2), f=foreign())
    story.run(2)
    story.lose("abf")
    story.run(5)
    story.connect(f=foreign())
    assert_refused(story, "wrong address")


def test_one_old_member_without_a_quorum_or_a_third_cluster_stops_the_change():
    for other in Node(2, leader=0), Node(8, leader=8, listed=(8,), cluster_id=0xE):
        story = after_disaster()
        story.connect(a=foreign(), b=other)
        assert (story.run(40), story.restores) == ("", 0)


# Which side


def test_forced_member_is_never_served_beside_a_majority_of_old_members():
    story = healthy()
    story.lose("a")
    story.connect(a=forced(1))
    story.run(1)  # The old members still name it as their leader.
    story.elect("bc", leader=0, term=3)
    story.run(2)
    story.elect("bc", leader=2, term=3)
    assert story.run() == "bc"
    story.lose("bc")
    assert story.run(60) == ""
    assert (story.routed_in(0), story.restores) == ("bc", 0)


@pytest.mark.parametrize("options", [{}, {"pinned": OURS}, {"remembered": OURS}], ids=str)
def test_forced_member_gains_nothing_by_answering_first_at_start(options):
    story = Story("abc", **options)
    story.connect(a=forced(1))
    story.run(0.5)
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    assert (story.run(), story.routed_in(0), story.restores) == ("bc", "bc", 0)


def test_forced_member_is_served_when_the_old_ones_have_no_quorum():
    story = healthy()
    story.lose("ac")
    story.elect("b", leader=0, term=2)
    story.connect(a=forced(1))
    assert story.run() == "a"
    story.routed.clear()
    story.lose("a")
    story.run()
    assert story.routed == set(), "not even a serializable read may see the old history"


def test_returning_majority_takes_over_only_in_a_new_epoch():
    story = Story("abc")
    story.connect(a=forced(1))
    assert story.run() == "a"
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    assert story.run() == "bc"
    assert (story.routed_in(0), story.routed_in(1), story.restores) == ("a", "bc", 1)


def test_forced_seed_takes_over_from_discovered_members_in_a_new_epoch():
    story = healthy("a")
    story.lose("a")
    story.elect("bc", leader=2, term=3)
    story.connect(a=forced(1))
    assert story.run() == "a"
    assert (story.routed_in(0), story.routed_in(1), story.restores) == ("bc", "a", 1)


def test_outvoted_side_is_served_in_a_new_epoch_once_it_is_rebuilt():
    story = healthy()
    story.elect("bc", leader=2, term=3)
    story.connect(a=forced(1))
    assert story.run() == "bc"
    story.lose("bc")
    story.nodes["a"].listed = (1, 4)
    story.connect(b=Node(4, leader=1, listed=(1, 4), term=3))
    assert (story.run(), story.restores) == ("ab", 1)


def test_even_split_keeps_the_side_that_was_served_through_its_silence():
    story = Story("ab")
    story.connect(a=Node(1, leader=2), b=Node(2, leader=2))
    story.run()
    story.lose("a")
    story.routed.clear()
    story.connect(a=forced(1))
    assert story.run() == "b"
    story.lose("b")
    assert (story.run(60), story.routed_in(0), story.restores) == ("", "b", 0)
    assert "restart the proxy with --endpoints=a." in advise(story.cluster)[0]


def test_even_split_found_at_start_serves_neither_side():
    story = Story("ab")
    story.connect(a=forced(1), b=Node(2, leader=2, term=3))
    assert (story.run(60), story.routed) == ("", set())


# What only looks like a split


@pytest.mark.parametrize("configured", ["abc", "a"])
@pytest.mark.parametrize("fault", [{"frozen": True}, {"leader": 0}], ids=["frozen", "cut off"])
def test_removing_an_unreachable_member_is_no_restore(configured, fault):
    story = healthy(configured)
    vars(story.nodes["a"]).update(fault)
    story.elect("bc", leader=2, term=3)
    story.nodes["b"].listed = story.nodes["c"].listed = (2, 3)
    assert (story.run(), story.restores) == ("bc", 0)


def test_election_while_a_list_lags_is_no_restore():
    story = healthy("a")
    story.nodes["b"].listed = story.nodes["c"].listed = (*ALL, 4)
    story.connect(d=Node(4, listed=(*ALL, 4)))
    assert story.run(0.3) == "abcd"
    story.elect("bcd", leader=2, term=3)
    story.run(0.2)
    story.elect("a", leader=2, term=3)
    story.nodes["a"].listed = (*ALL, 4)
    assert (story.run(), story.restores) == ("abcd", 0)
