// Command put-once makes one clientv3 Put and prints how it ended, as JSON. Any resend is the library's own.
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
	timeout := flag.Duration("timeout", 10*time.Second, "the call's deadline")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("usage: put-once -endpoints URL,URL KEY VALUE")
	}
	client, err := clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), *timeout)
	defer cancel()
	result := map[string]any{}
	if reply, err := client.Put(ctx, flag.Arg(0), flag.Arg(1)); err != nil {
		result["error"] = err.Error()
	} else {
		result["revision"] = reply.Header.Revision
	}
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}
