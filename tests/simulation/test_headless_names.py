"""One name for several members, whose addresses come and go.

`tests/etcd/membership/test_headless_name.py` has real members and real certificates behind such a name.
"""

import asyncio
import itertools
from dataclasses import replace

import pytest

from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._members.operating import accept, endpoint_named
from tests.simulation import disasters
from tests.simulation.play import Play
from tests.simulation.world import World

NAME = Address("http", "etcd.test", 2379)
A, B, C, D, E, F = (f"127.0.0.{number}" for number in range(11, 17))
ALL_SERVE = dict.fromkeys((A, B, C), "serving")


class Pods(World):
    """`dns` is what the name has, and `hosts` the machines that take turns at each address."""

    patience_seconds = 600
    member = Play.member

    def __init__(self, seed, plot):
        super().__init__(seed)
        self._plot, self.dns, self.hosts, self.dialled = plot, [A, B, C], {A: [1], B: [2], C: [3]}, []

    def set_up(self):
        self.histories, self._turns = [self.etcd], itertools.count()
        self._dial, self.network.dial = self.network.dial, self.dial
        self.etcd.store.put(b"/data")

    def may_seem_restored(self):
        return len(self.histories) > 1

    async def look_up(self, address, timeout):
        await asyncio.sleep(0.01)
        return sorted(self.dns)

    def dial(self, address, on_reply=None):
        if address.host != NAME.host:
            return self._dial(address, on_reply)
        ip = address.ip or self.rng.choice([ip for ip in self.dns if ip in self.hosts] or [None])
        self.dialled.append(address.ip)
        machines = self.hosts.get(ip, [1])
        link = self._dial(replace(address, port=machines[next(self._turns) % len(machines)]), on_reply)
        if ip not in self.hosts:
            link.go_away()
        return link

    async def story(self):
        await disasters.put_directly(self, "m1", 5)
        await self._plot(self)

    async def start_proxy(self, *others, **flags):
        self.add_sidecar(endpoints=(NAME, *others), **flags)
        await asyncio.sleep(3)

    @property
    def rows(self):
        """By address, or by URL if it is not one address of the name."""
        return {e.endpoint.removeprefix(f"{NAME}/"): e for e in self.proxy.members.summary.endpoints}

    @property
    def states(self):
        return {ip: row.state for ip, row in self.rows.items()}

    async def settles_at(self, states, seconds=8):
        await self.until(lambda: self.states == states, seconds)
        await asyncio.sleep(3)
        assert self.states == states


def story(plot):
    @pytest.mark.parametrize("seed", range(3))
    async def test(seed):
        assert (await asyncio.to_thread(Pods(seed, plot).run)).violations == []

    return test


@story
async def test_writes_follow_the_leader_and_the_name_keeps_its_place(pods):
    await pods.start_proxy(Address("http", "127.0.0.1", 3))
    assert list(pods.states.items()) == [*ALL_SERVE.items(), ("http://127.0.0.1:3", "serving")]
    for name, ip in (("m2", B), ("m1", A)):
        await disasters.lead(pods, name)
        await asyncio.sleep(2)
        assert [at for at, row in pods.rows.items() if "writes" in row.serves] == [ip]


@pytest.mark.parametrize(
    ("dns", "hosts"),
    [
        pytest.param([A], {A: [1]}, id="one address"),
        pytest.param([A, "::1"], {A: [1]}, id="localhost"),
        pytest.param([A, B], {A: [1], B: [1]}, id="two interfaces"),
        pytest.param([A, B], {B: [1]}, id="two interfaces, of which one listens"),
        pytest.param([A], {A: [1, 2, 3]}, id="balancer"),
        pytest.param([A, "::1"], {A: [1, 2, 3], "::1": [1, 2, 3]}, id="dual-stack balancer"),
    ],
)
async def test_an_ordinary_name_stays_one_endpoint(dns, hosts):
    async def plot(pods):
        pods.dns, pods.hosts = dns, hosts
        await pods.start_proxy()
        assert not await pods.until(lambda: pods.states != {str(NAME): "serving"}, 30)

    assert (await asyncio.to_thread(Pods(0, plot).run)).violations == []


@story
async def test_a_dual_stack_service_counts_only_a_family_that_answers(pods):
    pods.dns += ["::a", "::b", "::c"]
    await pods.start_proxy()
    assert pods.states == ALL_SERVE


@story
async def test_a_name_that_gains_members_is_split_while_it_serves(pods):
    pods.dns = [A]
    await pods.start_proxy()
    pods.dns = [A, B, C]
    held = 0
    for _ in range(1500):
        await asyncio.sleep(0.01)
        assert "serving" in pods.states.values()
        held += 0.01 * (not pods.proxy.members.summary.writable)
    # Writes wait for any leader's new connection to be admitted, but not for a handover.
    assert held < 0.1
    assert pods.states == ALL_SERVE


@story
async def test_a_name_that_does_not_exist_yet_is_split_once_it_does(pods):
    pods.dns = []
    await pods.start_proxy()
    assert pods.states == {str(NAME): "down"}
    pods.dns = [A, B, C]
    await pods.settles_at(ALL_SERVE, 15)


@story
async def test_a_pod_that_moves_is_followed_and_its_old_address_is_never_dialled(pods):
    await pods.start_proxy()
    await disasters.stop(pods, "m1")
    pods.dns.remove(A)
    await pods.settles_at(ALL_SERVE | {A: "down"})
    pods.dialled.clear()
    await asyncio.sleep(10)

    pods.hosts[D], pods.dns = [1], [B, C, D]
    await disasters.start(pods, "m1")

    await pods.settles_at(dict.fromkeys((B, C, D), "serving"))
    assert set(pods.dialled) == {D}


@story
async def test_pods_that_dns_drops_as_unready_stay_in_use(pods):
    await pods.start_proxy()
    pods.dns = [C]
    assert not await pods.until(lambda: pods.states != ALL_SERVE, 20)


@story
async def test_a_pod_that_returns_at_its_address_is_dialled_again(pods):
    await pods.start_proxy()
    await disasters.stop(pods, "m2")
    pods.dns.remove(B)
    await asyncio.sleep(5)
    await disasters.start(pods, "m2")
    pods.dns.append(B)
    await pods.settles_at(ALL_SERVE)


@story
async def test_a_replaced_member_leaves_no_voter_behind(pods):
    await pods.start_proxy()
    pods.hosts, pods.dns = {A: [1], B: [2], D: [3]}, [A, B, D]
    await disasters.lead(pods, "m1")
    await asyncio.sleep(1)
    await disasters.join(pods, "m3")
    await pods.settles_at(dict.fromkeys((A, B, D), "serving"))


@story
async def test_a_wiped_member_is_outvoted_from_the_start(pods):
    await disasters.wipe(pods, "m1")
    await pods.start_proxy()
    await pods.settles_at(ALL_SERVE | {A: "foreign"})
    # Dialled as one endpoint, the name could have led to the wiped member, as its own majority.
    assert set(pods.dialled) == {A, B, C}


@story
async def test_the_last_member_in_dns_is_no_majority(pods):
    await pods.start_proxy()
    await disasters.stop(pods, "m1", "m2", "m3")
    pods.dns = [A]
    await asyncio.sleep(5)
    await disasters.force_new_cluster(pods, "m1")

    await pods.settles_at({A: "split", B: "down", C: "down"})
    assert f"accept {NAME}/{A}" in " ".join(pods.proxy.members.summary.advice)
    accept(pods.proxy.members, f"{NAME}/{A}")
    await pods.settles_at({A: "serving"})


@story
async def test_a_restore_on_new_addresses_is_followed(pods):
    await pods.start_proxy()
    await disasters.snapshot(pods)
    await disasters.restore(pods, "m1", "m2", "m3")
    pods.hosts, pods.dns = {D: [1], E: [2], F: [3]}, [D, E, F]
    await pods.settles_at(dict.fromkeys((D, E, F), "serving"), 40)


@story
async def test_discovered_members_are_added_to_those_of_the_name(pods):
    # The members advertise loopback URLs, which count only beside an endpoint on loopback.
    await pods.start_proxy(Address("http", "127.0.0.1", 1), discover=True)
    await pods.settles_at(ALL_SERVE | {f"http://127.0.0.1:{number}": "serving" for number in (1, 2, 3)})


@story
async def test_an_operator_names_a_member_as_shown_or_by_its_address(pods):
    await pods.start_proxy()
    members = pods.proxy.members
    for typed in (f"{NAME}/{B}", f" ETCD.test:2379/{B}/ ", B, f"{B}:2379,", f"http://{B}:2379"):
        assert endpoint_named(members, typed).url == f"{NAME}/{B}"
    for typed in (str(NAME), D, f"{B}:2380"):
        with pytest.raises(ValueError, match=f"it has {NAME}/{A}, "):
            endpoint_named(members, typed)
