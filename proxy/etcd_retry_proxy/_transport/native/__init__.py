"""The ports on our own HTTP/2. `limits` has every bound.

A general gRPC library costs more for each call than all of the proxy's decisions, holds every message whole,
and hides whether a request has left and whether bytes still arrive. The event loop is uvloop's, TLS is
Python's `ssl`, and jh2 decodes headers.

gRPC clients resend silently on GOAWAY and REFUSED_STREAM, so neither is given for a write that was taken.
A write's reply is always gathered whole, and a reply counts only as one whole message with the status OK:
an empty one would read as a failed Txn.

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
