"""The commands of docs/maintenance.md, run under load and without --exactly-once. No call may fail."""

import asyncio
import os
import time
from types import SimpleNamespace

import pytest

from etcd_retry_proxy._lab.ports import HOST, free_port
from tests.etcd.membership.looking import NO_HEALTH_WAIT, own_command, serving, wait_for_states
from tests.support import eventually, reaches
from tests.support.manual import Page
from tests.support.restarts import SERVE, Activated, SteadyCalls
from tests.support.traffic import Traffic
from tests.support.tuned import tuned

PAGE = Page("maintenance.md")
# A busy machine must not add an election of its own.
FLAGS = ["--election-timeout=3000", *NO_HEALTH_WAIT]


@pytest.fixture
def follow(tmp_path):
    return PAGE.follower(tmp_path)


def test_no_section_goes_untested():
    assert not PAGE.untested_by(__file__)


@pytest.mark.long
async def test_nightly_defragmentation_and_a_rolling_restart(
    make_cluster, make_proxy, connect, follow, prefix, tmp_path
):
    cluster = await make_cluster(flags=FLAGS)
    proxy = await make_proxy(cluster)
    asked, done = tmp_path / "asked", tmp_path / "done"
    restart_etcd = f'restart_etcd() {{ touch "{asked}"; read -r < "{done}"; }}\n'
    os.mkfifo(done)

    async with Traffic(await connect(proxy), prefix) as traffic:
        defragmented = await follow("Defragmenting", proxy, MEMBERS=" ".join(cluster.urls))
        assert defragmented.stdout.count("is drained and idle") == 3
        for member in [await cluster.leader(), (await cluster.followers())[0]]:
            upgrade = asyncio.create_task(
                follow("Upgrading etcd", proxy, before=restart_etcd, MEMBER=member.url)
            )
            await eventually(lambda upgrade=upgrade: asked.exists() or upgrade.done())
            asked.unlink()
            assert member.id not in (await traffic.goes_on()).values()
            await member.restart()
            await reaches(proxy, "endpoint_state", 1, endpoint=member.url, state="drained")
            await asyncio.to_thread(done.write_text, "\n")
            await upgrade
        await traffic.goes_on()

    assert traffic.errors == []
    assert await proxy.metric("leader_moves_total", reason="drained") >= 2
    assert "moved the lead" in proxy.logs()
    await wait_for_states(proxy, serving(cluster.members))


async def test_replacing_the_leader(make_cluster, make_proxy, connect, follow, prefix):
    cluster = await make_cluster(flags=FLAGS)
    proxy = await make_proxy(cluster, "--discover")
    old, new = await cluster.leader(), await cluster.new_member()
    client = await connect(proxy)

    async with Traffic(client, prefix) as traffic:
        about = {"PROXY": proxy.url, "NAME": new.name, "PEER_URL": new.peer_url}
        await follow("Replacing a member", proxy, MEMBER=old.url, MEMBER_ID=f"{old.id:x}", **about)
        cluster.members.remove(old)
        await cluster.join(new)
        await follow("Promoting the new member", proxy, MEMBER_ID=f"{new.id:x}", **about)
        await wait_for_states(proxy, serving(cluster.members) | {old.url: "removed"})
        await traffic.goes_on()
    assert traffic.errors == []


async def test_upgrading_the_proxy(shared_cluster, start, follow, prefix):
    """`systemd-socket-activate` stands in for systemd, and a signal for `systemctl restart`."""
    tcp, metrics = f"{HOST}:{free_port()}", f"{HOST}:{free_port()}"
    flags = (f"--endpoints={shared_cluster.endpoints}", f"--listen={tcp}", f"--metrics-listen={metrics}")
    held = await start(Activated([*SERVE, *flags], [tcp]))
    proxy = SimpleNamespace(metrics_listen=metrics, endpoints=shared_cluster.endpoints)

    async with SteadyCalls([tcp], prefix) as client:
        await client.progress()
        old = held.proxy.pid
        systemctl = f"systemctl() {{ kill {old}; tail --pid={old} -f /dev/null; }}\n"
        await follow("Upgrading the proxy", proxy, before=systemctl)
        assert held.proxy.pid != old
        await client.progress()
    assert (client.figures["errors"], client.figures["wrong"]) == (None, None)


async def test_drain_lapses_keeps_the_last_member_and_explains_itself(
    shared_cluster, make_proxy, connect, prefix
):
    first, second = await shared_cluster.followers()
    proxy = await make_proxy([first.url, second.url], program=tuned(command_wait=5))
    client = await connect(proxy)

    async def refusal(*arguments):
        done = await own_command(proxy, *arguments)
        assert (done.returncode != 0, done.stderr.count("\n")) == (True, 1), done
        return done.stderr

    assert first.url in await refusal("drain", "127.0.0.1:9")
    assert "--for" in await refusal("drain", first.url, "--for=soon")
    assert (await own_command(proxy, "drain", f" {first.url.removeprefix('http://')}, ")).returncode == 0
    assert (await client.get(prefix)).header.member_id == second.id
    assert "drained" in (await own_command(proxy, "status")).stdout
    assert "no other member" in await refusal("drain", second.url)

    began = time.monotonic()
    assert (await own_command(proxy, "drain", first.url, "--for", "1S")).returncode == 0
    await wait_for_states(proxy, serving([first, second]))
    assert time.monotonic() - began >= 1
