"""What the tests share. The fixtures are in `conftest.py`, the servers in `etcd_retry_proxy._lab`."""

from tests.support.certs import Authority, Identity
from tests.support.etcd import Etcd, Stream, compare_mod, delete_op, get_op, prefix_end, put_op
from tests.support.proxies import acquainted, during_an_election, exceeds, reaches
from tests.support.running import eventually, run

# For a cluster that must keep its leader: at the default of 1 s, a busy disk can start an election.
STEADY_LEADER = ["--election-timeout=5000"]
# A proxy that is itself kept waiting for CPU calls nobody slow, so this must outlast a busy machine.
VERDICT_SECONDS = 90
# For a build that tests the packaging. The rest of the suite runs on the optimized code.
QUICK_COMPILE = {"MYPYC_OPT_LEVEL": "0"}

__all__ = [
    "QUICK_COMPILE",
    "STEADY_LEADER",
    "VERDICT_SECONDS",
    "Authority",
    "Etcd",
    "Identity",
    "Stream",
    "acquainted",
    "compare_mod",
    "delete_op",
    "during_an_election",
    "eventually",
    "exceeds",
    "get_op",
    "prefix_end",
    "put_op",
    "reaches",
    "run",
]
