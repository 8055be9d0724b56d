// Command put-once makes one clientv3 write and prints how it ended, as JSON. Any resend is the library's own.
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
	user := flag.String("user", "", "NAME:PASSWORD")
	revision := flag.Int64("if-revision", 0, "put in a Txn that requires this mod_revision")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("usage: put-once -endpoints URL,URL KEY VALUE")
	}
	config := clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()}
	config.Username, config.Password, _ = strings.Cut(*user, ":")
	client, err := clientv3.New(config)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), *timeout)
	defer cancel()
	op := clientv3.OpPut(flag.Arg(0), flag.Arg(1))
	if *revision != 0 {
		unchanged := clientv3.Compare(clientv3.ModRevision(flag.Arg(0)), "=", *revision)
		op = clientv3.OpTxn([]clientv3.Cmp{unchanged}, []clientv3.Op{op}, nil)
	}
	result := map[string]any{}
	if reply, err := client.Do(ctx, op); err != nil {
		result["error"] = err.Error()
	} else if txn := reply.Txn(); txn != nil {
		result["succeeded"] = txn.Succeeded
	} else {
		result["revision"] = reply.Put().Header.Revision
	}
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}
