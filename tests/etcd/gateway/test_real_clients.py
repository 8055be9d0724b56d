"""Real programs use the JSON API, with the manual's set-ups, while leaders are killed, frozen and restarted.

They all live through one series of faults, and each test looks at what one of them saw.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import etcd3gw
import pytest
import yaml

from etcd_retry_proxy._lab.ports import free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.gateway.client import Http, b64, under
from tests.support import Authority, acquainted, eventually, reaches, run
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tools import toolchain

_MANUAL = Path(__file__).parents[3] / "docs/clients.md"


def set_up(heading):
    """The first YAML block under a heading of the manual."""
    section = _MANUAL.read_text().split(f"## {heading}\n")[1]
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])


class Patroni:
    def __init__(self, proxy, folder):
        configuration = set_up("Patroni")
        configuration["etcd3"]["hosts"] = proxy.url.removeprefix("http://")
        # Twice the defaults, so that an election on a busy machine still fits into one try.
        timing = {"ttl": 60, "loop_wait": 10, "retry_timeout": 20}
        configuration |= {"scope": "db", "name": "primary", **timing}
        program = [sys.executable, Path(__file__).with_name("patroni_node.py"), json.dumps(configuration)]
        self.process = Process(program, folder / "patroni.log")

    def lines(self, field):
        assert self.process.running, self.process.output()
        *lines, _unfinished = self.process.output().split("\n")
        return [json.loads(line) for line in lines if line.startswith(f'{{"{field}"')]

    @property
    def rounds(self):
        return len(self.lines("leader"))


class Worker:
    """Repeats `step(n)`. Its first error ends it."""

    def __init__(self, step):
        self.rounds, self._stopping = 0, False
        self._task = asyncio.create_task(self._run(step))

    async def _run(self, step):
        while not self._stopping:
            await step(self.rounds)
            self.rounds += 1
            await asyncio.sleep(0.03)

    def is_past(self, rounds):
        return self._task.done() or self.rounds > rounds

    async def stop(self):
        """Returns its error, if any."""
        self._stopping = True
        return (await asyncio.gather(self._task, return_exceptions=True))[0]


class OpenStack:
    """Reads, writes, leases and a watch through etcd3gw."""

    def __init__(self, proxy):
        self.client = etcd3gw.client(host="127.0.0.1", port=int(proxy.url.rpartition(":")[2]), timeout=30)
        self.client.session.trust_env = False
        self.lease = self.client.lease(60)
        self.client.put("gw/counter", "0", lease=self.lease)
        self.events, self.cancel_watch = self.client.watch("gw/counter")

    def step(self, n):
        assert self.client.replace("gw/counter", str(n), str(n + 1))
        assert self.client.get("gw/counter") == [str(n + 1).encode()]
        lease = self.client.lease(60)
        assert self.client.create(f"gw/{n}", "new", lease=lease)
        assert lease.keys() == [f"gw/{n}".encode()]
        assert self.client.delete(f"gw/{n}")
        assert self.lease.refresh() == 60

    def watched(self, count):
        return [int(event["kv"]["value"]) for event in itertools.islice(self.events, count)]


async def preflight(url, identity, folder):
    """What `kubeadm init`'s checks say of its external etcd. The checks of the host itself do not matter."""
    cluster = set_up("kubeadm") | {"kubernetesVersion": "v1.34.3"}
    files = {"caFile": identity.ca, "certFile": identity.cert, "keyFile": identity.key}
    cluster["etcd"]["external"] |= {"endpoints": [url], **{name: str(file) for name, file in files.items()}}
    node = {
        "apiVersion": cluster["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},  # It refuses loopback, and never dials this.
        "nodeRegistration": {"name": "localhost", "criSocket": f"unix://{folder}/none.sock"},
    }
    folder.mkdir()
    (folder / "kubeadm.yaml").write_text(yaml.safe_dump_all([cluster, node]))
    done = await run(
        *(toolchain.path("kubeadm"), "init", "phase", "preflight", f"--config={folder}/kubeadm.yaml"),
        *("--dry-run", "--ignore-preflight-errors=all", "-v=1"),
        env={"KUBEADM_INIT_DRYRUN_DIR": folder},
    )
    assert "validating the external etcd version" in done.stderr
    return re.findall(r"\[WARNING (ExternalEtcd\S*)\]", done.stderr)


@contextlib.asynccontextmanager
async def killed(member):
    await member.kill()
    yield
    member.start()


@contextlib.asynccontextmanager
async def frozen(member):
    member.freeze()
    yield
    member.thaw()


@contextlib.asynccontextmanager
async def restarted(member):
    await member.restart()
    yield


@pytest.fixture(scope="module")
async def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    identity = Authority(folder).issue("kubeadm")
    tls_url = f"https://127.0.0.1:{free_port()}"
    seen = SimpleNamespace(terms=[], revisions=[], preflights=[])
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        cluster = await enter(Cluster(toolchain.path("etcd")))
        flags = ["--exactly-once", f"--listen={tls_url}", *identity.server_flags]
        proxy = await acquainted(await enter(Proxy(cluster.endpoints, *flags)))
        http, watch = await enter(Http(proxy)), await enter(Http(proxy))
        stranger = Authority(folder, "other-ca").issue("stranger")
        refused = asyncio.create_task(preflight(tls_url, stranger, folder / "stranger"))

        patroni = Patroni(proxy, folder)
        stack.push_async_callback(patroni.process.kill)
        openstack = await asyncio.to_thread(OpenStack, proxy)
        stack.callback(openstack.cancel_watch)
        await watch.open_stream("watch", {"create_request": under("json/")})
        assert (await watch.result())["created"]

        async def write_and_read(n):
            key = {"key": b64(f"json/{n}")}
            put = await http.call("kv/put", key | {"value": b64("v" * 5000)})
            seen.revisions.append(put["header"]["revision"])
            seen.terms.append(("kv/put", int(put["header"]["raft_term"])))
            for route, body in (
                ("kv/range", key | {"keys_only": True}),
                ("kv/range", key | {"keys_only": True, "serializable": True}),
                ("lease/keepalive", {"ID": openstack.lease.id}),
                ("cluster/member/list", {}),
            ):
                reply = await http.call(route, body)
                seen.terms.append((route, int(reply.get("result", reply)["header"]["raft_term"])))

        workers = Worker(write_and_read), Worker(lambda n: asyncio.to_thread(openstack.step, n))
        for worker in workers:
            stack.push_async_callback(worker.stop)

        async def all_make_progress():
            rounds, others = patroni.rounds, [worker.rounds for worker in workers]
            await eventually(lambda: patroni.rounds > rounds + 1, 40)
            await eventually(lambda: all(w.is_past(n + 1) for w, n in zip(workers, others, strict=True)), 40)

        async def lock():
            reply = await cluster.call("KV/Range", pb.RangeRequest(key=b"/service/db/leader"))
            return list(pb.RangeResponse.FromString(reply).kvs)

        await all_make_progress()
        seen.locks = await lock()
        for fault in (killed, frozen, restarted):
            async with fault(await cluster.leader()):
                seen.preflights.append(await preflight(tls_url, identity, folder / fault.__name__))
                await cluster.leader()
                await all_make_progress()
            await cluster.wait_healthy()
            await reaches(proxy, "usable_members", 3)
            await all_make_progress()
        seen.locks += await lock()

        seen.json_error, seen.etcd3gw_error = [await worker.stop() for worker in workers]
        seen.patroni_rounds, seen.patroni_complaints = patroni.lines("leader"), patroni.lines("complaint")
        # A last write shows that nothing was repeated or added before it.
        await http.call("kv/put", {"key": b64("json/end")})
        seen.watch_chunks = [await watch.chunk()]
        while b64("json/end").encode() not in seen.watch_chunks[-1]:
            seen.watch_chunks.append(await watch.chunk())
        seen.etcd3gw_rounds = workers[1].rounds
        watching = asyncio.to_thread(openstack.watched, seen.etcd3gw_rounds)
        seen.etcd3gw_events = await asyncio.wait_for(watching, 30)
        seen.refused_preflight = await refused
    return seen


def test_patroni_keeps_its_leader_lock(seen):
    before, after = seen.locks
    assert after == before
    assert all(
        line == {"leader": "primary", "renewed": True, "announced": True} for line in seen.patroni_rounds
    )
    assert seen.patroni_complaints == []


def test_raft_term_never_goes_back_as_calls_change_member(seen):
    assert len({term for _, term in seen.terms}) >= 4
    assert [(a, b) for a, b in itertools.pairwise(seen.terms) if b[1] < a[1]] == []


def test_etcd3gw_sees_no_error_and_every_event(seen):
    assert seen.etcd3gw_error is None
    assert seen.etcd3gw_events == list(range(1, seen.etcd3gw_rounds + 1))


def test_json_watch_misses_and_repeats_nothing(seen):
    assert seen.json_error is None
    assert all(chunk.index(b"\n") == len(chunk) - 1 for chunk in seen.watch_chunks)
    *events, _ = (
        event["kv"] for chunk in seen.watch_chunks for event in json.loads(chunk)["result"]["events"]
    )
    assert [(base64.b64decode(kv["key"]).decode(), kv["mod_revision"]) for kv in events] == [
        (f"json/{n}", revision) for n, revision in enumerate(seen.revisions)
    ]


def test_kubeadm_accepts_the_proxy_as_its_external_etcd(seen, etcd_version):
    # kubeadm wants etcd 3.5 or later, and must learn the true version.
    assert seen.preflights == 3 * [["ExternalEtcdVersion"] if etcd_version < (3, 5) else []]
    assert seen.refused_preflight == ["ExternalEtcdVersion"]
