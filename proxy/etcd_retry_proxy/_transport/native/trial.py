"""Whether OpenSSL can serve with new files. It refuses some that parse, and some only in the handshake."""

import contextlib
import dataclasses
import ssl
from typing import Final

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import tls

_FLIGHTS: Final = 3
_LEAST_RSA_BITS: Final = 2048
_ADVICE: Final = "use RSA of 2048 bits or more, or ECDSA with P-256 or P-384, signed with SHA-256"


async def why_unservable(pem: Pem, settings: Settings) -> str:
    try:
        tls.toward_clients(pem, settings, http1=True)
        _shake_hands(tls.toward_clients(dataclasses.replace(pem, ca=None), settings, http1=True))
    except ssl.SSLError as error:
        cause = (getattr(error, "reason", None) or str(error)).replace("_", " ").lower()
        return f"OpenSSL cannot serve with it ({cause}); {_ADVICE}"
    except OSError as error:
        return f"it could not be tried: {error.strerror}"
    if pem.ca is not None and _all_are_weak(pem.ca):
        return f"OpenSSL would refuse every caller, since each trusted CA has too weak a key; {_ADVICE}"
    return ""


def _shake_hands(context: ssl.SSLContext) -> None:
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = tls.unverified(Pem()).wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
    for end in ends * _FLIGHTS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()


def _all_are_weak(bundle: bytes) -> bool:
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

    keys = (authority.public_key() for authority in x509.load_pem_x509_certificates(bundle))
    try:
        return all(isinstance(key, RSAPublicKey) and key.key_size < _LEAST_RSA_BITS for key in keys)
    except (ValueError, UnsupportedAlgorithm):
        return False
