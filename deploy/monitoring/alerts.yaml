# docs/monitoring.md says what to do about each of these.
groups:
  - name: retry-proxy
    rules:
      - alert: RetryProxyDown
        expr: up{job="retry-proxy"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer; its kube-apiserver may have no etcd."

      - alert: RetryProxyRestarting
        expr: changes(process_start_time_seconds{job="retry-proxy"}[30m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes."

      # A proxy shares its pod's address with kube-apiserver, so the two are matched by host.
      - alert: RetryProxyMissing
        expr: |
          count by (host) (
            label_replace(up{job=~"apiserver|kube-apiserver|kubernetes-apiservers"}, "host", "$1", "instance", "(.*):.*")
          )
          unless on (host)
          label_replace(up{job="retry-proxy"}, "host", "$1", "instance", "(.*):.*")
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "kube-apiserver on {{ $labels.host }} has no proxy; an upgrade may have dropped the patches."

      - alert: RetryProxyNotReady
        expr: etcd_retry_proxy_ready == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} finds no etcd leader that it can use."

      - alert: RetryProxyOneUsableMember
        expr: etcd_retry_proxy_usable_members == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} can use only one etcd member, so it has nowhere to fail over to."

      - alert: RetryProxyUnknownWrites
        expr: sum by (job, instance) (increase(etcd_retry_proxy_unknown_writes_total{resolution="unresolved"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} told callers that it cannot know whether their writes applied."

      - alert: RetryProxyShedding
        expr: sum by (job, instance, reason) (increase(etcd_retry_proxy_shed_total[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused calls that it had no room to hold ({{ $labels.reason }})."

      - alert: RetryProxyCertificateExpiring
        expr: etcd_retry_proxy_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} certificate that {{ $labels.instance }} has loaded has under 21 days left."
