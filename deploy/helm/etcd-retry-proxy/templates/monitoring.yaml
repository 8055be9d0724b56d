{{- /* The files under monitoring/ are links to the one copy in deploy/monitoring. */ -}}
{{- $metadata := include "etcd-retry-proxy.metadata" . | fromYaml }}
{{- $_ := merge $metadata.labels .Values.monitoring.labels }}

{{- if .Values.monitoring.podMonitor }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.scrapers) }}
{{- fail "monitoring.podMonitor needs networkPolicy.scrapers, or the policy would keep Prometheus out" }}
{{- end }}
{{- $monitor := .Files.Get "monitoring/pod-monitor.yaml" | fromYaml }}
{{- $_ = unset $monitor.spec "namespaceSelector" }}
{{- $_ = set $monitor.spec.selector "matchLabels" (include "etcd-retry-proxy.selector" . | fromYaml) }}
---
{{ set $monitor "metadata" $metadata | toYaml }}
{{- end }}

{{- if .Values.monitoring.prometheusRule }}
---
{{ set (.Files.Get "monitoring/prometheus-rule.yaml" | fromYaml) "metadata" $metadata | toYaml }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ merge (deepCopy $metadata) (dict "labels" (dict "grafana_dashboard" "1")) | toJson }}
data:
  etcd-retry-proxy.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
