"""Reading a CA bundle, a certificate and its key, or a revocation list, and saying what is wrong with one."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Final, Self

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._ports import Pem

TOWARD_ETCD: Final = ("cacert", "cert")
TOWARD_CLIENTS: Final = ("trusted_ca_file", "cert_file", "client_crl_file")

_KEY_OF: Final = {"cert": "key", "cert_file": "key_file"}
_PEM_LIST: Final = re.compile(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", re.DOTALL)
# RFC 5280's date for what has no end.
_NEVER: Final = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()


@dataclass(frozen=True, slots=True)
class Material:
    """Content that parses."""

    certificates: bytes
    key: bytes | None
    valid_from: float
    valid_until: float
    """Of a pair's own certificate, or of any CA in a bundle, which holds two during a rotation."""
    expires_at: float
    """As `valid_until`, but a pair's intermediate certificates count too."""
    revoked: frozenset[int] | None = None
    """The serial numbers, if it is a revocation list."""

    def put_in(self, pem: Pem) -> Pem:
        if self.revoked is not None:
            return replace(pem, revoked=self.revoked)
        if self.key is None:
            return replace(pem, ca=self.certificates)
        return replace(pem, cert=self.certificates, key=self.key)


@dataclass(frozen=True, slots=True)
class PemFiles:
    """Every error is a ValueError that names the flag and the file at fault."""

    role: str
    """The setting that names the certificates."""
    certificates: Path
    key: Path | None

    @classmethod
    def of(cls, settings: Settings, *roles: str) -> list[Self]:
        """Those of the roles that are set."""
        return [
            cls(role, path, getattr(settings, _KEY_OF[role]) if role in _KEY_OF else None)
            for role in roles
            if (path := getattr(settings, role))
        ]

    def read(self) -> tuple[bytes, bytes | None]:
        return _read(self.name, self.certificates), _read(self._key_name, self.key) if self.key else None

    def parse(self, certificates: bytes, key: bytes | None) -> Material:
        if self.role == "client_crl_file":
            return Material(certificates, None, 0, _NEVER, _NEVER, self._serials_in(certificates))
        # Imported here because it costs 10 MB, which a proxy without TLS need not carry.
        from cryptography import x509
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        try:
            chain = x509.load_pem_x509_certificates(certificates)
        except (ValueError, x509.InvalidVersion):
            hint = "; it holds a key" if b"PRIVATE KEY-----" in certificates else ""
            raise ValueError(f"{self.name} holds no valid PEM certificate{hint}") from None
        if certificates.count(b"-----BEGIN") != certificates.count(b"-----END"):
            raise ValueError(f"{self.name} is cut short in its last certificate")
        starts = [certificate.not_valid_before_utc.timestamp() for certificate in chain]
        ends = [certificate.not_valid_after_utc.timestamp() for certificate in chain]
        if key is None:
            return Material(certificates, None, min(starts), max(ends), max(ends))
        try:
            matches = load_pem_private_key(key, None).public_key() == chain[0].public_key()
        except TypeError:
            raise ValueError(f"{self._key_name} needs a passphrase; give a key that has none") from None
        except (ValueError, UnsupportedAlgorithm):
            raise ValueError(f"{self._key_name} holds no valid PEM private key") from None
        if not matches:
            raise ValueError(f"{self._key_name} is not the key of {self.name}")
        return Material(certificates, key, starts[0], ends[0], min(ends))

    def _serials_in(self, content: bytes) -> frozenset[int]:
        """etcd 3.6 checks neither a list's signature nor its dates (transport/listener_tls.go)."""
        from cryptography import x509

        blocks = _PEM_LIST.findall(content)
        if content.count(b"-----BEGIN") != content.count(b"-----END"):
            raise ValueError(f"{self.name} is cut short in its last revocation list")
        try:
            lists = [x509.load_pem_x509_crl(block) for block in blocks] or [x509.load_der_x509_crl(content)]
            return frozenset(abs(entry.serial_number) for one in lists for entry in one)
        except (ValueError, x509.InvalidVersion):
            hint = "; it holds a certificate" if b"BEGIN CERTIFICATE" in content else ""
            raise ValueError(f"{self.name} holds no valid revocation list, in DER or PEM{hint}") from None

    def out_of_date(self, material: Material, now: float) -> str:
        """Why nobody would accept it now, or nothing."""
        if now > material.valid_until:
            return f"{self.name} expired at {_time(material.valid_until)}; renew it"
        if now < material.valid_from:
            return f"{self.name} is not valid before {_time(material.valid_from)}; check this machine's clock"
        return ""

    @property
    def name(self) -> str:
        return _name(self.role, self.certificates)

    @property
    def _key_name(self) -> str:
        return _name(_KEY_OF[self.role], self.key)


def _name(setting: str, path: Path | None) -> str:
    return f"--{setting.replace('_', '-')} '{path}'"


def _read(name: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except PermissionError:
        raise ValueError(f"{name} cannot be read by this user; run as its owner, or grant access") from None
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}") from None


def _time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
