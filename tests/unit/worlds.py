"""What the core's machines share, for a test that drives one by hand."""

from etcd_retry_proxy._core.retry.budget import HoldQueue, RetryBudget
from etcd_retry_proxy._core.retry.delivery import World
from etcd_retry_proxy._core.retry.patience import Patience


def world_of(cluster):
    timing = cluster.timing
    holds, patience = HoldQueue(100, 1 << 20), Patience(10, timing)
    return World(cluster, RetryBudget(timing, 0), holds, patience, [].append, lambda: 0.5)
