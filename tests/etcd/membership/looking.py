"""What the membership tests ask of a proxy."""

import json
import re
import shlex
import sys

from tests.support import eventually, run

# Skips etcd's 5 s of "unhealthy cluster" after each change, in tests that are not about that wait.
NO_HEALTH_WAIT = ["--strict-reconfig-check=false"]


async def endpoints(proxy):
    return {endpoint["endpoint"]: endpoint for endpoint in (await proxy.status())["endpoints"]}


async def own_command(proxy, *arguments):
    address = f"--metrics-listen={proxy.metrics_listen}"
    return await run(sys.executable, "-m", "etcd_retry_proxy", *arguments, address, check=False)


async def printed_status(proxy):
    return (await own_command(proxy, "status")).stdout


async def advice(proxy, words):
    """Wait for the line of advice that has these words."""

    async def given():
        return next((line for line in (await proxy.status())["advice"] if words in line), None)

    return await eventually(given)


async def follow_advice(line):
    """Run the proxy's own command in it, as pasted."""
    (arguments,) = re.findall("`etcd-retry-proxy (.*?)`", line)
    return await run(sys.executable, "-m", "etcd_retry_proxy", *shlex.split(arguments))


async def wait_for_states(proxy, expected):
    """Wait until the proxy has exactly these endpoints, in these states."""

    async def reached():
        assert {url: endpoint["state"] for url, endpoint in (await endpoints(proxy)).items()} == expected
        return True

    await eventually(reached)


def serving(members):
    return {member.url: "serving" for member in members}


def remembered(state_dir):
    file = state_dir / "members.json"
    assert file.exists()
    return json.loads(file.read_text()).get("history", {"revision": 0, "marks": {}})
