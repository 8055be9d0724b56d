"""Which form of the code this is. `hatch_build.py` makes the compiled one."""

from importlib.util import find_spec
from typing import Final

COMPILED: Final = find_spec("etcd_retry_proxy._compiled__mypyc") is not None
