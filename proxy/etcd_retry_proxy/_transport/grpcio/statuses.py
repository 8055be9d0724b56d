"""Tells the statuses that grpcio makes up from a member's own. It marks neither, so the text must do."""

from typing import Any, Final

from etcd_retry_proxy._core.rpc import Code, Failure, Origin

# The texts are no contract, so tests pin them.
_NO_CONNECTION: Final = "failed to connect to all addresses"
_DEADLINE_PASSED: Final = "Deadline Exceeded"
WRITE_FAILED: Final = "Internal error from Core"
"""Replaces the member's status when a write meets the end of its call."""
# These come under codes that would pass for the member's own.
_BROKEN_STREAM: Final = ("Stream removed", "RST_STREAM", "Received RST_STREAM", WRITE_FAILED)


async def status_of(call: Any) -> Failure | None:
    """None means OK. It does not suspend if the call is done."""
    code = Code((await call.code()).value[0])
    if code is Code.OK:
        return None
    return Failure(code, await call.details() or "", trailers=tuple(await call.trailing_metadata() or ()))


def attributed(status: Failure) -> Failure:
    code, message = status.code, status.message
    if code is Code.UNAVAILABLE and message.startswith(_NO_CONNECTION):
        return Failure(code, message, Origin.PROXY, never_sent=True)
    if code is Code.DEADLINE_EXCEEDED and message.startswith((_DEADLINE_PASSED, *_BROKEN_STREAM)):
        return Failure(code, message, Origin.PROXY)
    if message.startswith(_BROKEN_STREAM) or (
        code is Code.UNAVAILABLE and not message.startswith("etcdserver: ")
    ):
        return Failure(Code.UNAVAILABLE, message, Origin.PROXY)
    return status
