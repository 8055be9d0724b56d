"""Judging a peer's certificate as Go does, since etcd's certificates are issued for Go."""

import ipaddress
import re
import ssl
from collections.abc import Iterable
from typing import Any, Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport.names import DialError

Certificate = dict[str, Any]
"""In the form of `SSLSocket.getpeercert`."""

CALLER_REFUSED: Final = "refused a caller"

# crypto/x509/verify.go (Go 1.26) lets a wildcard or a trailing dot count only among labels like these.
_LABELS: Final = re.compile(r"\w[\w-]*(\.\w[\w-]*)*", re.ASCII)
_NAMES_SHOWN: Final = 8

_TOO_WEAK: Final = "which OpenSSL finds too weak; use RSA of 2048 bits or more, or ECDSA"
_BAD_ISSUER: Final = "is signed by a certificate that may not sign; look at its basicConstraints and keyUsage"
# By OpenSSL's X509_V_ERR_ codes. With any other, no chain leads to a trusted CA.
_FAULTS: Final = {
    **dict.fromkeys((9, 10), "is out of date, or its CA's is"),
    **dict.fromkeys((24, 25, 32, 79), _BAD_ISSUER),
    26: "is not made for a {end}; its own or its CA's extendedKeyUsage must allow {end}Auth by name, "
    "and its keyUsage digitalSignature",
    34: "has a critical extension that is not known",
    **dict.fromkeys((47, 48), "holds a name that its CA's name constraints rule out"),
    66: f"has a key {_TOO_WEAK}",
    67: f"comes from a CA with a key {_TOO_WEAK}",
    68: "is signed with SHA-1 or MD5; have it signed with SHA-256",
}
_SELF_SIGNED: Final = 18


def server_name(address: Address, settings: Settings | None) -> str:
    """The name that a member's certificate must hold."""
    return (settings and settings.tls_server_name) or address.host.partition("%")[0]


def presented(transport: Any) -> list[Certificate]:
    """The chain that the other end of an asyncio transport has shown, its own certificate first."""
    session = transport.get_extra_info("ssl_object")
    # Before Python 3.13 only the inner object has this method, and only the inner one decodes.
    chain = session._sslobj.get_unverified_chain() if session else None
    return [certificate.get_info() for certificate in chain or ()]


def entry_for(name: str, certificate: Certificate) -> str:
    """The alternative name in a member's certificate that covers `name`. Raises DialError if none does.

    OpenSSL and gRPC would also take the common name, and would refuse a wildcard before a single label.
    """
    entries = [
        (kind, str(text).strip())
        for kind, text in certificate.get("subjectAltName", ())
        if kind in ("DNS", "IP Address")
    ]
    ip = _ip(name)
    for kind, text in entries:
        if (kind != "DNS" and _ip(text) == ip) if ip else (kind == "DNS" and _covers(text, name)):
            return text
    problem = f"the member's certificate is not valid for '{name}'"
    if not entries:
        raise DialError(
            f"{problem}: it has no subject alternative name, and a common name does not count; "
            "issue it again with one"
        )
    held = [f"{'DNS' if kind == 'DNS' else 'IP'}:{text[:253]}" for kind, text in entries[:_NAMES_SHOWN]]
    more = " and more" if len(entries) > _NAMES_SHOWN else ""
    raise DialError(
        f"{problem} but for {', '.join(held)}{more}; use an address that it names, or set --tls-server-name"
    )


def fault_of(error: ssl.SSLCertVerificationError, end: str, roots: str) -> str:
    """What is wrong with the certificate of a `server` or a `client`, as the rest of a sentence."""
    fault = _FAULTS.get(error.verify_code, "is not signed by a CA in {roots}")
    if error.verify_code == _SELF_SIGNED:
        fault += ", or has the same subject as its CA and no authorityKeyIdentifier"
    return f"{fault.format(end=end, roots=roots)} ({error.verify_message})"


def why_revoked(serials: Iterable[int], pem: Pem) -> str:
    """As in etcd, each certificate that a caller shows is looked for by its serial number alone."""
    revoked = pem.revoked.intersection(map(abs, serials))
    return f"has been revoked: the serial number {min(revoked):x} is in --client-crl-file" if revoked else ""


def _covers(pattern: str, name: str) -> bool:
    pattern, name = pattern.lower(), name.lower()
    if not _LABELS.fullmatch(plain := name.removesuffix(".")):
        return pattern == name
    _first, dot, rest = plain.partition(".")
    return pattern in (name, plain) or (bool(dot) and pattern == f"*.{rest}")


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip
