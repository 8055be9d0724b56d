# Each runbook_url is a path in the project; docs/monitoring.md shows how to point them at your copy.
# prometheus-rule.yaml has the same rules.
groups:
  - name: retry-proxy
    rules:
      # Replicas that serve the same kube-apiserver share the label proxy_group.
      - alert: RetryProxyReplicaDown
        expr: up{job="retry-proxy"} == 0 and on (proxy_group) up{job="retry-proxy", proxy_group!=""} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not answer; another replica carries its calls."
          runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts

      - alert: RetryProxyDown
        expr: up{job="retry-proxy"} == 0 unless on (proxy_group) up{job="retry-proxy", proxy_group!=""} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer; its kube-apiserver may have no etcd."
          runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts

      - alert: RetryProxyRestarting
        expr: changes(process_start_time_seconds{job="retry-proxy"}[30m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes."
          runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts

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
          runbook_url: docs/runbook.md#a-node-has-no-proxy

      - alert: RetryProxyNotReady
        expr: etcd_retry_proxy_ready == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is not ready; `etcd-retry-proxy status` says why."
          runbook_url: docs/runbook.md#look-first

      - alert: RetryProxyQuorumLost
        expr: etcd_retry_proxy_quorum_lost == 1
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "The etcd behind {{ $labels.instance }} has lost its quorum, and takes no writes."
          runbook_url: docs/runbook.md#quorum-is-lost

      - alert: RetryProxyQuorumAtRisk
        expr: etcd_retry_proxy_quorum_at_risk == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One more failed member would cost the etcd behind {{ $labels.instance }} its quorum."
          runbook_url: docs/runbook.md#a-member-is-missing-or-avoided

      - alert: RetryProxyReceiptsOff
        expr: etcd_retry_proxy_receipts_off == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} sends writes without a receipt despite --exactly-once; `etcd-retry-proxy status` says why."
          runbook_url: docs/runbook.md#exactly-once-is-not-in-effect

      - alert: RetryProxyOneUsableMember
        expr: etcd_retry_proxy_usable_members == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} can use only one etcd member, so it has nowhere to fail over to."
          runbook_url: docs/runbook.md#a-member-is-missing-or-avoided

      - alert: RetryProxyMemberDiverged
        expr: etcd_retry_proxy_endpoint_state{state="diverged"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.endpoint }} has other data than the rest of etcd, and {{ $labels.instance }} has left it. Replace the member."
          runbook_url: docs/runbook.md#a-member-has-diverged

      - alert: RetryProxyMemberAvoided
        expr: sum by (job, instance, endpoint) (etcd_retry_proxy_endpoint_state{state=~"slow|stalled|unreachable|foreign|split"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has avoided {{ $labels.endpoint }} for 15 minutes; `etcd-retry-proxy status` says why."
          runbook_url: docs/runbook.md#a-member-is-missing-or-avoided

      # The mean, because a leader that is slow most of the time must not reset the alert in each good moment.
      - alert: RetryProxySlowLeader
        expr: avg_over_time(etcd_retry_proxy_leader_is_slow[2m]) > 0.5
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "etcd's leader slows every write of {{ $labels.instance }}. Move it with `etcdctl move-leader`; `etcd-retry-proxy status` gives the whole command."
          runbook_url: docs/runbook.md#the-leader-is-slow

      - alert: RetryProxyLeasesAtRisk
        expr: max_over_time(etcd_retry_proxy_leader_is_stalled[2m]) == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} saw etcd's leader stall, as in a defragmentation. It renews no lease meanwhile, so move the lead."
          runbook_url: docs/runbook.md#the-leader-is-stalled

      - alert: RetryProxyEtcdAlarm
        expr: max by (job, instance, alarm) (etcd_retry_proxy_endpoint_alarm) == 1
        labels:
          severity: critical
        annotations:
          summary: "The etcd behind {{ $labels.instance }} has the alarm {{ $labels.alarm }}, and refuses writes."
          runbook_url: docs/runbook.md#etcd-has-an-alarm

      - alert: RetryProxyQuotaNearlyFull
        expr: etcd_retry_proxy_endpoint_quota_used_ratio > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.endpoint }} has used {{ $value | humanizePercentage }} of its quota; at 100% etcd refuses writes."
          runbook_url: docs/runbook.md#the-database-is-full

      - alert: RetryProxyUnknownWrites
        expr: sum by (job, instance) (increase(etcd_retry_proxy_unknown_writes_total{resolution="unresolved"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} told callers that it cannot know whether their writes applied."
          runbook_url: docs/runbook.md#writes-have-an-unknown-outcome

      - alert: RetryProxyShedding
        expr: sum by (job, instance, reason) (increase(etcd_retry_proxy_shed_total[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused calls that it had no room to hold ({{ $labels.reason }})."
          runbook_url: docs/runbook.md#the-proxy-refuses-calls

      - alert: RetryProxySustainedShedding
        expr: avg_over_time(etcd_retry_proxy_shedding[2m]) > 0.5
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} keeps refusing calls, because more come than it can serve."
          runbook_url: docs/runbook.md#the-proxy-refuses-calls

      - alert: RetryProxyCertificateRejected
        expr: etcd_retry_proxy_certificate_rejected == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps its old {{ $labels.role }}, because the new file does not work. A restart would load the new one."
          runbook_url: docs/runbook.md#a-certificate-is-rejected-or-expires

      - alert: RetryProxyCertificateExpiring
        expr: etcd_retry_proxy_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} certificate that {{ $labels.instance }} has loaded has under 21 days left."
          runbook_url: docs/runbook.md#a-certificate-is-rejected-or-expires
