package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

const (
	keys               = 4
	clientsPerEndpoint = 3
	// Longer than an election with a 5 s timeout, so that a patient call sees the end of one.
	patience = 20 * time.Second
)

var start = time.Now()

func now() int64 { return int64(time.Since(start)) }

func record(through, direct []string, prefix string, blind bool) History {
	stopped, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	etcd := connect(direct...)
	first, err := etcd.Get(context.Background(), prefix)
	must(err)
	from, last := first.Header.Revision+1, prefix+"last"

	history := History{Watches: map[string][]Event{}}
	var mutex sync.Mutex
	var callers, watchers sync.WaitGroup
	watching, stopWatching := context.WithCancel(context.Background())
	defer stopWatching()
	for index, endpoint := range through {
		client := connect(endpoint)
		watchers.Go(func() {
			events := watch(watching, client, prefix, from, last)
			mutex.Lock()
			defer mutex.Unlock()
			history.Watches[endpoint] = events
		})
		for number := range clientsPerEndpoint {
			callers.Go(func() {
				ops := call(stopped, client, index*clientsPerEndpoint+number, prefix, blind)
				mutex.Lock()
				defer mutex.Unlock()
				history.Ops = append(history.Ops, ops...)
			})
		}
	}
	fmt.Println("recording")
	callers.Wait()

	// These reads expose a write that applied late, or twice, with no call after it.
	for key := range keys {
		op := Op{Client: len(through) * clientsPerEndpoint, Kind: "get", Key: fmt.Sprint(prefix, key)}
		if perform(etcd, &op, patience, false); op.Outcome != Answered {
			log.Fatal("the last read failed: ", op.Error)
		}
		history.Ops = append(history.Ops, op)
	}
	time.AfterFunc(2*patience, stopWatching)
	_, err = etcd.Put(watching, last, "last")
	must(err)
	history.Log = watch(watching, etcd, prefix, from, last)
	if len(history.Log) == 0 || history.Log[len(history.Log)-1].Key != last {
		log.Fatal("etcd's own log could not be read")
	}
	watchers.Wait()
	return history
}

func connect(endpoints ...string) *clientv3.Client {
	// With gRPC's default pause of a second or more, a restarted proxy would see little of a short round.
	soon := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.2, MaxDelay: time.Second / 4},
		MinConnectTimeout: patience,
	})
	client, err := clientv3.New(clientv3.Config{
		Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{soon},
	})
	must(err)
	return client
}

// watch returns the events up to the put of `last`, or as many as came.
func watch(ctx context.Context, client *clientv3.Client, prefix string, from int64, last string) (events []Event) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for reply := range client.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(from)) {
		for _, event := range reply.Events {
			events = append(events, Event{string(event.Kv.Key), string(event.Kv.Value), event.Kv.ModRevision})
			if string(event.Kv.Key) == last {
				return events
			}
		}
	}
	return events
}

// call is one client's life. It stays with a key for a while, so that its guards are often right.
func call(stopped context.Context, client *clientv3.Client, id int, prefix string, blind bool) (ops []Op) {
	key, modified := "", int64(0)
	for stopped.Err() == nil {
		op := Op{Client: id, Endpoint: client.Endpoints()[0], Kind: "get"}
		if len(ops)%6 == 0 {
			time.Sleep(rand.N(150 * time.Millisecond))
			key = fmt.Sprint(prefix, rand.N(keys))
		} else {
			op.Kind = []string{"get", "put", "put", "put", "put", "delete"}[rand.N(6)]
		}
		op.Key = key
		shape := "plain"
		if op.Kind != "get" && rand.N(3) > 0 {
			op.Guard, shape = new(modified), "guarded"
		}
		if op.Kind == "put" {
			op.Value = fmt.Sprintf("%s-%d-%d", shape, id, len(ops))
		}
		timeout := patience
		if !blind && rand.N(50) == 0 {
			timeout = rand.N(20 * time.Millisecond)
		}
		perform(client, &op, timeout, blind)
		ops = append(ops, op)

		switch {
		case !op.Applied:
			modified = op.Before.Modified
		case op.Kind == "put":
			modified = op.Revision
		default:
			modified = 0
		}
	}
	return ops
}

func perform(client *clientv3.Client, op *Op, timeout time.Duration, blind bool) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if rand.N(2) == 0 {
		ctx = clientv3.WithRequireLeader(ctx)
	}
	op.Call = now()
	err := send(ctx, client, op)
	for blind && err != nil && ctx.Err() == nil {
		err = send(ctx, client, op)
	}
	op.Return = now()

	op.Outcome = Answered
	if err != nil {
		op.Outcome, op.Error = Unknown, err.Error()
		// Not by the call's length: on a busy machine, much of a short timeout can pass before the call begins.
		deadline, _ := ctx.Deadline()
		op.GaveUp = timeout < patience && time.Until(deadline) <= time.Millisecond
		refusals := []error{rpctypes.ErrNoLeader, rpctypes.ErrTooManyRequests, rpctypes.ErrNotLeader}
		if slices.ContainsFunc(refusals, func(refusal error) bool { return errors.Is(err, refusal) }) {
			op.Outcome = Refused
		}
	}
}

func send(ctx context.Context, client *clientv3.Client, op *Op) error {
	request := clientv3.OpGet(op.Key)
	switch op.Kind {
	case "put":
		request = clientv3.OpPut(op.Key, op.Value, clientv3.WithPrevKV())
	case "delete":
		request = clientv3.OpDelete(op.Key, clientv3.WithPrevKV())
	}
	if op.Guard != nil {
		unchanged := clientv3.Compare(clientv3.ModRevision(op.Key), "=", *op.Guard)
		request = clientv3.OpTxn([]clientv3.Cmp{unchanged}, []clientv3.Op{request}, []clientv3.Op{clientv3.OpGet(op.Key)})
	}
	reply, err := client.Do(ctx, request)
	switch {
	case err != nil:
		return err
	case reply.Get() != nil:
		op.Revision, op.Before = reply.Get().Header.Revision, state(reply.Get().Kvs...)
	case reply.Put() != nil:
		op.Revision, op.Applied, op.Before = reply.Put().Header.Revision, true, state(reply.Put().PrevKv)
	case reply.Del() != nil:
		op.Revision, op.Applied, op.Before = reply.Del().Header.Revision, true, state(reply.Del().PrevKvs...)
	default:
		txn := reply.Txn()
		if len(txn.Responses) != 1 {
			log.Fatalf("a Txn of one op was answered with %d results", len(txn.Responses))
		}
		only := txn.Responses[0]
		found := slices.Concat(only.GetResponseRange().GetKvs(), only.GetResponseDeleteRange().GetPrevKvs())
		op.Revision, op.Applied = txn.Header.Revision, txn.Succeeded
		op.Before = state(append(found, only.GetResponsePut().GetPrevKv())...)
	}
	return nil
}

func state(found ...*mvccpb.KeyValue) KV {
	if len(found) == 0 || found[0] == nil {
		return KV{}
	}
	return KV{string(found[0].Value), found[0].CreateRevision, found[0].ModRevision, found[0].Version}
}
