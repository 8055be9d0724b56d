"""Member choice, as stories told to the core on a made-up clock."""

import pytest

from etcd_retry_proxy._core.cluster import silence
from etcd_retry_proxy._core.cluster.liveness import Probe
from etcd_retry_proxy._core.cluster.report import Report, Roster, State
from etcd_retry_proxy._core.cluster.state import Cluster
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.timing import Timing

ALL = frozenset((1, 2, 3))


class Story:
    """Members 1, 2 and 3, of which 2 leads. `run` probes each, ten times a second."""

    def __init__(self, listed=(1, 2, 3), **options):
        names = [str(n) for n in listed]
        self.cluster = Cluster(names, Timing(), 0, **options)
        self.now, self.revision = 0.0, 10
        self.said = {n: {"leader_id": 2, "term": 5} for n in listed}
        self.latency = {(n, probe): 0.0 for n in listed for probe in Probe}
        self.lacks = dict.fromkeys(listed, 0)
        """How many revisions each member has lost."""
        self.members, self._marks = {}, {}
        for n in listed:
            self.restart(n)
        self.run(2)

    def report(self, n):
        return Report(cluster_id=9, member_id=n, roster=Roster(ALL, ALL), **self.said[n])

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for (n, probe), latency in self.latency.items():
                if member := self.cluster.endpoints[str(n)].member:
                    self._probe(member, probe, latency)

    def _probe(self, member, probe, latency):
        cluster = self.cluster
        if probe not in member.liveness.asked_at:
            send = cluster.status_sent if probe is Probe.STATUS else cluster.read_sent
            self._marks[member, probe] = send(member, self.now)
        if (took := member.liveness.waited(probe, self.now)) < latency:
            return
        report, mark = self.report(member.id), self._marks[member, probe]
        if probe is Probe.STATUS:
            cluster.status_answered(member, report, mark, took=took, now=self.now)
        elif report.leader_id and not report.is_learner:
            revision = self.revision - self.lacks[member.id]
            cluster.read_passed(member, mark, revision=revision, term=report.term, now=self.now)
            if cluster.history.wants_count(member):
                member.revisions.counted(holds_data=True)
        else:
            member.liveness.read_failed(by_new_leader=False)
        self.cluster.refresh(self.now)

    def delay(self, members, probes=tuple(Probe), seconds=float("inf")):
        self.latency |= {(n, probe): seconds for n in members for probe in probes}

    def elect(self, leader, term, among):
        self.delay(among, seconds=0)
        for n in among:
            self.said[n] |= {"leader_id": leader, "term": term}

    def kill(self, n):
        self.cluster.disconnected(str(n), "refused", self.now)
        self.cluster.refresh(self.now)

    def restart(self, n):
        self.members[n] = self.cluster.new_member(str(n), self.report(n))
        self.cluster.connected(self.members[n], self.now)

    def route(self, route):
        return (member := self.cluster.view.routes[route]) and member.id

    @property
    def ejected(self):
        return {n for n, member in self.members.items() if member.ejected}


def test_writes_go_to_the_leader_and_reads_to_the_first_voter():
    story = Story()
    assert [story.route(route) for route in (Route.LEADER, Route.LOCAL, Route.FIRST)] == [2, 2, 1]
    story.said[1]["is_learner"] = True
    story.run(0.1)
    assert story.route(Route.FIRST) == 2
    assert story.members[1] not in story.cluster.view.routes.values()


def test_status_goes_to_the_lowest_version_and_else_the_leader():
    story = Story()
    for said in story.said.values():
        said["version"] = (3, 6, 0)
    story.run(0.1)
    assert story.route(Route.OLDEST) == 2
    story.said[3]["version"] = (3, 5, 30)
    story.run(0.1)
    assert story.route(Route.OLDEST) == 3


def test_frozen_or_cut_off_follower_is_left_and_taken_back():
    for probes in (tuple(Probe), [Probe.READ]):
        story = Story()
        story.delay([1], probes)
        story.run(1.2)
        assert (story.ejected, story.route(Route.FIRST)) == ({1}, 2)
        story.said[1]["leader_id"] = 0
        story.run(0.6)  # Long enough for a Status to tell a member that is cut off from one that lags.
        story.said[1]["leader_id"] = 2
        story.delay([1], seconds=0)
        story.run(0.2)
        assert (story.ejected, story.route(Route.FIRST)) == (set(), 1)


def test_follower_that_stalls_while_it_answers_comes_back_as_slow():
    story = Story()
    story.delay([1], [Probe.READ], 4)
    story.run(3)
    story.delay([1], seconds=0)
    story.run(1)
    assert (story.members[1].state, story.route(Route.FIRST)) == (State.SLOW, 2)


def test_write_that_a_departing_leader_acknowledges_counts_unless_a_restore_came_between():
    story = Story()
    story.kill(2)
    story.cluster.history.replied(story.members[2], 11)
    assert story.cluster.revision == 11
    story.run(3)
    assert story.cluster.view.epoch.number == 1
    story.cluster.history.replied(story.members[2], 12)
    assert story.cluster.revision == 10


def test_probes_that_are_slow_everywhere_eject_nobody():
    story = Story()
    for n, seconds in ((1, 3.0), (2, 2.5), (3, 1.7)):
        story.delay([n], seconds=seconds)
    for _ in range(200):
        story.run(0.1)
        assert (story.ejected, story.route(Route.LEADER)) == (set(), 2)


def test_writes_wait_for_the_election_when_the_leader_dies_or_freezes():
    for fault in (lambda story: story.kill(2), lambda story: story.delay([2])):
        story = Story()
        fault(story)
        story.delay([1, 3], [Probe.READ])
        for _ in range(30):
            story.run(0.1)
            assert story.route(Route.LEADER) in (2, None)
        assert story.route(Route.LEADER) is None
        story.elect(3, 6, among=[1, 3])
        story.run(0.2)
        assert (story.route(Route.LEADER), story.ejected) == (3, {2})


def test_writes_go_through_a_follower_once_a_quorum_read_shows_the_absent_leader_alive():
    story = Story()
    story.kill(2)
    story.run(0.8)
    assert story.route(Route.LEADER) is None
    story.run(0.4)
    assert story.route(Route.LEADER) == 1


def test_writes_go_through_a_follower_while_the_leader_defragments():
    story = Story()
    story.delay([2])
    story.run(1.3)
    assert story.route(Route.LEADER) == 1


@pytest.mark.parametrize("moves_leader", [True, False], ids=["any proxy may", "this one asks"])
def test_writes_do_not_go_through_a_follower_while_a_stalled_leader_hands_over(moves_leader):
    story = Story(moves_leader=moves_leader)
    story.delay([2])
    story.run(1.3)
    if not moves_leader:
        assert story.route(Route.SURE_LEADER) == 1
        story.cluster.handing_over(story.now)
        story.run(0.1)
    assert (story.route(Route.SURE_LEADER), story.route(Route.LEADER)) == (None, 1)
    story.run(1)
    assert story.route(Route.SURE_LEADER) == 1


def test_unlisted_leader_is_reached_through_a_follower_but_not_during_an_election():
    story = Story(listed=(1, 3))
    assert story.route(Route.LEADER) == 1
    story.delay([1, 3], [Probe.READ])
    story.run(0.5)
    assert story.route(Route.LEADER) is None


def test_cut_off_member_does_not_inflate_the_term():
    story = Story()
    story.said[1] |= {"leader_id": 0, "term": 99}
    story.run(1)
    assert (story.cluster.view.term, story.route(Route.LEADER), story.ejected) == (5, 2, {1})


def test_deposed_leader_that_does_not_know_it_gets_no_writes():
    story = Story()
    story.delay([2], [Probe.READ])
    story.elect(1, 6, among=[1, 3])
    story.run(0.2)
    assert story.route(Route.LEADER) == 1


@pytest.mark.parametrize("term", [5, 6])  # Status gives the term of the latest entry that was applied.
def test_older_report_does_not_bring_back_a_replaced_leader(term):
    story = Story()
    story.run(3)
    story.kill(2)
    story.delay([1, 3], [Probe.READ])
    story.delay([3])
    story.said[1] |= {"leader_id": 1, "term": term}
    story.run(0.1)
    assert story.cluster.view.leader_id == 1

    story.members[1].liveness.read_failed(by_new_leader=True)
    story.cluster.refresh(story.now)
    assert story.cluster.view.leader_id == 0


def test_second_change_of_leader_is_followed_at_once_though_status_has_the_old_term():
    story = Story()
    story.elect(1, 6, among=[1, 2, 3])
    story.run(0.2)
    story.delay([1])
    story.said[2]["leader_id"] = story.said[3]["leader_id"] = 3
    story.run(0.1)
    assert story.route(Route.LEADER) == 3


def test_election_alone_leaves_nobody():
    story = Story()
    story.elect(0, 5, among=[1, 2, 3])
    story.run(3)
    assert (story.route(Route.FIRST), story.route(Route.LOCAL)) == (None, 1)
    story.elect(3, 6, among=[2, 3])
    story.run(0.3)
    assert story.ejected == set()
    story.elect(3, 6, among=[1])
    story.run(1)
    assert (story.ejected, story.members[1].state) == (set(), State.SERVING)


def test_restore_is_a_read_below_a_revision_seen_before_it_was_sent():
    story = Story()
    story.delay([1, 2, 3], seconds=0.25)
    story.run(0.1)
    story.cluster.history.replied(story.members[2], 50)  # While the reads are on their way.
    story.run(0.3)
    assert story.cluster.view.epoch.number == 0
    story.run(1.5)
    epoch = story.cluster.view.epoch
    assert (epoch.number, epoch.first_revision, epoch.lost_revision) == (1, 10, 50)


@pytest.mark.parametrize("restarts", [False, True])
def test_diverged_member_stays_out_until_its_reads_have_long_agreed(restarts):
    story = Story()
    story.lacks[1] = 2
    story.restart(1)
    story.run(30)
    assert (story.members[1].state, story.route(Route.FIRST)) == (State.DIVERGED, 2)
    story.lacks[1] = 0
    if restarts:
        story.restart(1)
    story.run(9)
    assert story.route(Route.FIRST) == 2
    story.run(2)
    assert (story.route(Route.FIRST), story.cluster.view.epoch.number) == (1, 0)


def test_one_stale_read_holds_a_member_back_until_its_next():
    story = Story()
    story.lacks[1] = 2
    story.run(0.1)
    assert (story.route(Route.FIRST), story.ejected) == (2, set())
    story.lacks[1] = 0
    story.run(0.1)
    assert story.route(Route.FIRST) == 1


def test_with_no_quorum_local_reads_go_to_the_member_that_has_applied_most():
    story = Story()
    for n, index in (1, 40), (2, 50), (3, 50):
        story.said[n]["applied_index"] = index
    story.kill(2)
    story.elect(0, 5, among=[1, 3])
    story.run(2)
    assert (story.route(Route.LOCAL), story.route(Route.BACKUP)) == (3, 3)
    assert not story.cluster.view.quorum_is_lost
    story.run(2)
    assert story.cluster.view.quorum_is_lost


def test_member_that_is_being_removed_gets_no_status_but_not_for_long():
    story = Story()
    liveness = story.members[2].liveness
    liveness.may_be_removed(story.now)
    story.cluster.refresh(story.now)
    assert (liveness.is_spared(story.now + 1), story.route(Route.OLDEST)) == (True, 1)
    liveness.may_be_removed(story.now + 3)
    assert not liveness.is_spared(story.now + 3.1)


def test_durations_that_are_out_of_order_are_refused():
    with pytest.raises(ValueError, match="overdue, stall"):
        Timing(stall=0.1)


def seconds_until(story, state):
    start = story.now
    while story.members[1].state is not state:
        story.run(0.1)
        assert story.now - start < 600
    return story.now - start


def test_member_that_flaps_stays_out_twice_as_long_each_time():
    story, absences = Story(), []
    for _ in range(4):
        story.delay([1], [Probe.READ], 0.35)
        assert seconds_until(story, State.SLOW) < 4
        assert (story.route(Route.FIRST), story.ejected) == (2, set())
        story.delay([1], seconds=0)
        absences.append(seconds_until(story, State.SERVING))
    assert [round(seconds / 5) for seconds in absences] == [1, 2, 4, 8]


def test_many_long_replies_excuse_a_member_and_an_occasional_one_does_not():
    for megabytes, state in (2, State.SLOW), (10, State.SERVING):
        story = Story()
        story.delay([1], [Probe.READ], 0.35)
        for _ in range(10):
            story.cluster.long_reply(story.now - 0.35, megabytes << 20, story.now)
            story.run(1)
        assert story.members[1].state is state


@pytest.mark.parametrize("busy", [1, 2], ids=["follower", "leader"])
@pytest.mark.parametrize(("megabytes", "blamed"), [(2, True), (100, False)])
def test_nobody_is_blamed_until_an_open_list_has_shown_its_size(busy, megabytes, blamed):
    story = Story()
    cluster, sent_at = story.cluster, story.now

    def verdicts():
        return story.members[busy].state is State.SLOW, cluster.view.leader_is_slow

    cluster.lists.sent("list", sent_at)
    story.delay([busy], [Probe.READ], 0.35)
    story.run(8)
    assert verdicts() == (False, False)
    cluster.long_reply(sent_at, megabytes << 20, story.now)
    cluster.lists.ended("list")
    story.run(0.1)
    assert verdicts() == (blamed, blamed and busy == 2)


def test_lists_that_overlap_without_end_do_not_shield_a_slow_member():
    story = Story()
    story.delay([1], [Probe.READ], 0.35)
    for number in range(8):
        story.cluster.lists.sent(number, story.now)
        story.cluster.lists.ended(number - 2)
        story.run(0.5)
    assert story.members[1].state is State.SLOW


def test_list_that_is_never_answered_shields_a_slow_member_for_ten_seconds_each_time():
    story = Story()
    story.cluster.lists.sent("list", story.now)
    for _ in range(2):
        story.delay([1], [Probe.READ], 0.35)
        assert 12 <= seconds_until(story, State.SLOW) < 13
        story.delay([1], seconds=0)
        seconds_until(story, State.SERVING)
        story.run(1)


def test_connection_is_dead_only_if_the_member_answers_on_another_long_after():
    story = Story()
    member, asked_at = story.members[1], story.now
    story.run(1)
    assert not silence.is_dead(member, asked_at, heard_at=asked_at - 1, timing=Timing())
    story.run(0.5)
    assert silence.is_dead(member, asked_at, heard_at=asked_at - 1, timing=Timing())
    assert not silence.is_dead(member, asked_at, heard_at=asked_at + 0.1, timing=Timing())

    # A frozen member answers on neither, and when it thaws, one connection has to be first.
    story.delay([1])
    asked_at = story.now
    story.run(10)
    assert not silence.is_dead(member, asked_at, heard_at=asked_at - 1, timing=Timing())
    story.delay([1], seconds=0)
    story.run(0.3)
    assert not silence.is_dead(member, asked_at, heard_at=asked_at - 1, timing=Timing())


def test_one_lucky_read_among_slow_ones_neither_ejects_a_member_nor_draws_hedges():
    story = Story()
    assert story.route(Route.SECOND) == 2
    story.delay([1, 2, 3], [Probe.READ], 0.7)
    story.run(2)
    story.delay([1], [Probe.READ], 2.5)
    story.delay([2], [Probe.READ], 0)
    for _ in range(20):
        story.run(0.1)
        assert story.ejected == set()
        assert story.route(Route.SECOND) is None

    story.delay([1], [Probe.READ])
    story.run(3)
    assert story.ejected == {1}


def test_a_stalled_member_whose_reads_stay_slow_comes_back_as_slow_even_if_its_status_lags():
    story = Story()
    story.delay([1], [Probe.READ], 1.25)
    story.delay([1], [Probe.STATUS], 0.75)
    story.run(3.5)
    assert story.ejected == {1}
    story.delay([1], seconds=0)
    story.run(1)
    assert story.members[1].state is State.SLOW
