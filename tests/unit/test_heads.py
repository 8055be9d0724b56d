"""A path or metadata on which a balancer would close the shared connection is refused at once."""

import pytest

from etcd_retry_proxy._core.metadata import MAX_BYTES, MAX_ENTRIES
from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._core.rpc import Caller, Code
from tests.support import eventually
from tests.support.instant import instant_proxy, settings_with


class Client:
    def __init__(self):
        self.codes = []

    def reply(self, reply):
        self.codes.append(Code.OK)

    def fail(self, failure):
        self.codes.append(failure.code)

    end = fail


@pytest.fixture
async def proxy():
    async with instant_proxy(settings_with(), lambda _: None) as (proxy, _):
        yield proxy
    assert not any(proxy.levels().open_streams.values())


@pytest.mark.parametrize(
    "path",
    [
        *("/etcdserverpb.Maintenance/%44efragment", "/etcdserverpb.Maintenance/Defragment?", "/a/b/../c"),
        *(
            "etcdserverpb.Maintenance/Defragment",
            "//a/b",
            "/../b",
            "/a/b c",
            "/a/b#",
            "/a/b\n",
            "/a/" + "b" * 300,
        ),
    ],
)
async def test_path_that_could_be_read_as_another_is_refused(proxy, path):
    proxy.stream(path, Caller(), client := Client())
    assert client.codes == [Code.UNIMPLEMENTED]


@pytest.mark.parametrize(
    "metadata",
    [
        (("token", "x" * MAX_BYTES),),
        (("a-bin", bytes(MAX_BYTES * 3 // 4)),),
        (("a", ""),) * (MAX_ENTRIES + 1),
    ],
    ids=["long", "long in base64", "many"],
)
async def test_large_metadata_is_refused(proxy, metadata):
    proxy.call(methods.RANGE.path, Caller(metadata), b"", client := Client())
    proxy.stream(methods.WATCH.path, Caller(metadata), client)
    assert client.codes == [Code.RESOURCE_EXHAUSTED] * 2


async def test_metadata_at_the_limits_passes(proxy):
    metadata = (("a", "x" * (MAX_BYTES // MAX_ENTRIES - 1)),) * MAX_ENTRIES
    proxy.call(methods.RANGE.path, Caller(metadata), b"", client := Client())
    await eventually(lambda: client.codes == [Code.OK], interval=0.001)
