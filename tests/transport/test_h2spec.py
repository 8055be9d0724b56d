"""The conformance suite for HTTP/2 servers, against the native listener."""

from xml.etree import ElementTree

import pytest

from etcd_retry_proxy._ports import Pem
from tests.support import run
from tests.transport.rig import Server
from tools import toolchain

# jh2 accepts such a string. The proxy encodes each header afresh, so those bytes never reach etcd.
EXCEPTIONS = {("hpack/5.2", "Sends a Huffman-encoded string literal representation padded by zero")}


@pytest.mark.parametrize("tls", [False, True], ids=["plaintext", "tls"])
async def test_h2spec_passes(start, authority, tmp_path, tls):
    identity = authority.issue("proxy").pem
    server = await start(Server("native", pem=Pem(None, identity.cert, identity.key) if tls else None))
    report = tmp_path / "report.xml"
    flags = [f"--host={server.address.host}", f"--port={server.address.port}", f"--junit-report={report}"]
    flags += ["--strict", *["--tls", "--insecure"] * tls]
    done = await run(toolchain.path("h2spec"), *flags, check=False)
    cases = list(ElementTree.parse(report).iter("testcase"))
    not_passed = {(case.get("package"), case.get("classname")) for case in cases if len(case)}
    assert len(cases) > 140
    assert not_passed == EXCEPTIONS, done.stdout.partition("Failures:")[2]
