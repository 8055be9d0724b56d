// Command histories records what concurrent clientv3 clients see, and checks that it is linearizable.
//
//	histories record -through URL,URL -direct URL,URL -prefix /p/ FILE    runs until SIGTERM
//	histories check FILE                                                  prints a verdict as JSON
package main

import (
	"encoding/json"
	"flag"
	"log"
	"os"
	"strings"
	"time"
)

// KV is a key's state. The zero value is an absent key.
type KV struct {
	Value                    string
	Created, Modified, Count int64
}

// An Outcome is what a client may conclude from the end of its call.
type Outcome string

const (
	Answered Outcome = "answered"
	Refused  Outcome = "refused" // It did not apply, and never will.
	Unknown  Outcome = "unknown"
	// In the counts only: unknown because the client gave up on purpose, within milliseconds.
	Abandoned Outcome = "abandoned"
)

// An Op is one call. Every answer shows the key as it was just before.
type Op struct {
	Client       int
	Endpoint     string
	Kind         string // get, put or delete
	Key          string
	Value        string // No two puts have the same.
	Guard        *int64 // If set, it applies only to a key with this mod_revision.
	Call, Return int64  // Nanoseconds on one monotonic clock.

	Outcome  Outcome
	GaveUp   bool
	Error    string
	Applied  bool
	Before   KV
	Revision int64
}

// An Event is one change of a key. A delete has no value.
type Event struct {
	Key, Value string
	Revision   int64
}

type History struct {
	Ops     []Op
	Log     []Event            // What etcd itself says happened, read afterwards.
	Watches map[string][]Event // What a watch through each endpoint delivered meanwhile.
}

func main() {
	log.SetFlags(0)
	if len(os.Args) < 2 || (os.Args[1] != "record" && os.Args[1] != "check") {
		log.Fatal("usage: histories record|check [flags] FILE")
	}
	flags := flag.NewFlagSet(os.Args[1], flag.ExitOnError)
	file := func() string {
		must(flags.Parse(os.Args[2:]))
		if flags.NArg() != 1 {
			log.Fatal("expected one FILE, after the flags")
		}
		return flags.Arg(0)
	}

	if os.Args[1] == "record" {
		through := flags.String("through", "", "the endpoints under test, URL,URL")
		direct := flags.String("direct", "", "etcd's own members, URL,URL")
		prefix := flags.String("prefix", "/histories/", "a key prefix that has never been used")
		blind := flags.Bool("retry-blindly", false, "send a write again after any error, which is wrong")
		path := file()
		text, err := json.Marshal(record(strings.Split(*through, ","), strings.Split(*direct, ","), *prefix, *blind))
		must(err)
		must(os.WriteFile(path, text, 0o644))
		return
	}

	timeout := flags.Duration("timeout", time.Minute, "how long Porcupine may search")
	path := file()
	text, err := os.ReadFile(path)
	must(err)
	var history History
	must(json.Unmarshal(text, &history))
	verdict := check(history, *timeout, path+".html")
	must(json.NewEncoder(os.Stdout).Encode(verdict))
	if len(verdict.Violations) > 0 {
		os.Exit(1)
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
