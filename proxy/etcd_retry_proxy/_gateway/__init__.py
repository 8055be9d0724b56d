"""etcd's HTTP/1.1 routes. Each request becomes an ordinary call on the service, so no retry rule lives here.

`connection` reads requests with `parsing`, and gives each to `health` or `json_api` as an `Exchange`. Those
reach the service through `calls`. Their bytes count in the account that gRPC clients draw on, and all work
that grows with a message waits for its turn in `share`.
"""

from etcd_retry_proxy._gateway.gateway import Gateway

__all__ = ["Gateway"]
