"""The least that a proxy can do with grpc.aio's public API: `LISTEN MEMBER`."""

import asyncio
import sys

import grpc
import uvloop
from grpc import aio

from etcd_retry_proxy._memory import reuse_buffers


async def main(listen, member):
    channel = aio.insecure_channel(member, [("grpc.max_receive_message_length", -1)])
    handlers = {}
    for name in ("Range", "Put", "Txn"):

        async def unary(request, context, call=channel.unary_unary(f"/etcdserverpb.KV/{name}")):  # noqa: B008
            return await call(request, timeout=context.time_remaining())

        handlers[f"/etcdserverpb.KV/{name}"] = grpc.unary_unary_rpc_method_handler(unary)

    async def watch(requests, context):
        call = channel.stream_stream("/etcdserverpb.Watch/Watch")(requests)
        try:
            async for response in call:
                await context.write(response)
        finally:
            call.cancel()

    handlers["/etcdserverpb.Watch/Watch"] = grpc.stream_stream_rpc_method_handler(watch)

    class Handlers(grpc.GenericRpcHandler):
        def service(self, details):
            return handlers.get(details.method)

    server = aio.server(handlers=[Handlers()])
    server.add_insecure_port(listen)
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    reuse_buffers()
    uvloop.run(main(*sys.argv[1:]))
