// Command list-once makes one clientv3 read of a prefix and prints how it ended, as JSON. Any resend is the
// library's own.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

func main() {
	endpoints := flag.String("endpoints", "", "URL,URL")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("usage: list-once -endpoints URL,URL PREFIX")
	}
	client, err := clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	result := map[string]any{}
	if reply, err := client.Get(ctx, flag.Arg(0), clientv3.WithPrefix()); err != nil {
		result["error"] = err.Error()
	} else {
		size := 0
		for _, kv := range reply.Kvs {
			size += len(kv.Value)
		}
		result["keys"], result["bytes"] = len(reply.Kvs), size
	}
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}
