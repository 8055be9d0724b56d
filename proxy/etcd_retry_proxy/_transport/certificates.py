"""TLS files that are read again when they change."""

import asyncio
from pathlib import Path
from typing import Final

from etcd_retry_proxy._core.records import CertificateLoaded, CertificateRejected, Emit
from etcd_retry_proxy._ports import Pem

_POLL_SECONDS: Final = 1.0


class CertificateFiles:
    """Holds the last good CA bundle and the last good pair. Comparing content covers a swapped symlink too.

    Open connections keep the certificates that they began with; new ones use `pem`.
    """

    def __init__(
        self, roles: tuple[str, str], ca: Path | None, cert: Path | None, key: Path | None, emit: Emit
    ) -> None:
        """`roles` names the flags of the CA bundle and the certificate.

        Raises ValueError if a file is bad.
        """
        self.pem = Pem()
        self._emit = emit
        ca_role, cert_role = roles
        self._files = {
            role: paths
            for role, paths in ((ca_role, ca and (ca,)), (cert_role, cert and key and (cert, key)))
            if paths
        }
        self._seen: dict[str, object] = {}
        for role in self._files:
            if error := self._reload(role):
                raise ValueError(f"--{role.replace('_', '-')}: {error}")

    async def watch(self) -> None:
        while self._files:
            await asyncio.sleep(_POLL_SECONDS)
            for role in self._files:
                if error := self._reload(role):
                    self._emit(CertificateRejected(role, error))

    def _reload(self, role: str) -> str | None:
        """Take the files if they have changed, or say, once, why not."""
        paths = self._files[role]
        content: list[bytes] | str
        try:
            content = [path.read_bytes() for path in paths]
        except OSError as error:
            content = f"{error.filename}: {error.strerror}"
        if content == self._seen.get(role):
            return None
        self._seen[role] = content
        if isinstance(content, str):
            return content
        try:
            expires_at = _check(*content)
        except (ValueError, TypeError) as error:
            return f"{' and '.join(map(str, paths))}: {error}"
        if len(content) == 1:
            self.pem = Pem(content[0], self.pem.cert, self.pem.key)
        else:
            self.pem = Pem(self.pem.ca, *content)
        self._emit(CertificateLoaded(role, expires_at))
        return None


def _check(certificates: bytes, key: bytes | None = None) -> float:
    """When the pair, or the whole of a CA bundle, expires."""
    # Imported here because it costs 10 MB, which a proxy without TLS need not carry.
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        chain = x509.load_pem_x509_certificates(certificates)
    except ValueError:
        raise ValueError("no valid PEM certificate") from None
    if certificates.count(b"-----BEGIN") != certificates.count(b"-----END"):
        raise ValueError("the last certificate is cut short")
    expiries = [certificate.not_valid_after_utc.timestamp() for certificate in chain]
    if key is None:
        # During a rotation the bundle holds the outgoing CA as well.
        return max(expiries)
    try:
        public_key = load_pem_private_key(key, None).public_key()
    except ValueError:
        raise ValueError("no valid PEM private key") from None
    if public_key != chain[0].public_key():
        raise ValueError("the key does not belong to the certificate")
    return min(expiries)
