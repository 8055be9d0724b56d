// Command take-turns takes and releases a concurrency.Mutex over and over, with a new session each time. For
// each turn it prints "KEY FROM TO": it held the lock from the one revision to the other. When its input
// ends, it takes one more turn and exits.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
)

func main() {
	endpoints := flag.String("endpoints", "", "URL,URL")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("usage: take-turns -endpoints URL,URL NAME")
	}
	client, err := clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()})
	if err != nil {
		log.Fatal(err)
	}
	var over atomic.Bool
	go func() {
		io.Copy(io.Discard, os.Stdin)
		over.Store(true)
	}()
	for {
		last := over.Load()
		if turn(client, flag.Arg(0)) && last {
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func turn(client *clientv3.Client, name string) bool {
	session, err := concurrency.NewSession(client, concurrency.WithTTL(600))
	if err != nil {
		return false
	}
	// Revoking the lease also disarms whatever a frozen member may still do with the key.
	defer persist(func(ctx context.Context) error {
		session.Orphan()
		if _, err := client.Revoke(ctx, session.Lease()); err != rpctypes.ErrLeaseNotFound {
			return err
		}
		return nil
	})
	mutex := concurrency.NewMutex(session, name)
	if mutex.Lock(context.Background()) != nil {
		return false
	}
	time.Sleep(20 * time.Millisecond)
	persist(func(ctx context.Context) error {
		now, err := client.Get(ctx, mutex.Key())
		if err == nil {
			fmt.Println(mutex.Key(), mutex.Header().Revision, now.Header.Revision)
		}
		return err
	})
	return true
}

func persist(try func(context.Context) error) {
	for {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		err := try(ctx)
		cancel()
		if err == nil {
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
}
