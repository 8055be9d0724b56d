"""The ports on our own HTTP/2. `docs/transport.md` describes the design and lists the limits.

From the bottom up, with no socket below `wire`:

    frames, hpack      the formats of RFC 9113 and RFC 7541
    http2              a connection: framing, stream states and flow control
    heads, messages    gRPC's headers, and its messages on a stream
    served, calls      a client's call to us, and ours to a member
    bridge             hands a request that is not gRPC to the HTTP/1.1 side
    wire               feeds a connection from a socket
    listener, link     the ports
"""

from etcd_retry_proxy._transport.native.link import dial
from etcd_retry_proxy._transport.native.listener import Listener
from etcd_retry_proxy._transport.native.trial import why_unservable

__all__ = ["Listener", "dial", "why_unservable"]
