"""Which history is served, as stories told to `Cluster` on a fake clock."""

import gc
import itertools
import weakref
from dataclasses import dataclass, replace

import pytest

from etcd_retry_proxy._core.cluster.advice import advise
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.memory import Memory
from etcd_retry_proxy._core.cluster.report import Report, Roster, State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.timing import Timing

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
    index: int = 20
    holds_data: bool = True

    def report(self, blind):
        if blind:
            return Report(self.cluster_id, self.id, None, self.term, self.revision)
        roster = Roster(frozenset(self.listed), frozenset(self.listed))
        return Report(
            self.cluster_id,
            self.id,
            self.leader,
            self.term,
            self.revision,
            applied_index=self.index,
            roster=roster,
        )


def forced(id, **fields):
    return Node(id, leader=id, listed=(id,), term=3, **fields)


def foreign(id=9, **fields):
    return Node(id, leader=id, listed=(id,), term=99, cluster_id=THEIRS, **fields)


def three(**fields):
    return {"a": Node(1, **fields), "b": Node(2, **fields), "c": Node(3, **fields)}


class Story:
    """Endpoints are named by a letter. One that is not configured is discovered when it connects."""

    def __init__(self, configured, *, pinned=None, memory=None, blind=False):
        self.now, self.blind, self.configured = 0.0, blind, configured
        self.cluster = Cluster(configured, Timing(), self.now, pinned=pinned, memory=memory)
        self.nodes = {}
        self.routed = set()
        """Each epoch and endpoint that any call could have gone to."""

    def connect(self, **nodes):
        for endpoint, node in nodes.items():
            self.nodes[endpoint] = node
            self.cluster.add(endpoint, self.now)
            self.cluster.connected(self.cluster.new_member(endpoint, node.report(self.blind)), self.now)
            self._refresh()

    def write(self, endpoints, count=1):
        for endpoint in endpoints:
            self.nodes[endpoint].revision += count
            self.nodes[endpoint].index += count

    def accept(self, endpoint):
        self.cluster.history.accept(
            self.cluster.endpoints[endpoint].member, self.cluster.view.members, self.now
        )
        self._refresh()

    def restarted(self):
        """Another proxy, with this one's --state-dir."""
        story = Story(self.configured, memory=self.cluster.history.memory, blind=self.blind)
        for endpoint in self.cluster.endpoints:
            story.cluster.add(endpoint, 0)
        story.connect(**self.nodes)
        return story

    @property
    def advice(self):
        return " ".join(advise(self.cluster))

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
        return "".join(sorted(member.endpoint for member in self.cluster.view.serving))

    def routed_in(self, epoch):
        return "".join(sorted(endpoint for number, endpoint in self.routed if number == epoch))

    def state(self, endpoint):
        return self.cluster.endpoints[endpoint].state

    @property
    def restores(self):
        return self.cluster.view.epoch.number

    def _probe(self, member, node):
        cluster = self.cluster
        if node.frozen:
            for probe in set(Probe) - member.liveness.asked_at.keys():
                member.liveness.asked(probe, self.now)
            return
        index = cluster.status_sent(member, self.now)
        cluster.status_answered(member, node.report(self.blind), index, took=0, now=self.now)
        self._refresh()
        if cluster.history.wants_count(member):
            member.revisions.counted(holds_data=node.holds_data)
        seen = cluster.read_sent(member, self.now)
        if node.leader:
            cluster.read_passed(member, seen, revision=node.revision, term=node.term, now=self.now)
        else:
            member.liveness.read_failed(by_new_leader=False)
        self._refresh()

    def _refresh(self):
        self.now += 0.001
        self.cluster.refresh(self.now)
        usable = (*self.cluster.view.routes.values(), *self.cluster.view.serving)
        self.routed |= {(self.restores, member.endpoint) for member in usable if member}


def healthy(configured="abc", **options):
    story = Story(configured, **options)
    story.connect(**three())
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
    assert (story.state("f"), story.cluster.view.term, story.restores) == (State.FOREIGN, 2, 0)


def test_unanimous_minority_is_served_only_after_a_wait_for_the_silent():
    story = Story("abc")
    story.connect(a=Node(1))
    assert story.run(0.8) == ""
    assert story.run(0.4) == "a"


def test_tie_serves_nothing_unless_an_id_is_pinned_or_remembered():
    for options, served in ({}, ""), ({"pinned": OURS}, "a"), ({"memory": Memory(OURS)}, "a"):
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


def test_clusters_that_answer_beside_ours_do_not_outvote_it():
    story = Story("a")
    story.connect(a=Node(1))
    story.connect(f=foreign(8), g=foreign(9))
    assert (story.run(), story.routed_in(0)) == ("a", "a")


def test_local_member_under_two_urls_is_served_at_once_alone_and_has_one_vote_among_others():
    story = Story("ab")
    story.connect(a=Node(1, listed=(1,)), b=Node(1, listed=(1,)))
    assert story.run(0.2) == "ab"
    story = Story("abcd")
    story.connect(a=Node(1), b=Node(1))
    assert story.run(0.8) == ""
    story.connect(c=Node(2))
    assert story.run(0.2) == "abc"


# After a disaster


def after_disaster(**options):
    story = Story("abc", **options)
    story.connect(a=Node(1), b=Node(2), c=Node(3))
    story.run(2)
    story.lose("abc")
    return story


def assert_refused(story, why, endpoint="a"):
    """It stays refused until the command in the advice is run."""
    restores = story.restores
    assert endpoint not in story.run(40)
    assert why in story.advice
    assert f"`etcd-retry-proxy accept {endpoint}`" in story.advice
    story.accept(endpoint)
    assert (endpoint in story.run(40), story.restores) == (True, restores + 1)


def test_one_restored_member_is_served_after_30_s_of_silence():
    story = after_disaster()
    story.run(10)
    story.connect(b=foreign())
    assert story.run(18) == ""
    assert "30 s of silence" in advise(story.cluster)[0]
    assert (story.run(3), story.restores, advise(story.cluster)) == ("b", 1, ())


def test_restart_with_a_remembered_id_serves_the_restored_member_too():
    story = Story("abc", memory=Memory(OURS))
    story.connect(a=foreign())
    assert (story.run(28), story.run(3)) == ("", "a")


def test_frozen_members_are_silent_too():
    story = healthy()
    story.nodes["b"].frozen = story.nodes["c"].frozen = True
    story.connect(a=foreign())
    assert story.run(31) == "a"


def test_empty_cluster_stays_foreign():
    story = after_disaster()
    story.connect(a=foreign(revision=1, holds_data=False))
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
    assert_refused(story, "wrong address", "f")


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


@pytest.mark.parametrize("options", [{}, {"pinned": OURS}, {"memory": Memory(OURS)}], ids=str)
def test_forced_member_gains_nothing_by_answering_first_at_start(options):
    story = Story("abc", **options)
    story.connect(a=forced(1))
    story.run(0.5)
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    assert (story.run(), story.routed_in(0), story.restores) == ("bc", "bc", 0)


def test_forced_member_is_served_once_the_old_ones_have_long_been_gone_and_they_never_come_back():
    story = healthy()
    story.lose("ac")
    story.elect("b", leader=0, term=2)
    story.connect(a=forced(1))
    assert story.run(40) == ""
    assert "still answers" in story.advice
    story.lose("b")
    assert (story.run(), story.restores) == ("a", 1)
    story.routed.clear()
    story.lose("a")
    story.connect(b=Node(2, leader=0))
    story.run()
    assert story.routed == set(), "not even a serializable read may see the old history"
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    for proxy in story, story.restarted():
        assert_refused(proxy, "has left it", "b")


def test_returning_majority_takes_over_only_in_a_new_epoch():
    story = Story("abc")
    story.connect(a=forced(1))
    assert story.run() == "a"
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    assert story.run() == "bc"
    assert (story.routed_in(0), story.routed_in(1), story.restores) == ("a", "bc", 1)


def test_forced_seed_does_not_take_over_from_discovered_members():
    story = healthy("a")
    story.lose("a")
    story.elect("bc", leader=2, term=3)
    story.connect(a=forced(1))
    assert story.run() == "bc"
    assert_refused(story, "beside the served one")
    assert (story.routed_in(0), story.routed_in(1)) == ("bc", "a")


def test_side_that_was_seen_beside_ours_is_refused_even_when_it_has_been_rebuilt():
    story = healthy()
    story.elect("bc", leader=2, term=3)
    story.connect(a=forced(1))
    assert story.run() == "bc"
    story.lose("bc")
    story.nodes["a"].listed = (1, 4)
    story.connect(b=Node(4, leader=1, listed=(1, 4), term=3))
    assert_refused(story, "beside the served one")
    assert story.run() == "ab"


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
    assert "`etcd-retry-proxy accept a`" in story.advice


def test_even_split_found_at_start_serves_neither_side():
    story = Story("ab")
    story.connect(a=forced(1), b=Node(2, leader=2, term=3))
    assert (story.run(60), story.routed) == ("", set())
    assert "none has a majority" in story.advice
    story.accept("b")
    assert story.run(60) == "b"


def test_without_member_lists_a_forced_member_gets_no_call_while_the_old_ones_elect_a_leader():
    story = healthy(blind=True)
    story.elect("bc", leader=0, term=2)
    story.connect(a=forced(1))
    story.run(2)
    story.elect("bc", leader=2, term=3)
    story.run(2)
    story.write("bc")
    assert (story.run(), story.routed_in(0), story.restores) == ("bc", "bc", 0)


def test_without_member_lists_a_restarted_member_serves_once_it_has_taken_a_write():
    story = healthy(blind=True)
    story.connect(a=Node(1))
    story.run(1)
    story.write("abc")
    assert story.run(0.3) == "abc"


@pytest.mark.parametrize("old_revision", [7, 100])
def test_without_member_lists_the_proxy_does_not_change_sides(old_revision):
    story = healthy(blind=True)
    story.lose("abc")
    story.routed.clear()
    story.connect(a=forced(1))
    assert story.run() == "a"
    story.write("a", 20)
    story.run(1)
    story.connect(
        **{name: Node(id, leader=2, term=3, revision=old_revision) for name, id in (("b", 2), ("c", 3))}
    )
    assert story.run() == "a"
    story.lose("a")
    assert (story.run(60), story.routed_in(0), story.restores) == ("", "a", 0)
    assert_refused(story, "hides the member lists", "b")


# Wipes and restores


@pytest.mark.parametrize("cluster_id", [OURS, THEIRS])
@pytest.mark.parametrize("restarts", [False, True])
def test_wiped_seed_does_not_take_over_from_a_live_quorum(cluster_id, restarts):
    story = healthy("a")
    story.elect("bc", leader=2, term=3)
    story.connect(a=Node(1, listed=(1,), cluster_id=cluster_id, revision=1, index=4, holds_data=False))
    story = story.restarted() if restarts else story
    assert (story.run(60), story.routed_in(0), story.restores) == ("bc", "bc", 0)


@pytest.mark.parametrize("revision", [1, 3, 50], ids=["untouched", "receipts", "many receipts"])
@pytest.mark.parametrize("options", [{}, {"pinned": OURS}], ids=str)
def test_cluster_whose_members_were_all_wiped_is_refused(options, revision):
    story = healthy(**options)
    story.elect("abc", leader=1, term=3)
    story.run(1)
    story.lose("abc")
    story.routed.clear()
    story.connect(**three(revision=revision, holds_data=False))
    assert (story.run(60), story.routed) == ("", set())
    assert_refused(story.restarted(), "it is empty")


def test_empty_cluster_replaces_one_that_was_never_written_to():
    story = Story("a")
    story.connect(a=Node(1, listed=(1,), revision=1))
    story.run()
    story.connect(a=foreign(revision=1, holds_data=False))
    assert (story.run(), story.restores) == ("a", 1)


def test_cluster_that_was_left_for_a_restored_member_does_not_come_back():
    story = after_disaster()
    story.connect(a=foreign())
    assert story.run(31) == "a"
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    for proxy in story, story.restarted():
        assert proxy.run(60) == "a"
        assert_refused(proxy, "has left it", "b")


@pytest.mark.parametrize("lower", [{"revision": 6}, {"term": 1}, {"index": 19}], ids=str)
def test_restore_under_the_same_id_shows_in_the_revision_the_term_or_the_raft_index(lower):
    story = healthy()
    story.lose("abc")
    story.routed.clear()
    story.connect(**three(**{"revision": 50, "index": 70} | lower))
    assert (story.run(1), story.routed_in(0), story.restores) == ("abc", "", 1)


def test_restart_of_every_member_is_no_restore():
    story = healthy()
    story.lose("abc")
    story.connect(**three(term=3, index=25))
    assert (story.run(0.3), story.restores) == ("abc", 0)


# Divergence


@pytest.mark.parametrize("off_by", [5, -5])
@pytest.mark.parametrize("arrival", list(itertools.permutations("abc")), ids="".join)
def test_leader_that_is_off_is_outvoted_from_the_start(arrival, off_by):
    story, nodes = Story("abc"), three() | {"a": Node(1, revision=7 + off_by)}
    for endpoint in arrival:
        story.connect(**{endpoint: nodes[endpoint]})
        story.run(0.3)
    assert (story.run(), story.routed_in(0), story.restores) == ("bc", "bc", 0)
    assert (story.state("a"), story.advice.count("member remove")) == (State.DIVERGED, 1)
    assert "member remove 1`" in story.advice


@pytest.mark.parametrize("off_by", [5, -5])
def test_member_that_was_served_alone_is_outvoted_and_nobody_is_condemned_one_to_one(off_by):
    story = Story("abc")
    story.connect(a=Node(1, revision=7 + off_by))
    assert story.run() == "a"
    story.connect(b=Node(2))
    assert story.run() == "a"
    assert "Delete nothing" in story.advice
    story.connect(c=Node(3))
    assert (story.run(), story.routed_in(0), story.restores) == ("bc", "a", 1)
    assert (story.state("a"), story.advice.count("member remove")) == (State.DIVERGED, 1)


def test_member_that_runs_ahead_while_it_serves_is_outvoted_and_clients_are_told():
    story = healthy()
    story.write("a", 5)
    assert (story.run(1), story.restores, story.cluster.revision) == ("bc", 1, 7)
    assert story.state("a") is State.DIVERGED


def test_diverged_member_is_not_served_when_it_is_the_last_one_in_reach():
    story = healthy()
    story.connect(a=Node(1, revision=12))
    assert story.run() == "bc"
    story.lose("bc")
    story.connect(a=Node(1, revision=12))
    assert (story.run(60), story.routed_in(0)) == ("", "bc")


def test_members_that_never_restarted_outvote_one_even_without_member_lists():
    story = healthy(blind=True)
    story.write("a", 5)
    assert (story.run(), story.state("a")) == ("bc", State.DIVERGED)


def test_two_stale_reads_are_no_reason_to_delete_a_member():
    story = healthy()
    for _ in range(2):
        story.nodes["a"].revision -= 1
        story.run(0.1)
        story.nodes["a"].revision += 1
        story.run(4)
    assert "member remove" not in story.advice
    assert story.run(10) == "abc"


def test_reads_through_a_balancer_condemn_nobody():
    story = healthy("abcl")
    story.connect(l=Node(1, revision=5))
    story.cluster.saw_member(story.cluster.endpoints["l"].member, 3)
    assert (story.run(), story.advice) == ("abc", "")


# Ways around the guards


@pytest.mark.parametrize(("revision", "restarts"), [(3, False), (3, True), (1, True)])
def test_wiped_member_gets_no_call_when_it_has_lost_its_quorum_too(revision, restarts):
    story = after_disaster()
    story.connect(**three(revision=revision, holds_data=False))
    story.run()
    story.lose("abc")
    story.routed.clear()
    story.connect(a=Node(1, leader=0, revision=revision))
    story = story.restarted() if restarts else story
    assert (story.run(), story.routed) == ("", set())


def test_cluster_that_was_seen_empty_is_not_followed_once_somebody_has_written_to_it():
    story = after_disaster()
    story.connect(**three(revision=1, holds_data=False))
    story.run()
    story.connect(**three(revision=2))
    for proxy in story.restarted(), story:
        assert_refused(proxy, "was empty")


def test_forced_member_does_not_bring_back_what_was_left_with_its_old_data():
    story = after_disaster()
    story.connect(a=forced(1))
    assert story.run(31) == "a"
    story.connect(**three(term=9, revision=99, index=999))
    assert_refused(story, "has left it")


@pytest.mark.parametrize("restarts", [False, True])
def test_provisional_choice_is_not_confirmed_by_its_own_members_or_by_a_restart(restarts):
    story, theirs = Story("fab"), {"leader": 7, "listed": (7, 8, 9), "cluster_id": THEIRS}
    story.connect(f=Node(7, **theirs))
    story.run()
    story.connect(g=Node(8, **theirs), h=Node(9, **theirs))
    assert story.run() == "fgh"
    story = story.restarted() if restarts else story
    story.connect(a=Node(1), b=Node(2))
    assert story.run() == "ab"


@pytest.mark.parametrize(("accepted", "served"), [("a", "ab"), ("f", "f")])
def test_provisional_choice_against_an_empty_majority_serves_neither_until_one_is_accepted(accepted, served):
    story = Story("fab")
    story.connect(f=foreign())
    assert story.run() == "f"
    story.connect(a=Node(1, revision=1, holds_data=False), b=Node(2, revision=1, holds_data=False))
    assert story.run(2) == ""
    story.routed.clear()
    story.lose("ab")
    story.connect(f=replace(foreign(), leader=0))
    story.run()
    assert not story.routed
    story.nodes["f"].leader = 9
    story = story.restarted()
    story.run()
    story.connect(a=Node(1, revision=2), b=Node(2, revision=2))
    story.run()
    assert not story.routed
    assert all(f"accept {endpoint}`" in story.advice for endpoint in "af")
    story.accept(accepted)
    assert story.run() == served


@pytest.mark.parametrize("was_seen", [False, True])
def test_other_cluster_gains_nothing_by_answering_first_after_a_restart(was_seen):
    story, theirs = Story("abc"), {"cluster_id": THEIRS, "leader": 8, "listed": (8, 9)}
    story.connect(**three(listed=(1, 2, 3, 4, 5)))
    story.run()
    ours, strangers = story.nodes["a"], {"b": Node(8, **theirs), "c": Node(9, **theirs)}
    if was_seen:
        story.connect(**strangers)
        story.run()
    story = Story("abc", memory=story.cluster.history.memory)
    story.connect(**strangers)
    story.run(40 if was_seen else 1)
    story.connect(a=ours)
    assert (story.run(), story.restores) == ("a", 0)


def test_provisional_choice_is_not_confirmed_when_its_rivals_disconnect():
    story = Story("abc")
    story.connect(a=forced(1))
    story.run()
    story.connect(b=Node(2, leader=0), c=Node(3, leader=0))
    story.lose("bc")
    assert story.run() == "a"
    story.connect(b=Node(2, leader=2, term=4), c=Node(3, leader=2, term=4))
    assert story.run(10) == "bc"


def test_leader_of_a_new_history_gets_writes_at_once_though_its_term_is_lower():
    story = Story("fab")
    story.connect(f=foreign())
    assert story.run(1.5) == "f"
    story.connect(a=Node(1), b=Node(2))
    assert story.run(0.8) == "ab"
    assert story.cluster.view.routes[Route.LEADER].endpoint == "a"


def test_member_that_passes_no_reads_does_not_keep_later_connections_in_memory():
    story, connections = healthy(), weakref.WeakSet()
    story.elect("a", 0, 2)
    story.elect("bc", 2, 3)
    for endpoint in "bc" * 10:
        story.connect(**{endpoint: story.nodes[endpoint]})
        story.run(0.5)
        connections.add(story.cluster.endpoints[endpoint].member.revisions)
    gc.collect()
    assert len(connections) == 2


def test_cluster_that_was_seen_empty_is_not_admitted_once_its_revision_has_caught_up():
    story = after_disaster()
    story.connect(**three(revision=1, holds_data=False))
    story.run()
    story.connect(**three(revision=99, index=999, term=9))
    assert_refused(story, "was empty")


def test_old_machines_do_not_overrule_a_forced_cluster_that_has_grown_again():
    story, grown = Story("abc"), {"listed": (1, 4, 5), "term": 3, "revision": 5000}
    story.connect(a=Node(1, **grown))
    story.run()
    story.connect(d=Node(4, **grown), e=Node(5, **grown))
    story.run()
    story.connect(b=Node(2, leader=2), c=Node(3, leader=2))
    assert (story.run(10), story.restores) == ("ade", 0)


def test_accepting_a_provisional_choice_makes_it_final():
    story = Story("abc")
    story.connect(a=forced(1))
    story.run()
    story.accept("a")
    story.connect(b=Node(2, leader=2, term=3), c=Node(3, leader=2, term=3))
    assert (story.run(10), story.restores) == ("a", 0)


def test_without_member_lists_a_restored_member_that_starts_late_is_served_too():
    story = healthy(blind=True)
    story.lose("abc")
    story.connect(a=Node(1, revision=5), b=Node(2, revision=5))
    assert_refused(story, "hides the member lists")
    story.connect(c=Node(3, revision=5))
    assert story.run() == "abc"


# What only looks like a split


def test_replacing_the_member_behind_the_only_endpoint_is_no_restore():
    story = Story("a")
    story.connect(a=Node(1))
    story.run()
    story.connect(a=Node(4, leader=2, listed=(2, 3, 4), term=3, revision=9, index=30))
    assert (story.run(0.3), story.restores) == ("a", 0)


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
    story.nodes["b"].index = story.nodes["c"].index = 21
    story.connect(d=Node(4, listed=(*ALL, 4)))
    assert story.run(0.3) == "abcd"
    story.elect("bcd", leader=2, term=3)
    story.run(0.2)
    story.elect("a", leader=2, term=3)
    story.nodes["a"].listed = (*ALL, 4)
    assert (story.run(), story.restores) == ("abcd", 0)
