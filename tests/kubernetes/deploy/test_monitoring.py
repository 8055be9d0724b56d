"""The metrics, and the alerts, dashboard and manual that rest on them."""

import asyncio
import contextlib
import json
import math
import re
import urllib.parse
from pathlib import Path

import pytest
import yaml
from grpc.aio import AioRpcError
from prometheus_client.parser import text_string_to_metric_families

from etcd_retry_proxy._lab.ports import HOST, free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._lab.proxy import http_get
from tests.support import during_an_election, eventually, reaches, run
from tools import toolchain

REPOSITORY = Path(__file__).parents[3]
MONITORING = REPOSITORY / "deploy/monitoring"
MANUAL = REPOSITORY / "docs/monitoring.md"
PREFIX = "etcd_retry_proxy_"
MAY_BE_ZERO = ("Hold queue", "Refused", "Raft lag", "Needs an operator")


def load(name):
    return yaml.safe_load((MONITORING / name).read_text())


def queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return [(panel["title"], target["expr"]) for panel in panels for target in panel.get("targets", ())]


def alerts():
    return {rule["alert"]: rule["expr"] for rule in load("alerts.yaml")["groups"][0]["rules"]}


@contextlib.asynccontextmanager
async def prometheus(folder, proxy):
    """Scrapes `proxy` under the job name that we ship. Yields a function that answers a query."""
    job = {
        "job_name": load("scrape.yaml")["scrape_configs"][0]["job_name"],
        "scrape_interval": "250ms",
        "static_configs": [{"targets": [proxy.metrics_listen]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    authority = f"{HOST}:{free_port()}"
    flags = (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data")
    process = Process(
        [toolchain.path("prometheus"), *flags, f"--web.listen-address={authority}"], folder / "log"
    )

    async def query(expression):
        status, body = await http_get(authority, f"/api/v1/query?query={urllib.parse.quote(expression)}")
        assert status == 200, body
        return [float(series["value"][1]) for series in json.loads(body)["data"]["result"]]

    try:
        await eventually(lambda: query("up == 1"), 60, ignoring=(OSError,))
        yield query
    finally:
        await process.kill()


async def go_through_faults(cluster, relay, proxy, client):
    """A lost read and write, an outage that overflows a hold queue of one, and a change of leader."""
    watch = client.watch()
    await watch.create("key")
    relay.drop_request(b"dropped")
    await client.get("dropped")
    relay.lose_reply(b"lost")
    with pytest.raises(AioRpcError):
        await client.put("key", "lost")

    relay.cut()
    # A call that still tries members leaves the queue now and then, and the next would take its place.
    await reaches(proxy, "usable_members", 0)
    held = asyncio.ensure_future(client.get("key"))
    await eventually(lambda: proxy.metric("held_calls"))
    with pytest.raises(AioRpcError, match="too many requests"):
        await client.get("key")
    relay.heal()
    await held

    written = await during_an_election(cluster, proxy, lambda: client.put("key"))
    await watch.events_until(written.header.revision)


async def test_prometheus_answers_every_dashboard_query_and_the_manual_lists_every_metric(
    tmp_path, authority, make_cluster, make_relay, make_proxy, connect, start, etcd_version
):
    cluster = await make_cluster()
    relay = await make_relay(cluster)
    identity = authority.issue("proxy")
    proxy = await make_proxy(relay, "--max-held-calls=1", *identity.server_flags, listen="https")
    client = await connect(proxy, tls=identity.pem)
    query = await start(prometheus(tmp_path, proxy))
    assert [name for name, expression in alerts().items() if await query(expression)] == []

    await go_through_faults(cluster, relay, proxy, client)

    # Each of these happened once, and that one time must show.
    for alert in ("RetryProxyUnknownWrites", "RetryProxyShedding"):
        await eventually(lambda alert=alert: query(alerts()[alert]))
    assert len(queries()) > 20
    for title, expression in queries():
        if title == "Quota used" and etcd_version < (3, 6):
            continue
        filled = re.sub(r"\$__(rate_interval|range)", "5m", expression).replace(
            "$instance", proxy.metrics_listen
        )

        async def answered(title=title, filled=filled):
            await client.get("key")
            await client.put("key")
            values = [value for value in await query(filled) if not math.isnan(value)]
            assert values, f"{title}: {filled}"
            assert max(values) > 0 or title in MAY_BE_ZERO, f"{title}: {filled}"
            return True

        await eventually(answered, 10)

    page = (await proxy.metrics()).text
    await run(toolchain.path("promtool"), "check", "metrics", input=page)
    check_manual(page)


def check_manual(page):
    listed = {
        PREFIX + name: (kind, set(re.findall(r"\w+", labels)))
        for kind, names in re.findall(r"\| (counter|gauge|histogram) \|(.*)", MANUAL.read_text())
        for name, labels in re.findall(r"`(\w+)(.*?)`", names)
    }
    exported = {}
    for family in text_string_to_metric_families(page):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        if not name.startswith("process_"):
            # A family with no series yet shows no labels.
            exported[name] = (family.type, labels if family.samples else listed.get(name, (0, 0))[1])
    assert exported == listed
    for expression in alerts().values():
        assert set(re.findall(rf"{PREFIX}\w+", expression)) <= exported.keys()


async def test_the_alerts_pass_their_unit_tests():
    cases = Path(__file__).with_name("alerts_test.yaml")
    await run(toolchain.path("promtool"), "test", "rules", cases)

    tests = (test for case in yaml.safe_load(cases.read_text())["tests"] for test in case["alert_rule_test"])
    assert {test["alertname"] for test in tests if test["exp_alerts"]} == alerts().keys()


def test_each_alert_links_to_the_section_of_the_runbook_that_names_it():
    named = {}
    for section in (REPOSITORY / "docs/runbook.md").read_text().split("\n## ")[1:]:
        anchor = section.partition("\n")[0].lower().replace(" ", "-")
        named |= dict.fromkeys(re.findall(r"`(RetryProxy\w+)`", section), f"docs/runbook.md#{anchor}")
    rules = load("alerts.yaml")["groups"][0]["rules"]
    assert {rule["alert"]: rule["annotations"]["runbook_url"] for rule in rules} == named


async def test_the_scrape_config_is_valid_and_stays_out_of_etcds_own_alerts():
    await run(toolchain.path("promtool"), "check", "config", MONITORING / "scrape.yaml")

    [job] = load("scrape.yaml")["scrape_configs"]
    assert "etcd" not in job["job_name"]
    for file in ("alerts.yaml", "dashboard.json"):
        assert set(re.findall(r'job=\\?"([\w-]+)', (MONITORING / file).read_text())) == {job["job_name"]}


def test_the_dashboard_shows_every_metric_that_an_alert_watches():
    def metrics(expressions):
        return set(re.findall(rf"{PREFIX}\w+", " ".join(expressions)))

    assert metrics(alerts().values()) <= metrics(expression for _, expression in queries())


async def test_the_operators_objects_fit_its_types_and_match_the_plain_files(tmp_path):
    checker = toolchain.path("check-operator-objects")
    await run(checker, MONITORING / "pod-monitor.yaml", MONITORING / "prometheus-rule.yaml")
    mistyped = (MONITORING / "pod-monitor.yaml").read_text().replace("targetLabel", "target_label")
    (tmp_path / "mistyped.yaml").write_text(mistyped)
    assert "unknown field" in (await run(checker, tmp_path / "mistyped.yaml", check=False)).stderr

    assert load("prometheus-rule.yaml")["spec"] == load("alerts.yaml")
    [job], monitor = load("scrape.yaml")["scrape_configs"], load("pod-monitor.yaml")["spec"]
    [(label, value)] = monitor["selector"]["matchLabels"].items()
    assert job["kubernetes_sd_configs"][0]["selectors"][0]["label"] == f"{label}={value}"
    ports, name, _, group = monitor["podMetricsEndpoints"][0]["relabelings"]
    ports["source_labels"] = ports.pop("sourceLabels")
    assert ports == job["relabel_configs"][0]
    assert list(group.values()) == [*job["relabel_configs"][-1].values(), "replace"]
    assert (name["targetLabel"], name["replacement"]) == ("job", job["job_name"])
