"""A client's gzipped messages."""

import zlib
from typing import Final

from etcd_retry_proxy._core.rpc import Code, Failure, Origin

_GZIP: Final = 16 + zlib.MAX_WBITS
# The words are grpc-go's, which is what etcd would have said.
_BAD_GZIP: Final = Failure(Code.INTERNAL, "grpc: failed to decompress the received message", Origin.PROXY)


class Compressed(bytes):
    """A message stays compressed until it is delivered, so that its window bounds what it holds."""

    __slots__ = ()


def inflate(compressed: bytes, limit: int) -> bytes | Failure:
    inflater = zlib.decompressobj(_GZIP)
    try:
        message = inflater.decompress(compressed, limit + 1)
    except zlib.error:
        return _BAD_GZIP
    if len(message) > limit:
        words = f"grpc: received message after decompression larger than max {limit}"
        return Failure(Code.RESOURCE_EXHAUSTED, words, Origin.PROXY)
    return message if inflater.eof and not inflater.unused_data else _BAD_GZIP
