"""These tests need root and take minutes each, so only `make test-node` runs them."""

import itertools

import pytest

from tests.node import guide, images
from tests.node.machine import Api, Machine, closed_network
from tests.support.kubernetes_load import KubernetesLoad


@pytest.fixture(scope="session", autouse=True)
def network():
    # Building needs the package indexes, which are out of reach afterwards.
    images.build_all()
    with closed_network():
        yield


@pytest.fixture
def make_node(request, start):
    """`await make_node(number=1, release=CURRENT)`: a `Machine` that has the proxy's image."""

    async def make(number=1, release=images.CURRENT):
        node = await start(Machine(number, release))
        request.node.stash.setdefault(_NODES, []).append(node)
        await node.load(images.proxy())
        return node

    return make


@pytest.fixture
async def stock_node(make_node):
    """A cluster of one node, without the proxy."""
    node = await make_node()
    node.configure()
    await node.sh("kubeadm init --config /etc/kubernetes/kubeadm.yaml")
    return node


@pytest.fixture
async def patched_node(make_node):
    """A cluster of one node, which has had the proxy from the start."""
    node = await make_node()
    node.configure(patched=True)
    await guide.follow(node, guide.INIT, guide.CHECK)
    return node


@pytest.fixture
def users(start):
    """`async with await users(node) as load:` runs API users, who must get no wrong answer."""

    async def make(node, address=None):
        return _HonestLoad(await start(Api(node, address)), users=4, pause=0.2)

    return make


class _HonestLoad(KubernetesLoad):
    async def __aexit__(self, failure, *_):
        await super().__aexit__(failure)
        served = [request.end for request in self.report.requests if request.error is None]
        gaps = [
            f"{later - sooner:.0f} s" for sooner, later in itertools.pairwise(served) if later - sooner > 2
        ]
        print(f"{self.report}\n  times without an answer: {', '.join(gaps) or 'none over 2 s'}")
        assert not self.report.wrong_answers, self.report


_NODES = pytest.StashKey[list]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown":
        for node in item.stash.get(_NODES, []):
            report.sections += node.logs().items()
    return report
