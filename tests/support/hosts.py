"""The command line, with a file in the place of DNS. It knows no other name."""

import json
import socket
import sys
from pathlib import Path


class Hosts:
    def __init__(self, folder):
        self._file = folder / "hosts.json"
        self.program = [sys.executable, "-P", __file__, str(self._file)]
        """For the lab's `Proxy`."""

    def publish(self, addresses_by_name):
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(addresses_by_name))
        draft.replace(self._file)


if __name__ == "__main__":
    from etcd_retry_proxy import _cli

    file, real = Path(sys.argv.pop(1)), socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        hosts = {} if flags & socket.AI_NUMERICHOST else json.loads(file.read_text())
        flags |= socket.AI_NUMERICHOST
        return [it for ip in hosts.get(host, [host]) for it in real(ip, port, family, type, proto, flags)]

    socket.getaddrinfo = getaddrinfo
    _cli.main()
