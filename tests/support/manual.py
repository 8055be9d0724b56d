"""Running the commands of a page of the manual, as they are written."""

import os
import re
import sys
from pathlib import Path

from etcd_retry_proxy._lab.cache import CONDA_ETCD, conda_program
from tests.support.running import run
from tools import toolchain


class Page:
    def __init__(self, name):
        text = (Path(__file__).parents[2] / "docs" / name).read_text()
        self.commands = {
            section.partition("\n")[0]: commands
            for section in re.split(r"^#+ ", text, flags=re.MULTILINE)
            if (commands := "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)))
        }

    def untested_by(self, test_file):
        return self.commands.keys() - set(re.findall(r'follow\(\s*"(.+?)"', Path(test_file).read_text()))

    def follower(self, folder):
        """`await follow(heading, proxy, **variables)` runs that section's commands."""
        (folder / "etcdctl").symlink_to(conda_program(CONDA_ETCD, "etcdctl"))
        (folder / "etcdutl").symlink_to(toolchain.path("etcdutl"))
        define = f'etcd-retry-proxy() {{ "{sys.executable}" -m etcd_retry_proxy "$@"; }}\n'
        define += "export -f etcd-retry-proxy\n"

        async def follow(heading, proxy, *, check=True, before="", **variables):
            env = {
                "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
                "ETCD_RETRY_PROXY_METRICS_LISTEN": proxy.metrics_listen,
                "ENDPOINTS": proxy.endpoints,
                # Operators have this set, and etcdctl stops if it is given --endpoints as well.
                "ETCDCTL_ENDPOINTS": proxy.endpoints,
            }
            script = define + before + self.commands[heading]
            return await run("bash", "-euc", script, check=check, env=env | variables)

        return follow
