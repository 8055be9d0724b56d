// Command steady-calls reads and writes through one clientv3 client until SIGTERM. It prints a line of JSON
// ten times a second, with its figures so far. Any resend is the library's own.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const callers = 4

var figures struct {
	sync.Mutex `json:"-"`
	Calls      int      `json:"calls"`
	Longest    float64  `json:"longest"`
	Errors     []string `json:"errors"`
	Wrong      []string `json:"wrong"`
}

func timed(call func(context.Context) error) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	start := time.Now()
	err := call(ctx)
	figures.Lock()
	defer figures.Unlock()
	figures.Calls++
	figures.Longest = max(figures.Longest, time.Since(start).Seconds())
	if err != nil {
		figures.Errors = append(figures.Errors, err.Error())
	}
	return err == nil
}

// Each read must show the write before it, whichever endpoint took either.
func loop(running context.Context, client *clientv3.Client, key string) {
	for turn := 0; running.Err() == nil; turn++ {
		value := fmt.Sprint(turn)
		var got *clientv3.GetResponse
		put := func(ctx context.Context) (err error) { _, err = client.Put(ctx, key, value); return }
		get := func(ctx context.Context) (err error) { got, err = client.Get(ctx, key); return }
		if timed(put) && timed(get) && (len(got.Kvs) != 1 || string(got.Kvs[0].Value) != value) {
			figures.Lock()
			figures.Wrong = append(figures.Wrong, fmt.Sprintf("wrote %s and read %v", value, got.Kvs))
			figures.Unlock()
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func report() {
	figures.Lock()
	defer figures.Unlock()
	json.NewEncoder(os.Stdout).Encode(&figures)
}

func mutualTLS(caFile, certFile, keyFile string) *tls.Config {
	ca, err := os.ReadFile(caFile)
	if err != nil {
		log.Fatal(err)
	}
	identity, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		log.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{identity}}
}

func main() {
	endpoints := flag.String("endpoints", "", "URL,URL")
	prefix := flag.String("prefix", "/steady/", "where to write")
	caFile := flag.String("cacert", "", "use TLS, and verify the server with this CA")
	certFile := flag.String("cert", "", "the client certificate, with -cacert")
	keyFile := flag.String("key", "", "the key of -cert")
	flag.Parse()
	config := clientv3.Config{Endpoints: strings.Split(*endpoints, ","), Logger: zap.NewNop()}
	if *caFile != "" {
		config.TLS = mutualTLS(*caFile, *certFile, *keyFile)
	}
	client, err := clientv3.New(config)
	if err != nil {
		log.Fatal(err)
	}
	running, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	var group sync.WaitGroup
	for caller := range callers {
		group.Add(1)
		go func() {
			defer group.Done()
			loop(running, client, fmt.Sprint(*prefix, caller))
		}()
	}
	for running.Err() == nil {
		report()
		time.Sleep(100 * time.Millisecond)
	}
	group.Wait()
	report()
}
