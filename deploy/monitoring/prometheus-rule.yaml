# The rules of alerts.yaml, for the Prometheus Operator. See docs/monitoring.md.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: etcd-retry-proxy
  labels:
    app.kubernetes.io/name: etcd-retry-proxy
spec:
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
            summary: "{{ $labels.instance }} is not ready; `etcd-retry-proxy status` says why."

        - alert: RetryProxyOneUsableMember
          expr: etcd_retry_proxy_usable_members == 1
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} can use only one etcd member, so it has nowhere to fail over to."

        - alert: RetryProxyMemberDiverged
          expr: etcd_retry_proxy_endpoint_state{state="diverged"} == 1
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.endpoint }} has other data than the rest of etcd, and {{ $labels.instance }} has left it. Replace the member."

        - alert: RetryProxyMemberAvoided
          expr: sum by (job, instance, endpoint) (etcd_retry_proxy_endpoint_state{state=~"slow|stalled|unreachable|foreign|split"}) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} has avoided {{ $labels.endpoint }} for 15 minutes; `etcd-retry-proxy status` says why."

        # The mean, because a leader that is slow most of the time must not reset the alert in each good moment.
        - alert: RetryProxySlowLeader
          expr: avg_over_time(etcd_retry_proxy_leader_is_slow[2m]) > 0.5
          for: 1m
          labels:
            severity: warning
          annotations:
            summary: "etcd's leader slows every write of {{ $labels.instance }}. Move it with `etcdctl move-leader`; `etcd-retry-proxy status` gives the whole command."

        - alert: RetryProxyEtcdAlarm
          expr: max by (job, instance, alarm) (etcd_retry_proxy_endpoint_alarm) == 1
          labels:
            severity: critical
          annotations:
            summary: "The etcd behind {{ $labels.instance }} has the alarm {{ $labels.alarm }}, and refuses writes."

        - alert: RetryProxyQuotaNearlyFull
          expr: etcd_retry_proxy_endpoint_quota_used_ratio > 0.8
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.endpoint }} has used {{ $value | humanizePercentage }} of its quota; at 100% etcd refuses writes."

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

        - alert: RetryProxySustainedShedding
          expr: avg_over_time(etcd_retry_proxy_shedding[2m]) > 0.5
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.instance }} keeps refusing calls, because more come than it can serve."

        - alert: RetryProxyCertificateRejected
          expr: etcd_retry_proxy_certificate_rejected == 1
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} keeps its old {{ $labels.role }}, because the new file does not work. A restart would load the new one."

        - alert: RetryProxyCertificateExpiring
          expr: etcd_retry_proxy_certificate_expiry_timestamp_seconds - time() < 21 * 86400
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "The {{ $labels.role }} certificate that {{ $labels.instance }} has loaded has under 21 days left."
