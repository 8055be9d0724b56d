package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

type Verdict struct {
	Violations []string
	Counts     map[string]map[Outcome]int // By endpoint.
}

func check(history History, timeout time.Duration, picture string) Verdict {
	verdict := Verdict{Violations: []string{}, Counts: map[string]map[Outcome]int{}}
	for _, op := range history.Ops {
		if verdict.Counts[op.Endpoint] == nil {
			verdict.Counts[op.Endpoint] = map[Outcome]int{Answered: 0, Refused: 0, Unknown: 0, Abandoned: 0}
		}
		if op.GaveUp {
			verdict.Counts[op.Endpoint][Abandoned]++
		} else {
			verdict.Counts[op.Endpoint][op.Outcome]++
		}
	}
	verdict.Violations = append(verdict.Violations, slices.Concat(
		linearize(history, timeout, picture), revisionsGoingBack(history.Ops), wrongWatches(history),
	)...)
	return verdict
}

// register is the model of one key.
type register struct {
	KV
	changedAt int64
	closed    bool // The history is over.
}

// step takes an op's answer along with its request, so it has no use for Porcupine's separate output.
func step(current, input, _ any) (bool, any) {
	key, op := current.(register), input.(Op)
	if op.Kind == "close" || key.closed {
		return op.Outcome != Answered, register{closed: true}
	}
	applies := op.Kind != "get" && (op.Guard == nil || *op.Guard == key.Modified)
	changes := applies && (op.Kind == "put" || key.Count > 0)
	if op.Outcome == Unknown {
		// One that changed nothing waits until the close. Letting it in anywhere would double the search.
		if !changes {
			return false, key
		}
	} else if op.Before != key.KV || op.Applied != applies || op.Revision < key.changedAt {
		return false, key
	}
	switch {
	case !changes:
		return true, key
	case op.Outcome == Unknown && op.Kind == "delete":
		return true, register{changedAt: key.changedAt + 1}
	case op.Kind == "delete":
		return op.Revision > key.changedAt, register{changedAt: op.Revision}
	}
	put := KV{op.Value, cmp.Or(key.Created, op.Revision), op.Revision, key.Count + 1}
	return op.Revision > key.changedAt, register{KV: put, changedAt: op.Revision}
}

func linearize(history History, timeout time.Duration, picture string) (violations []string) {
	// An unknown put has no revision of its own to show, so etcd's log supplies it.
	putAt, end := map[string]int64{}, int64(0)
	for _, event := range slices.Backward(history.Log) {
		putAt[event.Value] = event.Revision
	}
	for _, op := range history.Ops {
		end = max(end, op.Return)
	}
	byKey := map[string][]porcupine.Operation{}
	for _, op := range history.Ops {
		if op.Outcome == Unknown && op.Kind == "put" {
			op.Revision = putAt[op.Value]
		}
		if op.Outcome == Unknown && (op.Kind == "delete" || op.Revision > 0) {
			op.Return = end + 2 // It may apply at any later time.
		} else if op.Outcome != Answered {
			continue
		}
		byKey[op.Key] = append(byKey[op.Key], porcupine.Operation{ClientId: op.Client, Input: op, Call: op.Call, Return: op.Return})
	}

	model := porcupine.Model{Init: func() any { return register{} }, Step: step, DescribeOperation: describe}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		ops := append(byKey[key], porcupine.Operation{Input: Op{Kind: "close"}, Call: end + 1, Return: end + 1})
		switch result, info := porcupine.CheckOperationsVerbose(model, ops, timeout); result {
		case porcupine.Unknown:
			violations = append(violations, fmt.Sprintf("%s: Porcupine had no verdict after %s", key, timeout))
		case porcupine.Illegal:
			must(porcupine.VisualizePath(model, info, picture))
			return append(violations, fmt.Sprintf("%s: not linearizable; see %s", key, picture))
		}
	}
	return violations
}

func describe(input, _ any) string {
	op := input.(Op)
	request := op.Kind + " " + op.Value
	if op.Guard != nil {
		request += fmt.Sprintf(" if at %d", *op.Guard)
	}
	if op.Outcome != Answered {
		return request + " -> " + op.Error
	}
	return fmt.Sprintf("%s -> applied=%t at %d, was %v", request, op.Applied, op.Revision, op.Before)
}

// revisionsGoingBack checks the one promise that spans keys: no call sees an older revision than one that had ended.
func revisionsGoingBack(ops []Op) []string {
	byCall := slices.DeleteFunc(slices.Clone(ops), func(op Op) bool { return op.Outcome != Answered })
	byReturn := slices.Clone(byCall)
	slices.SortFunc(byCall, func(a, b Op) int { return cmp.Compare(a.Call, b.Call) })
	slices.SortFunc(byReturn, func(a, b Op) int { return cmp.Compare(a.Return, b.Return) })
	seen := int64(0)
	for _, op := range byCall {
		for ; byReturn[0].Return < op.Call; byReturn = byReturn[1:] {
			seen = max(seen, byReturn[0].Revision)
		}
		if op.Revision < seen {
			return []string{fmt.Sprintf("%s: the revision went back from %d: %s", op.Endpoint, seen, describe(op, nil))}
		}
	}
	return nil
}

func wrongWatches(history History) (violations []string) {
	for endpoint, events := range history.Watches {
		same := 0
		for same < min(len(events), len(history.Log)) && events[same] == history.Log[same] {
			same++
		}
		if same < max(len(events), len(history.Log)) {
			violations = append(violations, fmt.Sprintf(
				"%s: a watch differs from etcd's log after %d events (it has %d, the log %d)",
				endpoint, same, len(events), len(history.Log),
			))
		}
	}
	return violations
}
