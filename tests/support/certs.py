"""Certificate authorities for tests."""

import datetime
import inspect
import ipaddress
import itertools
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from etcd_retry_proxy._ports import Pem
from tests.support.member import Tls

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
    """A CA that writes what it issues to `folder`. `cert` is the file of its own certificate.

    With a `parent` it is an intermediate one. `extensions` replace those of an ordinary CA.
    """

    def __init__(self, folder, name="test-ca", *, parent=None, key=None, extensions=None):
        self._folder = Path(folder) / name
        self._folder.mkdir(parents=True)
        self._serial = itertools.count(1)
        self._key = key or ec.generate_private_key(ec.SECP256R1())
        self._name = _name(name)
        usage = key_usage("digital_signature", "key_cert_sign", "crl_sign")
        self.cert = self._folder / "ca.crt"
        extensions = extensions or [x509.BasicConstraints(True, None), usage]
        (parent or self)._sign(self.cert, self._name, self._key, _YEAR, *extensions)

    @property
    def pem(self):
        """Trusts this authority, and shows no certificate."""
        return Pem(self.cert.read_bytes())

    def issue(
        self, common_name, hosts=("127.0.0.1", "localhost"), *, lifetime=_YEAR, key=None, extensions=None
    ):
        """A new certificate. A `lifetime` of minus an hour has expired.

        It is for both server and client use, unless `extensions` are given.
        """
        key = key or ec.generate_private_key(ec.SECP256R1())
        serial = next(self._serial)
        identity = Identity(self._folder / f"{serial}.crt", self._folder / f"{serial}.key", self.cert)
        both = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        extensions = [both] if extensions is None else list(extensions)
        if hosts:
            extensions.append(x509.SubjectAlternativeName([_host(host) for host in hosts]))
        self._sign(identity.cert, _name(common_name), key, lifetime, *extensions)
        forms = serialization.PrivateFormat
        form = forms.PKCS8 if isinstance(key, ed25519.Ed25519PrivateKey) else forms.TraditionalOpenSSL
        identity.key.write_bytes(
            key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
        )
        return identity

    def revocation_list(self, *revoked, encoding=serialization.Encoding.DER):
        """The bytes of a list of these identities or authorities. It is overdue, which etcd does not mind."""
        now = datetime.datetime.now(datetime.UTC)
        serials = (x509.load_pem_x509_certificate(one.cert.read_bytes()).serial_number for one in revoked)
        entries = [x509.RevokedCertificateBuilder(serial, now - _YEAR).build() for serial in serials]
        builder = x509.CertificateRevocationListBuilder(self._name, now - 2 * _YEAR, now - _YEAR, [], entries)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(encoding)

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
            critical = isinstance(extension, x509.BasicConstraints | x509.UnrecognizedExtension)
            builder = builder.add_extension(extension, critical)
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))


def key_usage(*uses):
    every = inspect.signature(x509.KeyUsage).parameters
    return x509.KeyUsage(**dict.fromkeys(every, False) | dict.fromkeys(uses, True))


def _name(common_name):
    if not common_name:
        return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "test")])
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host):
    if not isinstance(host, str):
        return host
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
