"""The command line, with the settings that have no flag changed, so that minutes can pass in seconds."""

import json
import sys
from dataclasses import replace


def tuned(*, max_slots=None, **timing):
    """A `program` for the lab's `Proxy`. The keywords are fields of `Timing`."""
    return [sys.executable, "-P", __file__, json.dumps([max_slots, timing])]


if __name__ == "__main__":
    from etcd_retry_proxy import _cli
    from etcd_retry_proxy._cli import serve

    max_slots, timing = json.loads(sys.argv.pop(1))
    real = serve.serve
    serve.serve = lambda it: real(
        replace(it, timing=replace(it.timing, **timing), max_slots=max_slots or it.max_slots)
    )
    _cli.main()
