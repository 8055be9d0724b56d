"""What release 0.1.0 offered still works, and what it stored still opens.

The files beside this one were taken from that release as it ran.
"""

import json
import re
from pathlib import Path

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
from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._wire import etcd_pb2 as pb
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


async def test_routes_status_fields_and_metrics_are_still_there(
    shared_cluster, authority, make_relay, make_proxy, connect, prefix
):
    relay, identity = await make_relay(shared_cluster), authority.issue("proxy")
    flags = ("--exactly-once", f"--receipt-prefix={prefix}receipts", *identity.server_flags)
    proxy = await make_proxy(relay, *flags, listen="https")
    client = await connect(proxy, tls=identity.pem)

    for route in ("/metrics", "/livez", "/readyz", "/status"):
        assert (await proxy.get(route))[0] == 200
    now, was = await proxy.status(), released("status.json")
    for new, old in ((now, was), (now["endpoints"][0], was["endpoints"][0])):
        assert {name: type(new[name]) for name in old} == {name: type(value) for name, value in old.items()}

    # A counter shows its labels only after its first event.
    await client.watch().create(prefix)
    relay.drop_request(b"dropped")
    await client.get("dropped")
    await client.txn(success=[pb.Op(txn=pb.TxnRequest(success=[put_op(prefix + "nested")]))])
    with pytest.raises(AioRpcError, match="future revision"):
        await client.get("key", revision=1 << 60)
    relay.reset()
    await exceeds(proxy, "stream_resumes_total", 0)

    exported = {
        family.name + "_total" * (family.type == "counter"): {
            "type": family.type,
            "labels": sorted({label for sample in family.samples for label in sample.labels} - {"le"}),
        }
        for family in text_string_to_metric_families((await proxy.metrics()).text)
    }
    assert {name: exported.get(name) for name in released("metrics.yaml")} == released("metrics.yaml")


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
        copy = Copy(write, Slot(slot.key, b"earlier", 0), attempt_id.encode())

        copy.stuck()
        copy.settled(settled.SerializeToString())

        assert copy.resolution is fates.pop(word)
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
