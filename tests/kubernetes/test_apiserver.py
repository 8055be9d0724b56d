"""A real kube-apiserver behind the proxy, with eight users, while etcd suffers."""

import asyncio
import contextlib
import json
from typing import NamedTuple

import pytest

from etcd_retry_proxy._lab.faults import strike
from etcd_retry_proxy._lab.process import Process
from tests.support import eventually, exceeds, reaches, run
from tests.support.cluster import Cluster
from tests.support.kubernetes import Apiserver
from tests.support.kubernetes_load import KubernetesLoad
from tests.support.proxy import Proxy
from tools import toolchain

# How long after a fault the proxy may still send a write to its member: at once if the connection closes,
# and 2 s by design if it goes silent. Half a second is added for the request's way to the proxy.
DETECTED_WITHIN_SECONDS = {"kill": 0.5, "restart": 0.5, "freeze": 2.5}
# The one error that the default mode lets through: a write in flight when its member died.
UNKNOWN = "etcdserver: request timed out"


class Stack(NamedTuple):
    cluster: Cluster
    proxy: Proxy
    api: Apiserver


@contextlib.asynccontextmanager
async def running(*proxy_flags):
    async with (
        # kubeadm sets this flag too.
        Cluster(
            toolchain.path("etcd"), flags=["--watch-progress-notify-interval=5s"], partitionable=True
        ) as cluster,
        Proxy(cluster.endpoints, *proxy_flags) as proxy,
        Apiserver(proxy.url) as api,
    ):
        yield Stack(cluster, proxy, api)


async def settled(stack):
    """Wait until the proxy is back to three members, as an operator would between two faults."""
    await reaches(stack.proxy, "usable_members", 3)


async def lead_with_the_watches(stack):
    """Make the member that carries every watch the leader, and return it.

    A stream stays on whichever member it last moved to, so only etcd can tell which that is.
    """
    cluster = stack.cluster

    async def carrier():
        await settled(stack)
        carriers = [m for m in cluster.members if await m.metric("etcd_debugging_mvcc_watcher_total")]
        if len(carriers) > 1:
            # An election has scattered them. These move to the first of the other endpoints.
            await strike(cluster, "restart", carriers[-1])
        elif carriers == [await cluster.leader()]:
            return carriers[0]
        elif carriers:
            await cluster.move_leader(carriers[0])
        return None

    return await eventually(carrier, 60)


async def suffer(stack, load, *names):
    faults = []
    for name in names:
        await settled(stack)
        faults.append(await strike(stack.cluster, name))
        await load.progress()
    return faults


@contextlib.asynccontextmanager
async def moving_leader(cluster):
    """Moves the leader twice a second. Gives the list of the leaders so far."""
    leaders, done = [], asyncio.Event()

    async def move():
        while not done.is_set():
            leader, _ = await asyncio.gather(cluster.move_leader(), asyncio.sleep(0.5))
            leaders.append(leader)

    mover = asyncio.create_task(move())
    try:
        yield leaders
    finally:
        done.set()
        await mover


def write_chart(folder, objects=20):
    (folder / "templates").mkdir()
    (folder / "Chart.yaml").write_text("apiVersion: v2\nname: sample\nversion: 1.0.0\n")
    for index in range(objects):
        config_map = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": f"sample-{index}", "labels": {"chart": "sample"}},
            "data": {"word": "{{ .Values.word }}"},
        }
        (folder / f"templates/{index}.yaml").write_text(json.dumps(config_map))


class TestDefaultMode:
    @pytest.fixture(scope="class")
    @staticmethod
    async def stack():
        async with running() as stack:
            yield stack

    @pytest.mark.parametrize(
        ("method", "signs"),
        [
            ("POST", ["create got 409", "a duplicate"]),
            ("PATCH", ["appended 2 times"]),
            ("DELETE", ["got 404"]),
        ],
    )
    @pytest.mark.long
    async def test_the_load_notices_a_write_applied_twice(self, stack, method, signs):
        class Repeating:
            repeats_left = 8

            async def request(self, *request):
                if request[0] == method and self.repeats_left:
                    self.repeats_left -= 1
                    await stack.api.request(*request)
                return await stack.api.request(*request)

        async with KubernetesLoad(Repeating(), users=1, pause=0) as load:
            await eventually(lambda: len(load.report.requests) > 40)
        for sign in signs:
            assert sign in str(load.report)

    @pytest.mark.long
    async def test_leader_moves_cause_no_error_and_helm_works_throughout(self, stack, tmp_path):
        cluster, proxy, api = stack
        write_chart(tmp_path)

        async def words():
            listed = json.loads(await api.kubectl("get", "configmaps", "-l", "chart=sample", "-o", "json"))
            return [item["data"]["word"] for item in listed["items"]]

        await settled(stack)
        absorbed = await proxy.metric("absorbed_total")
        async with KubernetesLoad(api) as load, moving_leader(cluster) as leaders, asyncio.timeout(120):
            # Until a move has met a call, too.
            while len(leaders) < 24 or await proxy.metric("absorbed_total") == absorbed:
                await api.helm("install", "sample", tmp_path, "--set", "word=old")
                assert await words() == ["old"] * 20
                await api.helm("upgrade", "sample", tmp_path, "--set", "word=new")
                assert await words() == ["new"] * 20
                await api.helm("uninstall", "sample")
                assert await words() == []
        print(load.report)
        assert not load.report.errors
        assert not load.report.wrong_answers

    @pytest.mark.parametrize(("fault", "times"), [("kill", 3), ("freeze", 2), ("restart", 2)])
    async def test_losing_the_leader_fails_only_writes_already_on_their_way(self, stack, fault, times):
        # Users who rest could all be resting when the fault comes.
        async with KubernetesLoad(stack.api, pause=0) as load:
            faults = await suffer(stack, load, *[fault] * times)
        print(load.report)
        assert not load.report.wrong_answers
        writes = [request for request in load.report.requests if request.is_write]
        assert any(w.start < struck.start < w.end for w in writes for struck in faults), (
            "no fault met a write"
        )
        for error in load.report.errors:
            assert error.is_write
            assert any(
                error.start < struck.start + DETECTED_WITHIN_SECONDS[fault] and struck.start < error.end
                for struck in faults
            ), f"{error} was not in flight during one of {faults}"

    @pytest.mark.long
    async def test_watches_caches_and_a_node_reboot_do_not_notice_faults(self, stack, tmp_path):
        cluster, proxy, api = stack
        await settled(stack)
        relists = await api.relists()
        node = await Node.create(api)
        async with ConfigMapWatch(api, tmp_path) as watch:
            reboot = asyncio.create_task(node.reboot_again_and_again())
            try:
                for fault in ("kill", "freeze", "partition", "restart"):
                    carrier = await lead_with_the_watches(stack)
                    streams = await proxy.metric("open_streams", method="Watch/Watch")
                    resumes = await proxy.metric("stream_resumes_total", method="Watch/Watch")
                    striking = asyncio.create_task(strike(cluster, fault, carrier))
                    while not striking.done():
                        await watch.change()
                        await asyncio.wait([striking], timeout=0.1)
                    await striking
                    await check_all_moved(proxy, fault, streams, resumes)
                    await watch.check_list_comes_from_cache()
            finally:
                node.stopping = True
                reboots = await reboot
            await watch.check_nothing_was_missed()
        assert reboots > 0
        assert await api.relists() == relists


async def check_all_moved(proxy, fault, streams, resumes_before):
    async def all_moved():
        moved = await proxy.metric("stream_resumes_total", method="Watch/Watch") - resumes_before
        assert moved >= streams > 0, f"the {fault} did not meet every watch"
        return True

    await eventually(all_moved)


class ConfigMapWatch:
    """`kubectl get --watch` on one ConfigMap, whose counter goes up by one with each change."""

    _COLLECTION = "/api/v1/namespaces/default/configmaps"

    def __init__(self, api, folder):
        self._api, self._log = api, folder / "watch.log"
        self._count = 0

    async def __aenter__(self):
        body = {"metadata": {"name": "watched"}, "data": {"count": "0"}}
        assert (await self._api.request("POST", self._COLLECTION, body))[0] == 201
        # An earlier test's lists are not ours to judge.
        self._fallbacks = _reads(await self._api.metrics(), fallback="true")
        # Given a name instead, kubectl would skip a change made between its first line and its watch.
        selector = "--field-selector=metadata.name=watched"
        command = [toolchain.path("kubectl"), "get", "configmaps", selector, "--watch"]
        self._kubectl = Process([*command, r'-o=jsonpath={.data.count}{"\n"}'], self._log, self._api.env)
        await eventually(self._kubectl.output)
        return self

    async def __aexit__(self, *_):
        await self._kubectl.kill()

    async def change(self):
        self._count += 1
        await self._write("PATCH", f"{self._COLLECTION}/watched", {"data": {"count": str(self._count)}})

    async def _write(self, *request):
        """Make a write that does no harm if it applies twice."""

        async def answered():
            status, reply = await self._api.request(*request)
            return UNKNOWN not in str(reply) and (status, reply)

        status, reply = await eventually(answered, 60)
        assert status in (200, 201), reply

    async def check_list_comes_from_cache(self):
        await self.change()
        # Another resource moves etcd's revision on, so only a progress reply can make the cache fresh.
        other = {"metadata": {"generateName": "other-"}}
        await self._write("POST", "/api/v1/namespaces/default/secrets", other)
        before = _reads(await self._api.metrics(), success="true", fallback="false")
        status, listed = await self._api.request(
            "GET", f"{self._COLLECTION}?fieldSelector=metadata.name=watched"
        )
        assert status == 200, listed
        assert [item["data"]["count"] for item in listed["items"]] == [str(self._count)]
        metrics = await self._api.metrics()
        assert _reads(metrics, success="true", fallback="false") > before
        assert _reads(metrics, fallback="true") == self._fallbacks

    async def check_nothing_was_missed(self):
        await eventually(lambda: str(self._count) in self._kubectl.output().split())
        assert self._kubectl.output().split() == [str(count) for count in range(self._count + 1)]
        assert self._kubectl.running


def _reads(metrics, **labels):
    return metrics.sum("apiserver_watch_cache_consistent_read_total", resource="configmaps", **labels)


class Node:
    """A node, and a reboot script like kured's: lock, cordon, drain, uncordon, release."""

    _LOCK = "example.com/reboot-lock"

    def __init__(self, api):
        self._api = api
        self.stopping = False

    @classmethod
    async def create(cls, api):
        assert (await api.request("POST", "/api/v1/nodes", {"metadata": {"name": "worker"}}))[0] == 201
        return cls(api)

    async def reboot_again_and_again(self):
        reboots = 0
        while not self.stopping:
            reboots += 1
            await self._reboot(f"holder-{reboots}")
        return reboots

    async def _reboot(self, holder):
        # With no kubelet to confirm it, a pod goes only if it has no grace period.
        spec = {
            "nodeName": "worker",
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "c", "image": "none"}],
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": holder}, "spec": spec}
        await self._kubectl("apply", "--validate=false", "--filename=-", input=json.dumps(pod))

        # Without --overwrite, this fails if another holder has the lock, but not if this one has.
        await self._kubectl("annotate", "node", "worker", f"{self._LOCK}={holder}")
        await self._kubectl("cordon", "worker")
        await self._kubectl("drain", "worker", "--force", "--timeout=60s")
        assert await self._state() == (holder, True)
        assert (await self._api.request("GET", f"/api/v1/namespaces/default/pods/{holder}"))[0] == 404
        await self._kubectl("uncordon", "worker")
        assert await self._state() == (holder, False)
        await self._kubectl("annotate", "node", "worker", f"{self._LOCK}-")
        assert await self._state() == (None, False)

    async def _kubectl(self, *arguments, **options):
        """Every step may be repeated. It is, but only while its outcome is unknown."""

        async def answered():
            done = await run(toolchain.path("kubectl"), *arguments, env=self._api.env, check=False, **options)
            # The exit code does not tell: cordon and uncordon report a failed write and exit with 0.
            return UNKNOWN not in done.stderr and done

        done = await eventually(answered, 60)
        assert done.returncode == 0, done

    async def _state(self):
        status, node = await self._api.request("GET", "/api/v1/nodes/worker")
        assert status == 200, node
        return node["metadata"].get("annotations", {}).get(self._LOCK), node["spec"].get(
            "unschedulable", False
        )


@pytest.fixture
async def exactly_once_stack():
    async with running("--exactly-once") as stack:
        yield stack


async def test_exactly_once_gives_no_error_and_no_wrong_answer_under_any_fault(exactly_once_stack):
    stack = exactly_once_stack
    async with KubernetesLoad(stack.api, pause=0) as load:
        async with moving_leader(stack.cluster) as leaders:
            await eventually(lambda: len(leaders) >= 8)
        await suffer(stack, load, "kill", "freeze", "restart", "kill", "kill")
    print(load.report)
    assert not load.report.errors
    assert not load.report.wrong_answers
    await exceeds(stack.proxy, "unknown_writes_total", 0)  # Or no fault met a write.
