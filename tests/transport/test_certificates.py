"""A member's certificate gets the verdict that Go's own client gives it, over those that people make."""

import asyncio
import datetime
import json
import socket
import subprocess
from typing import NamedTuple

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID as Purpose

from etcd_retry_proxy._core.address import parse_endpoint
from etcd_retry_proxy._core.rpc import RpcError
from etcd_retry_proxy._lab.ports import HOST
from etcd_retry_proxy._ports import Pem
from tests.support import Authority
from tests.support.certs import key_usage
from tests.transport.rig import TRANSPORTS, Client
from tools import toolchain

PEER = "etcd-0.etcd-peer"
SERVICE = "etcd-0.etcd.default.svc"
WRONG_NAME, NO_NAME = "is not valid for", "a common name does not count"

# The host that is dialled, and the certificate's alternative names.
NAMES = [
    (PEER, [PEER]),
    (PEER, ["*.etcd-peer"]),
    (PEER, ["*.ETCD-Peer"]),
    (PEER, ["localhost", HOST, "*.other", "*.etcd-peer"]),
    (PEER + ".", [PEER]),
    (PEER + ".", ["*.etcd-peer"]),
    (PEER + ".", [PEER + "."]),
    (PEER, [PEER + "."]),
    (PEER, ["*.etcd-peer."]),
    (PEER, ["etcd-*.etcd-peer"]),
    (PEER, ["*.*"]),
    (PEER, ["etcd-0.*"]),
    (PEER, ["etcd-1.etcd-peer"]),
    (PEER, [".etcd-peer"]),
    ("etcd-peer", ["*.etcd-peer"]),
    ("etcd", ["*"]),
    ("etcd", ["etcd"]),
    ("etcd_1", ["etcd_1"]),
    ("etcd_1.my_net.local", ["*.my_net.local"]),
    (SERVICE, ["*.etcd.default.svc"]),
    (SERVICE, ["*.default.svc"]),
    (SERVICE, ["*.*.default.svc"]),
    (SERVICE, ["*.etcd.default.svc.cluster.local"]),
    (SERVICE + ".cluster.local.", ["*.etcd.default.svc.cluster.local"]),
    (HOST, [HOST]),
    (HOST, ["::ffff:127.0.0.1"]),
    (HOST, ["::1", "127.0.0.2"]),
    (HOST, ["localhost"]),
    (HOST, [x509.DNSName(HOST)]),
    (HOST, ["*.0.0.1"]),
    ("localhost", [HOST]),
]


class Case(NamedTuple):
    host: str
    pem: Pem
    cause: str
    """What a refusal must say."""
    stricter: tuple[str, ...] = ()
    """The transports whose TLS library refuses it although Go does not."""


def cases_in(folder):
    ca = Authority(folder)

    def made(cause="", by=ca, *, stricter=(), trusted=None, chain=(), name="member", **options):
        pem = by.issue(name, [PEER], **options).pem
        links = b"".join(one.cert.read_bytes() for one in chain)
        return Case(PEER, Pem((trusted or by).pem.ca, pem.cert + links, pem.key), cause, stricter)

    def purposes(*them):
        return {"extensions": [x509.ExtendedKeyUsage(them)]}

    weak = rsa.generate_private_key(65537, 1024)
    middle = Authority(folder, "middle", parent=ca)
    no_ca = Authority(folder, "no-ca", parent=ca, extensions=[x509.BasicConstraints(False, None)])
    limits = [x509.BasicConstraints(True, None), x509.NameConstraints([x509.DNSName("example")], None)]
    unknown = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.4.1.32473.1"), b"\x05\x00")
    cases = {
        f"{host} by {hosts}": Case(host, ca.issue("member", hosts).pem, WRONG_NAME) for host, hosts in NAMES
    }
    return cases | {
        "common name only": Case(PEER, ca.issue(PEER, ()).pem, NO_NAME),
        "address as common name": Case(HOST, ca.issue(HOST, ()).pem, NO_NAME),
        "common name beside an address": Case(PEER, ca.issue(PEER, [HOST]).pem, WRONG_NAME),
        "no common name": made(name=""),
        "the name of its CA": made(name="test-ca"),
        "no stated use": made(extensions=[]),
        "server only": made(**purposes(Purpose.SERVER_AUTH)),
        "client only": made("serverAuth", **purposes(Purpose.CLIENT_AUTH)),
        "any use": made("serverAuth", stricter=TRANSPORTS, **purposes(Purpose.ANY_EXTENDED_KEY_USAGE)),
        "for signing": made(extensions=[key_usage("digital_signature")]),
        "for data only": made("keyUsage", stricter=TRANSPORTS, extensions=[key_usage("data_encipherment")]),
        "unknown critical extension": made("critical extension", extensions=[unknown]),
        "expired": made("out of date", lifetime=datetime.timedelta(hours=-1)),
        "RSA-2048": made(key=rsa.generate_private_key(65537, 2048)),
        "P-384": made(key=ec.generate_private_key(ec.SECP384R1())),
        "P-521": made(key=ec.generate_private_key(ec.SECP521R1()), stricter=["grpcio"]),
        "Ed25519": made(key=ed25519.Ed25519PrivateKey.generate(), stricter=["grpcio"]),
        "RSA-1024": made("has a key which OpenSSL finds too weak", key=weak, stricter=["native"]),
        "CA with RSA-1024": made("a CA with a key", Authority(folder, "weak", key=weak), stricter=["native"]),
        "another CA": made("not signed by a CA in --cacert", trusted=Authority(folder, "other")),
        "intermediate sent": made(by=middle, trusted=ca, chain=[middle]),
        "intermediate and root sent": made(by=middle, trusted=ca, chain=[middle, ca]),
        "intermediate trusted": made(by=middle),
        "intermediate missing": made("not signed by a CA in --cacert", middle, trusted=ca),
        "signed by no CA": made("may not sign", no_ca, trusted=ca, chain=[no_ca]),
        "outside its CA's names": made("name constraints", Authority(folder, "limited", extensions=limits)),
    }


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """Each case by its title, with the port of a Go server that shows it and with Go's verdict."""
    cases = cases_in(tmp_path_factory.mktemp("certificates"))
    asked = {
        title: {"Name": host, "CA": pem.ca.decode(), "Cert": pem.cert.decode(), "Key": pem.key.decode()}
        for title, (host, pem, *_) in cases.items()
    }
    program = toolchain.path("judge-certificates")
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as go:
        print(json.dumps(asked), file=go.stdin, flush=True)
        verdicts = json.loads(go.stdout.readline())
        yield {title: (case, verdicts[title]) for title, case in cases.items()}


@pytest.mark.parametrize("name", TRANSPORTS)
async def test_a_members_certificate_is_judged_as_by_go(judged, name, monkeypatch):
    real = socket.getaddrinfo

    def every_name_is_loopback(host, port, *, type, flags):
        return real(host if flags else HOST, port, type=type, flags=flags)

    monkeypatch.setattr(socket, "getaddrinfo", every_name_is_loopback)

    async def refusal_of(case, port):
        try:
            async with Client(name, parse_endpoint(f"https://{case.host}:{port}"), Pem(case.pem.ca)):
                return ""
        except RpcError as error:
            return error.failure.message

    ours = await asyncio.gather(*(refusal_of(case, go["port"]) for case, go in judged.values()))

    wrong = []
    for (title, (case, go)), refusal in zip(judged.items(), ours, strict=True):
        # gRPC words its own verdicts on a chain.
        worded = name == "native" or case.cause in (WRONG_NAME, NO_NAME)
        if bool(refusal) != bool(go["refusal"] or name in case.stricter):
            wrong.append(f"{title}: Go says {go['refusal']!r}, and we say {refusal!r}")
        elif refusal and worded and case.cause not in refusal:
            wrong.append(f"{title}: {refusal!r} does not say {case.cause!r}")
    assert not wrong, "\n".join(wrong)
    assert 20 < sum(map(bool, ours)) < len(ours) - 20
