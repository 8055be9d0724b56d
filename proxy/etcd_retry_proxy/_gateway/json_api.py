"""The routes under /v3/: a JSON request becomes a gRPC call, and its replies become JSON."""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Final

from etcd_retry_proxy._core import account
from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import TRANSFERS, Shape
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, RpcError, Unfinished
from etcd_retry_proxy._gateway import calls
from etcd_retry_proxy._gateway.answers import Answer, BadHttp, refusal
from etcd_retry_proxy._gateway.decoding import ObjectFinder, decode
from etcd_retry_proxy._gateway.encoding import PIECE_BYTES, Encoder, encode_short
from etcd_retry_proxy._gateway.exchange import Exchange, Response, too_large
from etcd_retry_proxy._gateway.routes import ROUTES, Route
from etcd_retry_proxy._ports import Service

PREFIXES: Final = ("/v3/", "/v3beta/")

_NO_SUCH_PATH: Final = Failure(Code.NOT_FOUND, "Not Found")
_NOT_A_POST: Final = Failure(Code.UNIMPLEMENTED, "Method Not Allowed")
_METADATA_BY_HEADER: Final = {
    "authorization": "authorization",
    **{f"grpc-metadata-{key}": key for key in ("authorization", "token", "hasleader", "client-api-version")},
}
_TIMEOUT: Final = re.compile(r"([0-9]{1,18})([HMSmun])")
_SECONDS_BY_UNIT: Final = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_LONGEST_TIMEOUT_SECONDS: Final = 365 * 24 * 3600
_LINE: Final = b'{"result":%b}\n'
_ONE_CHUNK_BYTES: Final = 4 << 20
_LONG_BYTES: Final = 32 << 10
_SHORT_BYTES: Final = 1 << 10
"""A message of this size is little more work than over gRPC, and waits for no turn."""


async def answer(service: Service, exchange: Exchange) -> None:
    """Raises `RpcError`, which the connection words for the client."""
    route = ROUTES.get(exchange.head.path.split("/", 2)[2])
    if route is None or exchange.head.method != "POST":
        await exchange.body.read_all()
        raise RpcError(_NO_SUCH_PATH if route is None else _NOT_A_POST)
    endless = route.method.shape is not Shape.UNARY and route.method not in TRANSFERS
    exchange.response.is_open_ended = endless or route.method.plan.blocks
    if route.method.shape is Shape.UNARY:
        await _unary(service, route, exchange)
    else:
        await _stream(service, route, exchange)


async def _unary(service: Service, route: Route, exchange: Exchange) -> None:
    await exchange.body.read_all()
    request = await _take_request(route, exchange)
    response, encoder = exchange.response, None
    with calls.AwaitedCall(takes_parts=True) as call:
        call.attach(service.call(route.method.path, _caller(exchange), request, call))
        del request
        async for part in call.replies():
            if call.long_size is None and len(part) < PIECE_BYTES:
                response.send(Answer(200, encode_short(route.reply, part)))
                return
            encoder = encoder or Encoder(route.reply, call.long_size or len(part), in_order=True)
            await exchange.share.turn()
            for piece in encoder.feed(part):
                response.send_chunk(piece)
                await response.drained(exchange.limits.stall_seconds)
                await exchange.share.turn()
    assert encoder is not None
    encoder.check_finished()
    response.end_chunks()


async def _stream(service: Service, route: Route, exchange: Exchange) -> None:
    requests = _requests(route, exchange)
    first = await anext(requests, None)
    exchange.body.was_served = True
    caller, response = _caller(exchange), exchange.response
    response.is_stream = True
    with calls.AwaitedCall(at_once=partial(_send_short_line, route, response)) as call:
        call.attach(service.stream(route.method.path, caller, call))
        feeding = asyncio.create_task(_feed(call, first, requests, exchange))
        try:
            replies = call.replies()
            async for reply in replies:
                if isinstance(reply, Unfinished):
                    await _send_line_in_parts(route, reply, replies, exchange)
                else:
                    await _send_line(route, reply, exchange)
                await response.drained(None)
        finally:
            feeding.cancel()
    response.end_chunks()


async def _feed(
    call: calls.AwaitedCall, first: bytes | None, rest: AsyncIterator[bytes], exchange: Exchange
) -> None:
    try:
        if first is not None:
            await call.deliver(first)
        async for request in rest:
            await call.deliver(request)
            await asyncio.sleep(0)
    except RpcError as error:
        if error.failure.code is not Code.INVALID_ARGUMENT:
            call.abort(error.failure)
            return
        # etcd serves the requests that came before broken JSON, and ignores the rest.
        with contextlib.suppress(RpcError, BadHttp):
            await call.deliver(None)
            await exchange.body.read_all()
    except BadHttp as error:
        call.abort(refusal(Code.INVALID_ARGUMENT, str(error)).failure)
    except Exception:
        call.abort(outcomes.BUG)
        raise
    else:
        await call.deliver(None)


async def _requests(route: Route, exchange: Exchange) -> AsyncIterator[bytes]:
    body = exchange.body
    if route.method.shape is Shape.SERVER_STREAM:
        await body.read_all()
        yield await _take_request(route, exchange)
        return
    finder = ObjectFinder()
    while not body.complete:
        await body.read_more()
        while end := finder.end_of_first(body.data):
            yield await _take_request(route, exchange, end)
        await asyncio.sleep(0)
    if body.data.strip():
        yield await _take_request(route, exchange)


async def _take_request(route: Route, exchange: Exchange, size: int | None = None) -> bytes:
    """Turn the body, or its first `size` bytes, into a request."""
    body, limits = exchange.body, exchange.limits
    document = body.data if size is None else body.data[:size]
    steps, is_short = decode(route.request, document, limits.json_values), len(document) <= _SHORT_BYTES
    # Decoding makes several copies, which the account does not see.
    async with exchange.share.one_at_a_time if len(document) > _LONG_BYTES else contextlib.nullcontext():
        try:
            while True:
                if not is_short:
                    await exchange.share.turn()
                next(steps)
        except StopIteration as end:
            request: bytes = end.value
    body.drop(size)
    if len(request) > limits.message_bytes:
        raise too_large(len(request), limits.message_bytes)
    return request


def _send_short_line(route: Route, response: Response, reply: bytes) -> bool:
    """Nearly every event goes out here, within the streams' share of the turn, and wakes no task."""
    if len(reply) <= _SHORT_BYTES and type(reply) is bytes and response.is_stream and response.is_drained:
        with contextlib.suppress(RpcError):  # The task will meet it again.
            response.send_chunk(_LINE % encode_short(route.reply, reply))
            return True
    return False


async def _send_line(route: Route, reply: bytes, exchange: Exchange) -> None:
    """A stream's reply must go as one chunk, since clients such as etcd3gw parse each chunk by itself."""
    response = exchange.response
    await exchange.share.turn()
    if len(reply) < PIECE_BYTES:
        response.send_chunk(_LINE % encode_short(route.reply, reply))
        return
    encoder, pieces, counted = Encoder(route.reply, len(reply), in_order=False), deque([b'{"result":']), 0
    try:
        for piece in encoder.feed(reply):
            pieces.append(piece)
            counted += len(piece)
            account.replies.bytes += len(piece)
            await exchange.share.turn()
        encoder.check_finished()
        pieces.append(b"}\n")
        response.begin_chunk(sum(map(len, pieces)))
        while pieces:
            response.add_to_chunk(pieces.popleft())
            await response.drained(None)
            await exchange.share.turn()
        response.end_chunk()
    finally:
        account.replies.bytes -= counted


async def _send_line_in_parts(
    route: Route, start: Unfinished, parts: AsyncIterator[bytes], exchange: Exchange
) -> None:
    """Its length in JSON is not known before its end, so a long one takes many chunks."""
    response, size, missing = exchange.response, len(start) + start.missing, start.missing
    part: bytes = start
    response.is_stream = False  # Nothing else, not even an error, can be told inside a line.
    while missing and size <= _ONE_CHUNK_BYTES:
        part += await anext(parts)
        missing = size - len(part)
    if not missing:
        await _send_line(route, part, exchange)
        response.is_stream = True
        return
    encoder = Encoder(route.reply, size, in_order=False)
    response.send_chunk(b'{"result":')
    while True:
        await exchange.share.turn()
        for piece in encoder.feed(part):
            response.send_chunk(piece)
            await response.drained(None)
            await exchange.share.turn()
        if not missing:
            break
        missing -= len(part := await anext(parts))
    encoder.check_finished()
    response.send_chunk(b"}\n")
    response.is_stream = True


def _caller(exchange: Exchange) -> Caller:
    headers = exchange.head.headers
    metadata = tuple((key, headers[name]) for name, key in _METADATA_BY_HEADER.items() if name in headers)
    for key, value in metadata:
        if not (value.isascii() and value.isprintable()):
            raise refusal(Code.INVALID_ARGUMENT, f"the {key} header must be printable ASCII")
    deadline = None
    if timeout := headers.get("grpc-timeout"):
        if not (match := _TIMEOUT.fullmatch(timeout)):
            raise RpcError(Failure(Code.INVALID_ARGUMENT, f"invalid grpc-timeout: {timeout}"))
        if seconds := int(match[1]) * _SECONDS_BY_UNIT[match[2]]:
            deadline = asyncio.get_running_loop().time() + min(seconds, _LONGEST_TIMEOUT_SECONDS)
    return Caller(metadata, deadline, exchange.trusted, exchange.client)
