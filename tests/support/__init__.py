"""What the tests share. The fixtures are in `conftest.py`, the servers in `etcd_retry_proxy._local`."""

from tests.support.certs import Authority, Identity
from tests.support.etcd import Etcd, Stream, compare_mod, delete_op, get_op, prefix_end, put_op
from tests.support.running import eventually, run

__all__ = [
    "Authority",
    "Etcd",
    "Identity",
    "Stream",
    "compare_mod",
    "delete_op",
    "eventually",
    "get_op",
    "prefix_end",
    "put_op",
    "run",
]
