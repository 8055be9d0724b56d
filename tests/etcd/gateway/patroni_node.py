"""What a Patroni primary does with etcd, through Patroni's own etcd3 layer and without PostgreSQL.

    python patroni_node.py CONFIGURATION_AS_JSON

It prints a line of JSON for each round and for each complaint in Patroni's log, until it is killed. It needs
a process of its own, since Patroni patches urllib3 and starts threads that never end.
"""

import itertools
import json
import logging
import sys
import time

from patroni.dcs import get_dcs


def report(**fields):
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


class Complaints(logging.Handler):
    def emit(self, record):
        report(complaint=record.getMessage(), source=record.funcName)


def main(configuration):
    logging.basicConfig(level=logging.WARNING, handlers=[Complaints()])
    dcs = get_dcs(configuration)
    dcs.get_cluster()
    assert dcs.attempt_to_acquire_leader()
    for position in itertools.count(1):
        cluster = dcs.get_cluster()
        report(
            leader=cluster.leader and cluster.leader.name,
            renewed=dcs.update_leader(cluster, position),
            announced=dcs.touch_member({"role": "primary", "xlog_location": position}),
        )
        time.sleep(0.1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
