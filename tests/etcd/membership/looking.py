"""What the membership tests ask of a proxy."""

import sys

from tests.support import eventually, run

# Skips etcd's 5 s of "unhealthy cluster" after each change, in tests that are not about that wait.
NO_HEALTH_WAIT = ["--strict-reconfig-check=false"]


async def endpoints(proxy):
    return {endpoint["endpoint"]: endpoint for endpoint in (await proxy.status())["endpoints"]}


async def printed_status(proxy):
    command = [sys.executable, "-m", "etcd_retry_proxy", "status", f"--metrics-listen={proxy.metrics_listen}"]
    return (await run(*command, check=False)).stdout


async def wait_for_states(proxy, expected):
    """Wait until the proxy has exactly these endpoints, in these states."""

    async def reached():
        assert {url: endpoint["state"] for url, endpoint in (await endpoints(proxy)).items()} == expected
        return True

    await eventually(reached)


def serving(members):
    return {member.url: "serving" for member in members}
