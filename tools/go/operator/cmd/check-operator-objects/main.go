// Command check-operator-objects decodes files into the Prometheus Operator's API types. Like an API server
// with strict field validation, it refuses a field that is unknown, repeated or of the wrong type.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"

	monitoring "github.com/prometheus-operator/prometheus-operator/pkg/apis/monitoring/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

func main() {
	log.SetFlags(0)
	for _, path := range os.Args[1:] {
		if err := check(path); err != nil {
			log.Fatalf("%s: %v", path, err)
		}
	}
}

func check(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	document, err := yaml.YAMLToJSONStrict(text)
	if err != nil {
		return err
	}
	var header meta.TypeMeta
	if err := json.UnmarshalCaseSensitivePreserveInts(document, &header); err != nil {
		return err
	}
	object := map[string]any{
		monitoring.PodMonitorsKind:    &monitoring.PodMonitor{},
		monitoring.PrometheusRuleKind: &monitoring.PrometheusRule{},
	}[header.Kind]
	if object == nil || header.APIVersion != monitoring.SchemeGroupVersion.String() {
		return fmt.Errorf("%s %s is not the operator's PodMonitor or PrometheusRule", header.APIVersion, header.Kind)
	}
	strictErrors, err := json.UnmarshalStrict(document, object)
	return errors.Join(append(strictErrors, err)...)
}
