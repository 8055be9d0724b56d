// Command cluster-mix plays the kubelets and controllers of a cluster before a kube-apiserver, and checks every reply
// and event. Each line of its input asks for a round, as "SECONDS RATE EVENT_WATCHERS", and gets a line of figures as
// JSON. A rate of 0 is as fast as the server goes.
package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

const (
	protobuf = "application/vnd.kubernetes.protobuf"
	leases   = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
	pods     = "/api/v1/namespaces/default/pods"
	events   = "/api/v1/namespaces/default/events"
)

var (
	server = flag.String("server", "", "kube-apiserver's URL; its token is in $TOKEN")
	caFile = flag.String("cacert", "", "the CA that signed its certificate")
	nodes  = flag.Int("nodes", 32, "kubelets, each with one request in flight at most")
	client *http.Client
	// Versions only rise, so the last that a write was given is where the next round's watches start.
	latest struct {
		sync.Mutex
		version int64
	}
)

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

func open(ctx context.Context, method, url, kind string, body []byte) *http.Response {
	request := must(http.NewRequestWithContext(ctx, method, *server+url, bytes.NewReader(body)))
	request.Header = http.Header{
		"Authorization": {"Bearer " + os.Getenv("TOKEN")}, "Accept": {protobuf}, "Content-Type": {kind},
	}
	response := must(client.Do(request))
	if response.StatusCode >= 300 {
		log.Fatalf("%s %s: %s %q", method, url, response.Status, must(io.ReadAll(response.Body)))
	}
	return response
}

func send(method, url, kind string, body []byte) []byte {
	response := open(context.Background(), method, url, kind, body)
	defer response.Body.Close()
	object := must(io.ReadAll(response.Body))
	latest.Lock()
	defer latest.Unlock()
	latest.version = max(latest.version, version(object))
	return object
}

// A tally counts the writes to some objects, and adds up their versions.
type tally struct{ count, sum atomic.Int64 }

func (t *tally) add(object []byte) {
	t.sum.Add(version(object))
	t.count.Add(1)
}

// watch returns a function that waits until the watch has had exactly the writes in `written`.
func watch(ctx context.Context, url, selector string, written *tally) func() {
	url = fmt.Sprintf("%s?watch=true&resourceVersion=%d&fieldSelector=%s", url, latest.version, selector)
	stream := bufio.NewReader(open(ctx, "GET", url, protobuf, nil).Body)
	var seen tally
	go func() {
		for last, size := int64(0), uint32(0); binary.Read(stream, binary.BigEndian, &size) == nil; {
			event := make([]byte, size)
			must(io.ReadFull(stream, event))
			expect(string(watchType.get(event)) != "ERROR", "a watch failed")
			object := watchObject.get(event)
			expect(version(object) > last, "the order of events")
			last = version(object)
			seen.add(object)
		}
	}()
	return func() {
		for began := time.Now(); seen.count.Load() < written.count.Load(); time.Sleep(time.Millisecond) {
			expect(time.Since(began) < 30*time.Second, "an event is missing from "+url)
		}
		expect(seen.sum.Load() == written.sum.Load(), "the events of "+url)
	}
}

type kubelet struct {
	name              string
	lease, pod, event []byte
	step              int
	podWrites         *tally
}

type round struct{ leases, pods, events tally }

// request sends the next of five: two renewals, the read and the patch that update a Pod's status, and an Event.
func (k *kubelet) request(r *round) {
	k.step++
	mark := fmt.Sprint(k.name, ".", k.step)
	switch k.step % 5 {
	case 0, 3:
		now, before := microTime(time.Now()), version(k.lease)
		k.lease = send("PUT", leases+"/"+k.name, protobuf, leaseRenewTime.set(k.lease, now))
		expect(bytes.Equal(leaseRenewTime.get(k.lease), now) && version(k.lease) > before, "a renewal")
		expect(string(leaseHolder.get(k.lease)) == k.name, "a Lease's holder")
		r.leases.add(k.lease)
	case 1:
		expect(version(send("GET", pods+"/"+k.name, protobuf, nil)) == version(k.pod), "a read of a Pod")
	case 2:
		k.pod = send("PATCH", pods+"/"+k.name+"/status", "application/strategic-merge-patch+json", statusPatch(mark))
		expect(string(podMessage.get(k.pod)) == mark, "a Pod's status")
		r.pods.add(k.pod)
		k.podWrites.add(k.pod)
	case 4:
		created := send("POST", events, protobuf, nextEvent(k.event, mark, "Started container "+mark))
		expect(string(eventMessage.get(created)) == "Started container "+mark, "an Event")
		r.events.add(created)
	}
}

func play(kubelets []*kubelet, duration time.Duration, rate float64, eventWatchers int) map[string]any {
	ctx, endWatches := context.WithCancel(context.Background())
	defer endWatches()
	var r round
	// The controller manager watches Leases and Pods, and the scheduler Pods.
	watches := []func(){watch(ctx, leases, "", &r.leases), watch(ctx, pods, "", &r.pods), watch(ctx, pods, "", &r.pods)}
	for range eventWatchers {
		watches = append(watches, watch(ctx, events, "", &r.events))
	}
	for _, k := range kubelets {
		k.podWrites = &tally{}
		watches = append(watches, watch(ctx, pods, "spec.nodeName="+k.name, k.podWrites))
	}

	var running sync.WaitGroup
	latencies := make([][]float64, len(kubelets))
	began := time.Now()
	for n, k := range kubelets {
		running.Go(func() {
			for turn := n; ; turn += len(kubelets) {
				start := time.Now()
				if rate > 0 {
					// A request that is late because the last one was slow counts its wait.
					start = began.Add(time.Duration(float64(turn) / rate * float64(time.Second)))
				}
				if start.Sub(began) >= duration {
					return
				}
				time.Sleep(time.Until(start))
				k.request(&r)
				latencies[n] = append(latencies[n], time.Since(start).Seconds())
			}
		})
	}
	running.Wait()
	for _, caughtUp := range watches {
		caughtUp()
	}
	return map[string]any{"seconds": time.Since(began).Seconds(), "latencies": latencies}
}

func main() {
	flag.Parse()
	debug.SetGCPercent(800)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(*caFile)))
	client = &http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true, DisableCompression: true,
	}}
	var kubelets []*kubelet
	for n := range *nodes {
		name := fmt.Sprint("node-", n)
		kubelets = append(kubelets, &kubelet{
			name: name, step: n,
			lease: send("POST", leases, "application/json", newLease(name)),
			pod:   send("POST", pods, "application/json", newPod(name)),
			event: send("POST", events, "application/json", newEvent(name)),
		})
	}
	for {
		var seconds, rate float64
		var eventWatchers int
		if _, err := fmt.Scanln(&seconds, &rate, &eventWatchers); err != nil {
			return
		}
		figures := play(kubelets, time.Duration(seconds*float64(time.Second)), rate, eventWatchers)
		must(0, json.NewEncoder(os.Stdout).Encode(figures))
	}
}
