// Command hold-mutex takes a concurrency.Mutex and keeps it until it is killed. It prints one line for each
// step: "waiting LEASE", "locked", and "lost" if its session ends.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
)

func main() {
	endpoints := flag.String("endpoints", "", "URL,URL")
	ttl := flag.Int("ttl", 10, "the session's TTL, in seconds")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("usage: hold-mutex -endpoints URL,URL NAME")
	}
	client, err := clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()})
	if err != nil {
		log.Fatal(err)
	}
	session, err := concurrency.NewSession(client, concurrency.WithTTL(*ttl))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("waiting", int64(session.Lease()))
	go func() {
		if err := concurrency.NewMutex(session, flag.Arg(0)).Lock(context.Background()); err != nil {
			log.Fatal(err)
		}
		fmt.Println("locked")
	}()
	<-session.Done()
	log.Fatal("lost")
}
