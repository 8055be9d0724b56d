"""What befalls a sidecar that is in place."""

import yaml
from cryptography import x509

from tests.node import guide, images
from tests.node.machine import CONFIG, PKI, SIDECAR, Api, sidecar_metrics
from tests.support.running import eventually


async def test_the_kubelet_replaces_a_killed_and_a_frozen_sidecar_under_a_living_apiserver(
    patched_node, users, start
):
    node = patched_node
    api, apiserver = await start(Api(node)), node.pids("kube-apiserver")

    async with await users(node) as load:
        relists = await api.relists()
        for signal in ("KILL", "STOP"):
            [old] = node.pids(SIDECAR)
            await node.sh(f"kill -s {signal} {old}")
            await eventually(lambda old=old: set(node.pids(SIDECAR)) - {old}, 90)
            await load.progress()
            await guide.follow(node, guide.CHECK)

    assert node.pids("kube-apiserver") == apiserver
    assert await api.relists() == relists
    await node.reports_sidecar(restartCount=2)


async def test_a_pair_serves_while_the_kubelet_replaces_each_sidecar(make_node, users):
    node = await make_node()
    node.configure(patched=True)
    await guide.follow(node, guide.INIT.replace("--exactly-once", "--exactly-once --replicas 2"), guide.CHECK)
    apiserver, errors = node.pids("kube-apiserver"), {}

    for signal in ("TERM", "KILL"):
        async with await users(node) as load:
            for old in node.pids(SIDECAR):
                await node.sh(f"kill -s {signal} {old}")
                await load.progress()
                await eventually(lambda old=old: len(set(node.pids(SIDECAR)) - {old}) == 2, 90)
                await guide.follow(node, guide.CHECK)
                await eventually(lambda: both_have_writes(node), 90)
        errors[signal] = load.report.errors

    assert errors["TERM"] == []
    # Only a write that was in flight can fail, and each of the four users has one at a time.
    assert len(errors["KILL"]) <= 2 * 4
    assert node.pids("kube-apiserver") == apiserver
    # The control socket needs no mount.
    top = await guide.follow(node, "etcd-retry-proxy top --once --metrics-listen 127.0.0.1:23793")
    assert "/registry/" in top.stdout


async def both_have_writes(node):
    pages = [await sidecar_metrics(node.address, port) for port in (23791, 23793)]
    return all(page.sum("etcd_retry_proxy_calls_total", method="KV/Txn") for page in pages)


async def test_the_sidecar_takes_a_renewed_certificate_and_keeps_it_over_a_bad_one(patched_node, users):
    node = patched_node
    sidecar = node.pids(SIDECAR)

    async def expiry():
        return await node.metric("certificate_expiry_timestamp_seconds", role="cert")

    async def refused():
        return "where the old one works" in (await guide.follow(node, guide.STATUS)).stdout

    async with await users(node) as load:
        old = await expiry()
        await node.sh(f"kubeadm certs renew all --config {CONFIG}")
        renewed = x509.load_pem_x509_certificate(node.file(f"{PKI}/apiserver-etcd-client.crt").read_bytes())
        new = renewed.not_valid_after_utc.timestamp()
        assert new > old

        async def loaded():
            return await expiry() == new

        await eventually(loaded, 60)

        # A pair from another of kubeadm's authorities, which etcd refuses.
        for part in ("crt", "key"):
            await node.sh(f"cat {PKI}/front-proxy-client.{part} > {PKI}/apiserver-etcd-client.{part}")
        await eventually(refused, 60)
        assert (await guide.follow(node, guide.CHECK, check=False)).returncode == 1
        await load.progress()
    assert not load.report.errors, load.report

    # kubeadm asks for a restart of etcd. The sidecar must then reconnect with its last good certificate.
    async with await users(node) as load:
        [etcd] = node.pids("etcd")
        await node.sh(f"kill {etcd}")
        await eventually(lambda: set(node.pids("etcd")) - {etcd}, 90)
        await load.progress()
    assert node.pids(SIDECAR) == sidecar


async def test_the_hosted_pod_runs_as_its_own_user_under_the_restricted_standard(stock_node, users):
    node = stock_node
    text = (images.REPOSITORY / "deploy/hosted/pod.yaml").read_text()
    text = text.replace("YOUR_REGISTRY/etcd-retry-proxy:0.2.0", images.proxy().name)
    text = text.replace("YOUR_REGISTRY", "example.test")
    members = ",".join(f"https://etcd-{number}.etcd:2379" for number in range(3))
    pod = yaml.safe_load(text.replace(members, f"https://{node.address}:2379"))
    # The node's own etcd stands in for the tenant's.
    pod["spec"]["containers"][0]["command"].append("--etcd-prefix=/tenant")
    node.file("/root/pod.yaml").write_text(yaml.safe_dump(pod))
    await node.sh(f"""
        cd {PKI}
        kubectl create namespace tenant
        kubectl label namespace tenant pod-security.kubernetes.io/enforce=restricted
        kubectl -n tenant create secret generic etcd-client --from-file=etcd/ca.crt \
            --from-file=tls.crt=apiserver-etcd-client.crt --from-file=tls.key=apiserver-etcd-client.key
        kubectl -n tenant create secret generic kube-apiserver \
            --from-file=ca.crt,apiserver.crt,apiserver.key,sa.pub,sa.key
        kubectl -n tenant wait --for=create serviceaccount/default --timeout=2m
        kubectl -n tenant create --filename /root/pod.yaml
        kubectl -n tenant wait --for=condition=Ready pod/kube-apiserver --timeout=4m
    """)
    address = await node.route_to_pod("kube-apiserver", "tenant")

    async with await users(node, address) as load:
        await load.progress()

    assert not load.report.errors, load.report
    metrics = await sidecar_metrics(address)
    assert metrics.sum("etcd_retry_proxy_calls_total", method="KV/Txn") > 0
    assert metrics.sum("etcd_retry_proxy_receipt_slots") > 0
    [sidecar] = node.pids(SIDECAR)
    status = dict(line.split(":\t") for line in node.file(f"/proc/{sidecar}/status").read_text().splitlines())
    assert set(status["Uid"].split()) == {"65532"}
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert node.file(f"/proc/{sidecar}/root/var/lib/etcd-retry-proxy/members.json").exists()
