// Command loadgen puts one load on an etcd endpoint, checks every reply, and prints its figures as JSON.
// It uses gRPC's stubs and not clientv3, so that nothing is retried.
package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

const (
	listKeys      = 200
	listValueSize = 10_000
	watchers      = 16
)

var (
	target      = flag.String("target", "", "HOST:PORT or unix:///PATH")
	load        = flag.String("load", "read", "seed, read, write, list, watch, hold, saturate, offer or flood")
	concurrency = flag.Int("concurrency", 1, "calls in flight")
	connections = flag.Int("connections", 1, "connections to spread calls and watches over")
	watches     = flag.Int("watches", 0, "quiet watches to keep open, each on a stream of its own")
	rate        = flag.Int("rate", 0, "calls a second, for offer and flood")
	duration    = flag.Duration("duration", time.Second, "how long to run")
	checkHealth = flag.Bool("health", false, "also read four times a second, as kube-apiserver's health check does")
	watched     = flag.Bool("watched", false, "also watch the writes; the run ends with the last event")
	onCue       = flag.Bool("on-cue", false, "once the load is prepared, print a line and wait for the end of stdin")
	valueBytes  = flag.Int("value-bytes", 1000, "the size of the values read and written")
	caFile      = flag.String("cacert", "", "use TLS, and verify the server with this CA")
	certFile    = flag.String("cert", "", "the client certificate, with -cacert")
	keyFile     = flag.String("key", "", "the key of -cert")
	value       []byte
	begun       time.Time
	ctx         = context.Background()
)

type tally struct {
	sync.Mutex
	latencies []time.Duration
	errors    map[string]int
	// Successes by the second in which they ended, so that a queue's filling and draining can be left out.
	perSecond []int
}

func (t *tally) add(start time.Time, err error) {
	took := time.Since(start)
	t.Lock()
	defer t.Unlock()
	if err == nil {
		t.latencies = append(t.latencies, took)
		second := int(time.Since(begun).Seconds())
		for len(t.perSecond) <= second {
			t.perSecond = append(t.perSecond, 0)
		}
		t.perSecond[second]++
		return
	}
	if t.errors == nil {
		t.errors = map[string]int{}
	}
	t.errors[status.Convert(err).Message()]++
}

func (t *tally) figures(elapsed time.Duration) map[string]any {
	slices.Sort(t.latencies)
	quantile := func(q float64) float64 {
		if len(t.latencies) == 0 {
			return 0
		}
		return t.latencies[int(q*float64(len(t.latencies)-1))].Seconds()
	}
	return map[string]any{
		"calls": len(t.latencies), "seconds": elapsed.Seconds(), "errors": t.errors, "per_second": t.perSecond,
		"p50": quantile(0.5), "p99": quantile(0.99), "max": quantile(1),
	}
}

func must[T any](result T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return result
}

func expect(true_ bool, what string) {
	if !true_ {
		log.Fatal("wrong answer: ", what)
	}
}

func security() credentials.TransportCredentials {
	if *caFile == "" {
		return insecure.NewCredentials()
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(*caFile)))
	identity := must(tls.LoadX509KeyPair(*certFile, *keyFile))
	return credentials.NewTLS(&tls.Config{RootCAs: roots, Certificates: []tls.Certificate{identity}})
}

func dial() *grpc.ClientConn {
	return must(grpc.NewClient(*target, grpc.WithTransportCredentials(security()), grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(1<<30))))
}

func read(kv pb.KVClient, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte("/bench/read")})
	expect(err != nil || (len(reply.Kvs) == 1 && bytes.Equal(reply.Kvs[0].Value, value)), "a read")
	return err
}

func list(kv pb.KVClient) error {
	reply, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte("/bench/list/"), RangeEnd: []byte("/bench/list0")})
	expect(err != nil || (len(reply.Kvs) == listKeys && len(reply.Kvs[listKeys-1].Value) == listValueSize), "a list")
	return err
}

// updater returns a function that updates a key as kube-apiserver does.
func updater(kv pb.KVClient, name string) func() error {
	key := []byte(name)
	revision := must(kv.Put(ctx, &pb.PutRequest{Key: key})).Header.Revision
	return func() error {
		ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		unchanged := &pb.Compare_ModRevision{ModRevision: revision}
		reply, err := kv.Txn(ctx, &pb.TxnRequest{
			Compare: []*pb.Compare{{Key: key, Target: pb.Compare_MOD, TargetUnion: unchanged}},
			Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: key, Value: value}}}},
			Failure: []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: key}}}},
		})
		if err == nil {
			expect(reply.Succeeded && reply.Header.Revision > revision && len(reply.Responses) == 1, "an update")
			revision = reply.Header.Revision
		}
		return err
	}
}

// nextRevision is where a checked watch starts. From "now", a member that lags would deliver earlier writes too.
func nextRevision(conn *grpc.ClientConn) int64 {
	return must(pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("/bench/read")})).Header.Revision + 1
}

func watch(conn *grpc.ClientConn, key, end string, start int64) pb.Watch_WatchClient {
	stream := must(pb.NewWatchClient(conn).Watch(ctx))
	request := &pb.WatchCreateRequest{Key: []byte(key), RangeEnd: []byte(end), PrevKv: true, StartRevision: start}
	create := &pb.WatchRequest_CreateRequest{CreateRequest: request}
	must(0, stream.Send(&pb.WatchRequest{RequestUnion: create}))
	expect(must(stream.Recv()).Created, "a watch's creation")
	return stream
}

// deliver writes, and waits for the event on every stream, over and over. Each delivery counts as a call.
func deliver(conn *grpc.ClientConn, results *tally) func() error {
	var streams []pb.Watch_WatchClient
	from := nextRevision(conn)
	for range watchers {
		streams = append(streams, watch(conn, "/bench/watch", "", from))
	}
	return func() error {
		start := time.Now()
		put := must(pb.NewKVClient(conn).Put(ctx, &pb.PutRequest{Key: []byte("/bench/watch"), Value: value}))
		for _, stream := range streams {
			events := must(stream.Recv()).Events
			expect(len(events) == 1 && events[0].Kv.ModRevision == put.Header.Revision, "an event")
			results.add(start, nil)
		}
		return nil
	}
}

// follow watches all that the writers write, as kube-apiserver's cache does. It returns a function that waits
// for the last write's event.
func follow(conn *grpc.ClientConn, writes *tally) func() {
	stream := watch(conn, "/bench/write/", "/bench/write0", nextRevision(conn))
	var seen, events atomic.Int64
	go func() {
		for {
			for _, event := range must(stream.Recv()).Events {
				events.Add(1)
				expect(event.Kv.ModRevision > seen.Swap(event.Kv.ModRevision), "the order of events")
			}
		}
	}()
	return func() {
		last := must(pb.NewKVClient(conn).Put(ctx, &pb.PutRequest{Key: []byte("/bench/write/last")}))
		for seen.Load() < last.Header.Revision {
			time.Sleep(time.Millisecond)
		}
		expect(int(events.Load()) == len(writes.latencies)+1, "the number of events")
	}
}

// atRate starts calls on schedule, however slowly they are answered.
func atRate(perSecond int, results *tally, call func(n int) error) {
	var calls sync.WaitGroup
	start := time.Now()
	for n := 0; n < int(duration.Seconds()*float64(perSecond)); n++ {
		time.Sleep(time.Until(start.Add(time.Duration(n) * time.Second / time.Duration(perSecond))))
		calls.Go(func() { sent := time.Now(); results.add(sent, call(n)) })
	}
	calls.Wait()
}

func main() {
	flag.Parse()
	// Scanning thousands of waiting calls would take a core from what is being measured.
	debug.SetGCPercent(800)
	value = bytes.Repeat([]byte("v"), *valueBytes)
	var conns []*grpc.ClientConn
	for range *connections {
		conns = append(conns, dial())
	}
	kv := func(n int) pb.KVClient { return pb.NewKVClient(conns[n%len(conns)]) }
	for n := range *watches {
		watch(conns[n%len(conns)], fmt.Sprint("/bench/quiet/", n), "", 0)
	}

	var results, health tally
	var workers []func()
	untilTimeIsUp := func(call func() error, results *tally) {
		workers = append(workers, func() {
			for time.Since(begun) < *duration {
				start := time.Now()
				results.add(start, call())
			}
		})
	}
	count := *concurrency
	if *load == "offer" || *load == "saturate" {
		count = *connections // One worker keeps many calls going on a connection.
	}
	for n := range count {
		switch *load {
		case "seed":
			must(kv(0).Put(ctx, &pb.PutRequest{Key: []byte("/bench/read"), Value: value}))
			for k := range listKeys {
				must(kv(0).Put(ctx, &pb.PutRequest{Key: fmt.Append(nil, "/bench/list/", k), Value: make([]byte, listValueSize)}))
			}
		case "read":
			must(0, read(kv(n), time.Minute))
			untilTimeIsUp(func() error { return read(kv(n), time.Minute) }, &results)
		case "write":
			untilTimeIsUp(updater(kv(n), fmt.Sprint("/bench/write/", n)), &results)
		case "list":
			untilTimeIsUp(func() error { return list(kv(n)) }, &results)
		case "watch":
			untilTimeIsUp(deliver(conns[0], &results), &tally{})
		case "hold":
			fmt.Println("holding")
			must(io.ReadAll(os.Stdin))
		case "offer":
			reader := dialBare()
			workers = append(workers, func() { reader.offer(float64(*rate)/float64(count), &results) })
		case "saturate":
			reader := dialBare()
			workers = append(workers, func() { reader.keepInFlight(*concurrency/count, &results) })
		case "flood":
			megabyte := make([]byte, 1_000_000)
			workers = append(workers, func() {
				atRate(*rate, &results, func(n int) error {
					ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
					defer cancel()
					_, err := kv(n).Put(ctx, &pb.PutRequest{Key: []byte("/bench/flood"), Value: megabyte})
					return err
				})
			})
		default:
			log.Fatal("unknown load ", *load)
		}
	}

	if *checkHealth {
		checker := pb.NewKVClient(dial())
		workers = append(workers, func() {
			atRate(4, &health, func(int) error { return read(checker, 2*time.Second) })
		})
	}

	catchUp := func() {}
	if *watched {
		catchUp = follow(conns[0], &results)
	}

	if *onCue {
		fmt.Println("prepared")
		must(io.ReadAll(os.Stdin))
	}
	begun = time.Now()
	var running sync.WaitGroup
	for _, worker := range workers {
		running.Go(worker)
	}
	running.Wait()
	catchUp()
	figures := results.figures(time.Since(begun))
	figures["health"] = health.figures(time.Since(begun))
	must(0, json.NewEncoder(os.Stdout).Encode(figures))
}
