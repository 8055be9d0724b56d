"""Fixtures that start real servers, and end them after the test. A failed test shows their logs.

`ETCD_VERSION` (3.4 to 3.7; 3.6 by default) picks the etcd.
"""

import os

# gRPC reads these on import. Its fork handlers would run, and can hang, whenever a test starts a process.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import contextlib
import secrets

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import STEADY_LEADER, Authority, Etcd, acquainted  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402
from tests.support.kubernetes import Apiserver  # noqa: E402
from tests.support.proxy import Proxy  # noqa: E402
from tests.support.relay import Relay  # noqa: E402
from tools import toolchain  # noqa: E402

_STARTED = pytest.StashKey[list]()


@pytest.fixture
async def start(request):
    """`await start(thing)` enters any async context manager, and leaves it after the test."""
    started = request.node.stash.setdefault(_STARTED, [])
    async with contextlib.AsyncExitStack() as stack:

        async def enter(thing):
            started.append(await stack.enter_async_context(thing))
            return started[-1]

        yield enter


@pytest.fixture
def make_cluster(start):
    """`await make_cluster(size=3, version=None, **options)`: a healthy `Cluster`, which lists the options."""
    return lambda size=3, *, version=None, **options: start(
        Cluster(toolchain.path(f"etcd-{version}" if version else "etcd"), size, **options)
    )


@pytest.fixture
async def cluster(make_cluster):
    """Three fresh members for this test to break. They can be partitioned."""
    return await make_cluster(partitionable=True)


@pytest.fixture(scope="session")
async def shared_cluster():
    """Three members that all tests share. Keep to keys under `prefix`, and cause no fault but in a relay.

    Its revision can move at any time, as the leases of earlier tests expire.
    """
    async with Cluster(toolchain.path("etcd"), flags=STEADY_LEADER) as shared:
        yield shared


@pytest.fixture
def prefix():
    """A key prefix that no other test has, as text that ends in a slash."""
    return f"/test-{secrets.token_hex(4)}/"


@pytest.fixture
def make_proxy(start):
    """`await make_proxy(to, *flags, **options)`: a `Proxy` before a cluster, a relay or some URLs.

    Unless `ready` is false, it is ready and has probed every endpoint.
    """

    async def make(to, *flags, ready=True, **options):
        proxy = await start(Proxy(getattr(to, "endpoints", to), *flags, ready=ready, **options))
        return await acquainted(proxy) if ready else proxy

    return make


@pytest.fixture
def make_relay(start):
    """`await make_relay(to, balance=False)`: a `Relay` before a cluster's members or some URLs."""
    return lambda to, **options: start(Relay(getattr(to, "urls", to), **options))


@pytest.fixture
def connect(start):
    """`await connect(to, **options)`: an `Etcd` client of a proxy, a member or a URL."""
    return lambda to, **options: start(Etcd(getattr(to, "url", to), **options))


@pytest.fixture
def make_apiserver(start):
    """`await make_apiserver(to, *flags, ready=True)`: an `Apiserver` on a proxy or on `URL,URL`."""
    return lambda to, *flags, **options: start(Apiserver(getattr(to, "url", to), *flags, **options))


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture(scope="session")
def etcd_version():
    """The release line under test, as in `(3, 6)`."""
    return tuple(int(part) for part in toolchain.etcd_version().split("."))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown":
        # A fixture of wider scope may be a server, or a named tuple of them.
        fixtures = (
            part
            for value in getattr(item, "funcargs", {}).values()
            for part in (value if isinstance(value, tuple) else [value])
        )
        for thing in {id(thing): thing for thing in (*item.stash.get(_STARTED, []), *fixtures)}.values():
            report.sections += [
                (f"end of {log.name} ({log.parent.name})", "\n".join(log.read_text().splitlines()[-lines:]))
                for log, lines in _logs(thing)
                if log.exists()
            ]
    return report


def _logs(thing):
    match thing:
        case Proxy():
            return [(thing.process.log, 100)]
        case Apiserver():
            return [(thing.process.log, 15)]
        case Cluster():
            return [(member.log, 3) for member in thing.members]
    return []
