"""TLS contexts for both directions. Each is built once for its material, and again after a rotation."""

import contextlib
import functools
import os
import ssl
from collections.abc import Iterator
from typing import Final

from etcd_retry_proxy._config.ciphers import OPENSSL_NAMES
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._ports import Pem

_VERSIONS: Final = {"TLS1.2": ssl.TLSVersion.TLSv1_2, "TLS1.3": ssl.TLSVersion.TLSv1_3}


def toward_members(pem: Pem, settings: Settings | None) -> ssl.SSLContext:
    chosen = settings or Settings
    return _toward_members(pem, chosen.tls_min_version, chosen.cipher_suites)


@functools.lru_cache(maxsize=2)
def unverified(pem: Pem) -> ssl.SSLContext:
    """For looking at a server, and never for sending it anything. It takes keys of any strength."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.set_alpn_protocols(["h2"])
    _show(context, pem)
    return context


def toward_clients(pem: Pem, settings: Settings, *, http1: bool) -> ssl.SSLContext:
    return _toward_clients(pem, settings.tls_min_version, settings.cipher_suites, http1)


@functools.lru_cache(maxsize=4)
def _toward_members(pem: Pem, min_version: str, suites: tuple[str, ...]) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_CLIENT, pem, min_version, suites)
    context.check_hostname = False  # `peers.entry_for` does that, by Go's rules.
    if pem.ca is None:
        context.load_default_certs()
    context.set_alpn_protocols(["h2"])
    return context


@functools.lru_cache(maxsize=4)
def _toward_clients(pem: Pem, min_version: str, suites: tuple[str, ...], http1: bool) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, pem, min_version, suites)
    if pem.ca is not None:
        context.verify_mode = ssl.CERT_REQUIRED
    # A resumed session would skip the check of a certificate that may have expired since.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    # As in etcd, h2 wins: a balancer or a gRPC client may offer both, and gRPC needs it.
    context.set_alpn_protocols(["h2", "http/1.1"] if http1 else ["h2"])
    return context


def _context(protocol: int, pem: Pem, min_version: str, suites: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.options |= ssl.OP_NO_RENEGOTIATION
    # As in Go, every certificate of the bundle is trusted, be it a root or not.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.minimum_version = _VERSIONS[min_version]
    if names := [name for suite in suites if (name := OPENSSL_NAMES[suite])]:
        context.set_ciphers(":".join(names))
    if pem.ca is not None:
        with _as_file(pem.ca) as path:
            context.load_verify_locations(path)
    _show(context, pem)
    return context


def _show(context: ssl.SSLContext, pem: Pem) -> None:
    if pem.cert is not None and pem.key is not None:
        with _as_file(pem.cert) as cert, _as_file(pem.key) as key:
            context.load_cert_chain(cert, key, password=b"")


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads keys only from files. This one is in memory, so a key never reaches a disk."""
    with os.fdopen(os.memfd_create("pem"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"
