"""Which callers each transport's listener turns away, and which files it cannot serve with."""

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from etcd_retry_proxy._core.rpc import Code, RpcError
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport.pem_files import PemFiles
from tests.support import Authority
from tests.transport.rig import ECHO, TRANSPORTS, Client, Server, settings_with, soon, transport


def revoked_by(content, tmp_path):
    return PemFiles("client_crl_file", tmp_path / "list", None).parse(content, None)


async def is_served(server, pem):
    try:
        async with Client("native", server.address, pem) as client:
            result = await client.call(ECHO, b"served")
    except RpcError as error:
        result = error.failure
    assert result == b"served" or result.code is Code.UNAVAILABLE
    return result == b"served"


@pytest.mark.parametrize("name", TRANSPORTS)
async def test_a_revoked_caller_or_one_below_a_revoked_authority_is_refused(name, start, authority, tmp_path):
    server = await start(Server(name, pem=authority.issue("proxy").pem))
    good, bad = authority.issue("good"), authority.issue("bad")
    middle = Authority(tmp_path, "middle", parent=authority)
    leaf = middle.issue("below").pem
    callers = good.pem, bad.pem, Pem(authority.pem.ca, leaf.cert + leaf.ca, leaf.key)
    assert [await is_served(server, pem) for pem in callers] == [True, True, True]

    server.pem = revoked_by(authority.revocation_list(bad, middle), tmp_path).put_in(server.pem)

    assert [await is_served(server, pem) for pem in callers] == [True, False, False]
    assert server.service.calls == 4
    assert "has been revoked" in server.records[0].detail


def test_a_revocation_list_is_read_in_every_form_that_tools_write(authority, tmp_path):
    first, second = authority.issue("first"), authority.issue("second")
    der = authority.revocation_list(first, second)
    one, other = (authority.revocation_list(each, encoding=Encoding.PEM) for each in (first, second))
    expected = revoked_by(der, tmp_path).revoked
    assert len(expected) == 2

    for content in (
        one + other,
        (one + other).replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbfCertificate Revocation List (CRL):\n" + one + authority.pem.ca + other.rstrip(),
    ):
        assert revoked_by(content, tmp_path).revoked == expected
    assert revoked_by(authority.revocation_list(), tmp_path).revoked == frozenset()
    for content, cause in (
        (b"", "no valid revocation list"),
        (der[:-1], "no valid revocation list"),
        (one + other[:-30], "cut short"),
        (one + other[:14], "cut short"),
        (authority.pem.ca, "it holds a certificate"),
    ):
        with pytest.raises(ValueError, match=f"--client-crl-file .* {cause}"):
            revoked_by(content, tmp_path)


async def test_the_log_says_why_a_callers_certificate_was_refused(start, authority, tmp_path):
    server = await start(Server("native", pem=authority.issue("proxy").pem))
    servers_only = [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])]

    for identity, cause in (
        (authority.issue("caller", extensions=servers_only), "must allow clientAuth"),
        (Authority(tmp_path, "other").issue("caller"), "not signed by a CA in --trusted-ca-file"),
    ):
        assert not await is_served(server, Pem(authority.pem.ca, identity.pem.cert, identity.pem.key))
        await soon(lambda cause=cause: server.records and cause in server.records[-1].detail)


@pytest.mark.parametrize("name", TRANSPORTS)
async def test_files_are_turned_down_if_and_only_if_they_would_serve_nobody(name, authority, tmp_path):
    weak = rsa.generate_private_key(65537, 1024)
    weak_authority = Authority(tmp_path, "weak", key=weak)
    good = authority.issue("proxy").pem
    keys = {"RSA-1024": weak, "secp256k1": ec.generate_private_key(ec.SECP256K1())}
    files = {title: authority.issue("proxy", key=key).pem for title, key in keys.items()} | {
        "good": good,
        "no CA": Pem(None, good.cert, good.key),
        "weak CA": Pem(weak_authority.pem.ca, good.cert, good.key),
        "weak CA beside a good one": Pem(weak_authority.pem.ca + good.ca, good.cert, good.key),
    }

    refused = {
        title for title in files if await transport(name).why_unservable(files[title], settings_with())
    }

    assert refused == {"native": {"RSA-1024", "secp256k1", "weak CA"}, "grpcio": {"secp256k1"}}[name]
