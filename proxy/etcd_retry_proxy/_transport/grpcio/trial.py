"""Whether gRPC's own TLS library can serve with new files. If not, it would say so only in its own log."""

import asyncio
from typing import Final

import grpc
from grpc import aio

from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import tls

_LOOPBACK: Final = "127.0.0.1"
_REFUSED: Final = "gRPC's TLS library cannot serve with it; use a key of RSA, P-256 or P-384"


async def why_unservable(pem: Pem, settings: Settings) -> str:
    """It starts a server that has no method, for one handshake."""
    assert pem.key is not None
    assert pem.cert is not None
    server = aio.server()
    try:
        credentials = grpc.ssl_server_credentials([(pem.key, pem.cert)], pem.ca)
        port = server.add_secure_port(f"{_LOOPBACK}:0", credentials)
        await server.start()
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, _LOOPBACK, port, ssl=tls.unverified(Pem())
        )
        transport.abort()
    except (OSError, RuntimeError):
        return _REFUSED
    finally:
        await server.stop(None)
    return ""
