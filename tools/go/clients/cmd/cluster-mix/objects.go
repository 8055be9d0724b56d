package main

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// Kubernetes' own components speak protobuf, which costs kube-apiserver far less than JSON. Its Go types would take
// minutes to compile, so the few fields that matter are found by their numbers in k8s.io/api's generated.proto.
var (
	magic           = []byte("k8s\x00")
	resourceVersion = path{2, 1, 6}
	leaseHolder     = path{2, 2, 1}
	leaseRenewTime  = path{2, 2, 4}
	podMessage      = path{2, 3, 3}
	eventMessage    = path{2, 4}
	watchType       = path{1}
	watchObject     = path{2, 1}
)

type path []protowire.Number

// get returns the content of a string or message, or nil.
func (p path) get(message []byte) []byte {
	_, content, _ := split(bytes.TrimPrefix(message, magic), p[0])
	if len(p) == 1 {
		return content
	}
	return p[1:].get(content)
}

func (p path) set(message, content []byte) []byte {
	if object, found := bytes.CutPrefix(message, magic); found {
		return append(bytes.Clone(magic), p.set(object, content)...)
	}
	before, old, after := split(message, p[0])
	if len(p) > 1 {
		content = p[1:].set(old, content)
	}
	tagged := protowire.AppendTag(bytes.Clone(before), p[0], protowire.BytesType)
	return append(protowire.AppendBytes(tagged, content), after...)
}

func split(message []byte, wanted protowire.Number) (before, content, after []byte) {
	for at := 0; at < len(message); {
		number, _, size := protowire.ConsumeField(message[at:])
		expect(size > 0, "a message that cannot be read")
		if number == wanted {
			_, _, tagSize := protowire.ConsumeTag(message[at:])
			content, _ = protowire.ConsumeBytes(message[at+tagSize:])
			return message[:at], content, message[at+size:]
		}
		at += size
	}
	return message, nil, nil
}

func version(object []byte) int64 {
	return must(strconv.ParseInt(string(resourceVersion.get(object)), 10, 64))
}

func microTime(now time.Time) []byte {
	seconds := protowire.AppendVarint([]byte{1 << 3}, uint64(now.Unix()))
	return protowire.AppendVarint(append(seconds, 2<<3), uint64(now.Nanosecond()/1000*1000))
}

func newLease(node string) []byte {
	return fmt.Appendf(nil, `{"metadata": {"name": %[1]q, "ownerReferences": [
		{"apiVersion": "v1", "kind": "Node", "name": %[1]q, "uid": "0c7f4a52-8d0e-4a7b-9b1e-3f6d2c5a7e90"}]},
		"spec": {"holderIdentity": %[1]q, "leaseDurationSeconds": 40}}`, node)
}

func newPod(node string) []byte {
	return fmt.Appendf(nil, `{"metadata": {"name": %[1]q, "labels": {"app": "web", "pod-template-hash": "6d4cf56db6"}},
		"spec": {"nodeName": %[1]q, "volumes": [{"name": "settings", "configMap": {"name": "web"}}], "containers": [{
		"name": "web", "image": "registry.example/web:1.2.3", "ports": [{"containerPort": 8080}],
		"env": [{"name": "MODE", "value": "production"}], "volumeMounts": [{"name": "settings", "mountPath": "/etc/web"}],
		"resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
		"readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}}}]}}`, node)
}

func statusPatch(message string) []byte {
	return fmt.Appendf(nil, `{"status": {"message": %q, "phase": "Running", "conditions": [
		{"type": "Ready", "status": "True"}, {"type": "ContainersReady", "status": "True"}],
		"containerStatuses": [{"name": "web", "ready": true, "image": "registry.example/web:1.2.3",
		"state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}]}}`, message)
}

func newEvent(node string) []byte {
	return fmt.Appendf(nil, `{"metadata": {"name": %[1]q}, "reason": "Started", "type": "Normal", "count": 1,
		"involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": "default", "name": %[1]q},
		"source": {"component": "kubelet", "host": %[1]q}}`, node)
}

// nextEvent turns a stored Event into a new one, without the UID and the version that the server gave it.
func nextEvent(stored []byte, name, message string) []byte {
	return eventMessage.set(path{2, 1}.set(stored, path{1}.set(nil, []byte(name))), []byte(message))
}
