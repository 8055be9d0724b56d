"""The ports on grpc.aio's public API: an operator's way back, and the reference for the native transport.

It holds every message whole, serves gRPC only, and spends several tasks on a call.
"""

from etcd_retry_proxy._transport.grpcio.link import dial
from etcd_retry_proxy._transport.grpcio.listener import Listener
from etcd_retry_proxy._transport.grpcio.trial import why_unservable

__all__ = ["Listener", "dial", "why_unservable"]
