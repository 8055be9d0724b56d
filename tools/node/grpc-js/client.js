// Uses etcd's API through grpc-js, and prints what it saw as JSON.
// Usage: node client.js HOST:PORT PREFIX PATH/TO/etcd.proto
const grpc = require("@grpc/grpc-js");
const protobuf = require("protobufjs");
const { once } = require("node:events");

const [target, prefix, proto] = process.argv.slice(2);
const types = protobuf.loadSync(proto);
const client = new grpc.Client(target, grpc.credentials.createInsecure(), {
  "grpc.max_receive_message_length": -1,
  "grpc.enable_http_proxy": 0,
});
const key = (name) => Buffer.from(prefix + name);

function method(service, name, messages = name) {
  const [request, response] = ["Request", "Response"].map((end) => types.lookupType(messages + end));
  return [
    `/etcdserverpb.${service}/${name}`,
    (message) => request.encode(message).finish(),
    (bytes) => response.decode(bytes),
  ];
}

function call(name, request) {
  return new Promise((resolve, reject) => {
    const options = { deadline: Date.now() + 60_000 };
    client.makeUnaryRequest(...method("KV", name), request, options, (error, reply) =>
      error ? reject(error) : resolve(reply),
    );
  });
}

async function main() {
  const watch = client.makeBidiStreamRequest(...method("Watch", "Watch"));
  const replies = watch[Symbol.asyncIterator]();
  watch.write({ create: { key: key("large/"), rangeEnd: key("large0") } });
  const created = (await replies.next()).value.created;

  const numbers = (count) => [...Array(count).keys()];
  const value = Buffer.alloc(1_000_000, "v");
  await Promise.all(numbers(6).map((number) => call("Put", { key: key(`large/${number}`), value })));
  let events = 0;
  while (events < 6) {
    events += (await replies.next()).value.events.filter((event) => value.equals(event.kv.value)).length;
  }
  const list = await call("Range", { key: key("large/"), rangeEnd: key("large0") });

  await call("Put", { key: key("small"), value: Buffer.from("small") });
  const reads = await Promise.all(numbers(500).map(() => call("Range", { key: key("small") })));
  const error = await call("Range", { key: key("small"), revision: 2 ** 40 }).catch((error) => error);

  const cancelled = once(watch, "error");
  watch.cancel();
  return {
    created,
    events,
    listed: list.kvs.filter((kv) => value.equals(kv.value)).length,
    read: reads.filter((reply) => reply.kvs[0].value.toString() === "small").length,
    error: [error.code, error.details],
    cancelled: (await cancelled)[0].code,
  };
}

main().then((seen) => {
  console.log(JSON.stringify(seen));
  client.close();
});
