"""Certificate authorities for tests."""

import datetime
import ipaddress
import itertools
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from etcd_retry_proxy._lab.member import Tls
from etcd_retry_proxy._ports import Pem

_YEAR = datetime.timedelta(days=365)


@dataclass(frozen=True)
class Identity:
    """The files of a certificate, its key and its authority."""

    cert: Path
    key: Path
    ca: Path

    @property
    def pem(self):
        """For `Etcd(url, tls=identity.pem)`."""
        return Pem(self.ca.read_bytes(), self.cert.read_bytes(), self.key.read_bytes())

    @property
    def client_flags(self):
        """The proxy's flags toward etcd."""
        return [f"--cacert={self.ca}", f"--cert={self.cert}", f"--key={self.key}"]

    @property
    def server_flags(self):
        """The proxy's flags toward clients, which then need a certificate of the same authority."""
        return [f"--cert-file={self.cert}", f"--key-file={self.key}", f"--trusted-ca-file={self.ca}"]


class Authority:
    """A CA that writes what it issues to `folder`. `cert` is the file of its own certificate."""

    def __init__(self, folder, name="test-ca"):
        self._folder = Path(folder) / name
        self._folder.mkdir(parents=True)
        self._serial = itertools.count(1)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(name)
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.cert = self._folder / "ca.crt"
        self._sign(self.cert, self._name, self._key, _YEAR, x509.BasicConstraints(True, None), usage)

    @property
    def pem(self):
        """Trusts this authority, and shows no certificate."""
        return Pem(self.cert.read_bytes())

    def issue(self, common_name, hosts=("127.0.0.1", "localhost"), *, lifetime=_YEAR):
        """A new certificate for both server and client use. A `lifetime` of minus an hour has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        serial = next(self._serial)
        identity = Identity(self._folder / f"{serial}.crt", self._folder / f"{serial}.key", self.cert)
        extensions = [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        ]
        if hosts:
            extensions.append(x509.SubjectAlternativeName([_host(host) for host in hosts]))
        self._sign(identity.cert, _name(common_name), key, lifetime, *extensions)
        identity.key.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        return identity

    def cluster_tls(self, *, mutual=True):
        """For `make_cluster(tls=...)`: a certificate for each member and, if `mutual`, one from each client.

        The cluster's own calls come from the common name `root`.
        """

        def issue(name):
            identity = self.issue(name)
            return identity.cert, identity.key

        return Tls(issue, self.issue("root").pem, self.cert if mutual else None)

    def _sign(self, file, subject, key, lifetime, *extensions):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - _YEAR, now + lifetime
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))


def _name(common_name):
    if not common_name:
        return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "test")])
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
