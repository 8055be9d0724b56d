"""What the releases so far offered still works, and what they stored still opens.

Commits 2a061c3 and 19e881b both call themselves 0.1.0. The files beside this one were taken from them as
they ran. The second offers all that the first did, and stores the same forms.
"""

import contextlib
import json
import re
from pathlib import Path
from types import NoneType

import pytest
import yaml
from grpc.aio import AioRpcError
from prometheus_client.parser import text_string_to_metric_families

from etcd_retry_proxy._cli import main
from etcd_retry_proxy._cli.flags import settings_of
from etcd_retry_proxy._core.records import Resolution
from etcd_retry_proxy._core.retry.methods import PUT
from etcd_retry_proxy._core.retry.receipts import Slot, as_write
from etcd_retry_proxy._core.retry.settling import Copy
from etcd_retry_proxy._core.timing import Timing
from etcd_retry_proxy._gateway.routes import ROUTES
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.etcd.gateway.client import Http, b64
from tests.etcd.security.commands import check
from tests.support import eventually, exceeds, put_op, reaches

HERE = Path(__file__).parent


def released(name):
    return yaml.safe_load((HERE / name).read_text())


@pytest.mark.parametrize("command", released("flags.yaml"))
def test_every_flag_keeps_its_name_variable_and_form(command):
    options = {name: param for param in main.get_command(None, command).params for name in param.opts}

    for flag, was in released("flags.yaml")[command].items():
        option = options[flag]
        assert option.is_flag == was.get("switch", False), flag
        assert option.multiple >= was.get("repeatable", False), flag
        assert option.envvar == was.get("variable", option.envvar), flag
        for choice in was.get("choices", ()):
            assert option.type.convert(choice, option, None) == choice


def test_serve_keeps_its_defaults_and_the_passwords_variable():
    defaults = [
        f"{flag}={default[0] if isinstance(default, list) else default}"
        for flag, was in released("flags.yaml")["serve"].items()
        if (default := was.get("default"))
    ]
    needed, password = ["--endpoints=etcd", "--user=name"], {"ETCD_RETRY_PROXY_PASSWORD": "secret"}

    settings = settings_of(needed, password)

    assert settings == settings_of(needed + defaults, password)
    assert settings.password.get_secret_value() == "secret"


async def test_the_listeners_http_routes_are_still_there(shared_cluster, make_proxy, start):
    routes, http = released("routes.yaml"), await start(Http(await make_proxy(shared_cluster)))

    for route in routes["listen"]:
        assert (await http.get(route)).status == 200, route
    for version in routes["json-prefixes"]:
        assert "header" in (await http.ask(f"{version}kv/range", {"key": b64("key")})).json
    # Calling each would change the cluster.
    assert {path: ROUTES[path].method.name for path in routes["json"]} == routes["json"]


async def test_routes_status_fields_and_metrics_are_still_there(
    shared_cluster, authority, make_relay, make_proxy, connect, prefix, etcd_version
):
    relay, identity = await make_relay(shared_cluster), authority.issue("proxy")
    flags = ("--exactly-once", f"--receipt-prefix={prefix}receipts", *identity.server_flags)
    proxy = await make_proxy(relay, *flags, listen="https")
    client = await connect(proxy, tls=identity.pem)
    # etcd tells its quota from 3.6 on.
    untold = ("quota_bytes", "quota_used_ratio") if etcd_version < (3, 6) else ()

    for route in released("routes.yaml")["metrics-listen"]:
        assert (await proxy.get(route))[0] == 200

    async def status_with_a_timed_leader():
        await client.put(prefix + "timed")
        await client.get(prefix + "timed")
        now = await proxy.status()
        leaders = [row for row in now["endpoints"] if row["write_seconds"] and row["read_seconds"]]
        return leaders and now | {"endpoints": leaders}

    now, was = await eventually(status_with_a_timed_leader), json.loads((HERE / "status.json").read_text())
    for new, old in ((now, was), *((now[rows][0], was[rows][0]) for rows in ("endpoints", "certificates"))):
        types = {name: type(value) for name, value in old.items()}
        assert {name: type(new[name]) for name in old} == types | dict.fromkeys(old.keys() & untold, NoneType)
    assert was["settings"].keys() - now["settings"].keys() == {"discover", "state-dir"}

    # A counter shows its labels only after its first event.
    async def hedged():
        relay.delay_request(b"delayed", cut=False)
        with contextlib.suppress(AioRpcError):
            await client.get("delayed", timeout=2)
        relay.reset()
        return await proxy.metric("hedges_total")

    await eventually(hedged)
    await client.watch().create(prefix)
    relay.drop_request(b"dropped")
    await client.get("dropped")
    await client.txn(success=[pb.Op(txn=pb.TxnRequest(success=[put_op(prefix + "nested")]))])
    with pytest.raises(AioRpcError, match="future revision"):
        await client.get("key", revision=1 << 60)
    relay.reset()
    await exceeds(proxy, "stream_resumes_total", 0)

    expected = released("metrics.yaml")
    # It has one series, so a new label splits nothing that a query adds up.
    expected["etcd_retry_proxy_build_info"]["labels"].insert(0, "commit")
    for name in untold:
        expected[f"etcd_retry_proxy_endpoint_{name}"]["labels"] = []

    async def all_are_exported():
        await client.get(prefix + "timed")
        exported = {
            family.name + "_total" * (family.type == "counter"): {
                "type": family.type,
                "labels": sorted({label for sample in family.samples for label in sample.labels} - {"le"}),
            }
            for family in text_string_to_metric_families((await proxy.metrics()).text)
        }
        assert {name: exported.get(name) for name in expected} == expected
        return True

    # A member's own figures are back once it has been probed again.
    await eventually(all_are_exported)


async def test_a_saved_member_list_still_starts_a_proxy_whose_seed_is_dead(
    shared_cluster, make_proxy, tmp_path
):
    text, saved = (HERE / "members.json").read_text(), released("members.json")
    dead, (first, second, _) = f"http://{HOST}:{free_port()}", shared_cluster.members
    today = dict(zip(saved["endpoints"], (dead, first.url, second.url), strict=True))
    today[saved["cluster_id"]] = f"{(await first.status()).header.cluster_id:x}"
    (tmp_path / "members.json").write_text(re.sub("|".join(today), lambda old: today[old[0]], text))

    proxy = await make_proxy(today[saved["seeds"][0]], "--discover", f"--state-dir={tmp_path}")

    await reaches(proxy, "usable_members", 3)

    # An operator can go back, so what is saved now has the same form.
    def saved_again():
        now = json.loads((tmp_path / "members.json").read_text())
        return shared_cluster.urls[2] in now["endpoints"] and now

    now = await eventually(saved_again)
    assert now["format"] == saved["format"]
    assert {name: type(now[name]) for name in saved} == {name: type(value) for name, value in saved.items()}


def test_a_receipt_still_tells_its_writes_fate():
    fates = {"done": Resolution.APPLIED, "fenced": Resolution.NOT_APPLIED, "free": Resolution.UNRESOLVED}
    for key, value in released("receipts.json").items():
        word, _, attempt_id = value.partition(" ")
        slot = pb.KeyValue(key=key.encode(), value=value.encode(), mod_revision=7)
        settled = pb.TxnResponse(responses=[pb.OpResult(range=pb.RangeResponse(kvs=[slot]))])
        write = as_write(PUT, pb.PutRequest(key=b"key").SerializeToString(), b"/etcd-retry-proxy/")
        copy = Copy(write, Slot(slot.key, b"earlier", 0), attempt_id.encode(), Timing())

        copy.stuck()
        copy.settled(settled.SerializeToString())

        assert copy.ended().resolution is fates.pop(word)
    assert not fates


async def test_receipts_that_the_release_left_in_etcd_are_in_nobodys_way(
    shared_cluster, make_proxy, connect, prefix
):
    direct, receipts = await connect(shared_cluster.members[0]), prefix + "etcd-retry-proxy/"
    lease = await direct.grant(600)
    for key, value in released("receipts.json").items():
        await direct.put(prefix + key.lstrip("/"), value, lease=lease)
    left = (await direct.get(receipts, prefix=True)).kvs
    flags = ("--exactly-once", f"--receipt-prefix={receipts}")

    assert (await check(f"--endpoints={shared_cluster.endpoints}", *flags)).code == 0
    proxy = await make_proxy(shared_cluster, *flags)
    await (await connect(proxy)).put(prefix + "key")
    assert await proxy.metric("receipt_fallbacks_total") == 0
    await proxy.stop()

    assert (await direct.get(receipts, prefix=True)).kvs == left
