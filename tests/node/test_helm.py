"""The chart behind a real Service, which kube-proxy routes with iptables."""

import asyncio
import contextlib
import datetime
import ipaddress
import itertools
import json
import shutil
import ssl

import aiohttp
import yaml
from cryptography import x509

from tests.etcd.gateway.client import b64
from tests.kubernetes.deploy.chart import CHART, manual_values
from tests.node import images
from tests.node.machine import PKI, SERVICES, sidecar_metrics
from tests.support.restarts import SteadyCalls
from tests.support.running import eventually
from tools import toolchain

# The nodes have no DNS, and the Service's address is not known until it is installed.
HOSTS = ["etcd-retry-proxy", *map(str, ipaddress.ip_network(SERVICES).hosts())]
RELEASE = "etcd-retry-proxy /root/chart --values /root/values.yaml --wait"


async def test_the_chart_is_installed_upgraded_and_rolled_back_under_clients_that_get_no_error(
    stock_node, authority
):
    node, client = stock_node, authority.issue("client")
    await prepare(node)
    await apply_listener_secret(node, authority.issue("proxy", HOSTS))

    await node.sh(f"helm install {RELEASE}")

    address = await node.kubectl("get", "service/etcd-retry-proxy", "-o=jsonpath={.spec.clusterIP}")
    url = f"https://{address}:2379"
    await eventually(lambda: accepts(address), 60, ignoring=[OSError])
    async with SteadyCalls([url], identity=client) as grpc, json_calls(url, client) as http:
        for command, tag in (
            (f"upgrade {RELEASE} --set image.tag=next,moveLeader=true,etcd.discover=true", "next"),
            ("rollback etcd-retry-proxy --wait", "current"),
        ):
            await grpc.progress()
            await node.sh(f"helm {command}")
            pods = await eventually(lambda tag=tag: only_pods_of(node, tag), 90, interval=1)
            await grpc.progress()
            await eventually(lambda goal=http["calls"] + 40: http["calls"] >= goal, 60)

        renewed = authority.issue("proxy", HOSTS, lifetime=datetime.timedelta(days=500))
        await apply_listener_secret(node, renewed)
        for pod in pods:
            address = await node.route_to_pod(pod, "default")
            await eventually(lambda address=address: serves_with(address, renewed), 120, interval=1)
        inside = "kubectl exec deployment/etcd-retry-proxy -- etcd-retry-proxy"
        assert (await node.sh(f"{inside} status")).stdout.startswith("ready")
        await node.sh(f"{inside} top --once")

    print(f"gRPC: {grpc.figures}\nJSON: {http}")
    assert not grpc.figures["errors"]
    assert not grpc.figures["wrong"]
    assert not http["errors"]

    await node.sh("helm uninstall etcd-retry-proxy --wait")
    await eventually(lambda: not node.pids("etcd-retry-proxy"), 60)


async def prepare(node):
    """The node's own etcd stands in for the one that the clients share."""
    await node.start_kube_proxy()
    repository, tag = images.proxy().name.split(":")
    values = manual_values()
    values["image"] = {"repository": repository, "tag": tag}
    values["etcd"]["endpoints"] = [f"https://{node.address}:2379"]
    node.file("/root/values.yaml").write_text(yaml.safe_dump(values))
    shutil.copytree(CHART, node.file("/root/chart"))
    await node.sh(f"""
        ln -s {toolchain.path("helm")} /usr/local/bin/
        ctr -n k8s.io images tag {repository}:{tag} {repository}:next
        kubectl label namespace default pod-security.kubernetes.io/enforce=restricted
        cd {PKI}
        kubectl create secret generic etcd-client --from-file=etcd/ca.crt \
            --from-file=tls.crt=apiserver-etcd-client.crt --from-file=tls.key=apiserver-etcd-client.key
    """)


async def apply_listener_secret(node, identity):
    files = {"ca.crt": identity.ca, "tls.crt": identity.cert, "tls.key": identity.key}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "etcd-retry-proxy-tls"}}
    secret["data"] = {name: b64(file.read_bytes()) for name, file in files.items()}
    node.file("/root/secret.json").write_text(json.dumps(secret))
    await node.kubectl("apply", "--filename=/root/secret.json")


async def accepts(address):
    _, writer = await asyncio.wait_for(asyncio.open_connection(address, 2379), 2)
    writer.close()
    return True


async def only_pods_of(node, tag):
    """The names of the pods, once those of any other image are gone."""
    pods = json.loads(await node.kubectl("get", "pods", "-o=json"))["items"]
    assert [pod["spec"]["containers"][0]["image"].split(":")[1] for pod in pods] == [tag, tag]
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0, 0]
    return [pod["metadata"]["name"] for pod in pods]


async def serves_with(address, identity):
    expiry = x509.load_pem_x509_certificate(identity.cert.read_bytes()).not_valid_after_utc.timestamp()
    metrics = await sidecar_metrics(address)
    return metrics.sum("etcd_retry_proxy_certificate_expiry_timestamp_seconds", role="cert_file") == expiry


@contextlib.asynccontextmanager
async def json_calls(url, identity):
    """Writes over HTTP/1.1 connections that are kept alive, as Patroni's are. Nothing is sent twice."""
    figures = {"calls": 0, "errors": []}
    context = ssl.create_default_context(cafile=identity.ca)
    context.load_cert_chain(identity.cert, identity.key)

    async def write(key):
        for turn in itertools.count():
            body = {"key": b64(key), "value": b64(str(turn)), "prev_kv": True}
            try:
                async with session.post("/v3/kv/put", json=body) as response:
                    reply = await response.json()
                if response.status != 200 or (turn and reply["prev_kv"]["value"] != b64(str(turn - 1))):
                    figures["errors"].append(reply)
            except (aiohttp.ClientError, TimeoutError) as error:
                figures["errors"].append(repr(error))
            figures["calls"] += 1
            await asyncio.sleep(0.01)

    async with (
        aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(ssl=context), timeout=aiohttp.ClientTimeout(30)
        ) as session,
        asyncio.TaskGroup() as group,
    ):
        writers = [group.create_task(write(f"/json/{number}")) for number in range(4)]
        yield figures
        for writer in writers:
            writer.cancel()
