"""When a MemberAdd of unknown outcome may be sent again."""

import pytest

from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.retry import methods, outcomes
from etcd_retry_proxy._core.retry.membership import Change, FollowUp, Join, Pause
from etcd_retry_proxy._core.retry.steps import Fail
from etcd_retry_proxy._core.rpc import Code, Failure, Origin
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.unit.test_cluster import Story
from tests.unit.worlds import world_of


@pytest.mark.parametrize(
    ("cause", "step"),
    [
        (Failure(Code.DEADLINE_EXCEEDED, "context deadline exceeded", Origin.PROXY), FollowUp),
        (Failure(Code.UNAVAILABLE, "etcdserver: request timed out"), FollowUp),
        (Failure(Code.UNKNOWN, "context deadline exceeded"), FollowUp),
        (Failure(Code.UNAVAILABLE, "connection reset", Origin.PROXY), Pause),
        (outcomes.OUTCOME_UNKNOWN, Pause),
    ],
)
def test_add_is_followed_up_after_a_timeout_whoever_noticed_it_and_never_after_a_lost_connection(cause, step):
    story, request = Story(), pb.MemberAddRequest(peer_urls=["http://new"]).SerializeToString()
    join = Join(world_of(story.cluster), Change(methods.MEMBER_ADD, request), None, CallEnded("", None, None))
    join.begin(300, 0)
    join.turn_came()
    assert join.answered(b"", 0).request == request

    assert isinstance(join.failed(Fail(outcomes.OUTCOME_UNKNOWN, True, cause, story.members[2]), 2), step)
