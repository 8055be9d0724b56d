# For `promtool test rules`. Each case has an instance that must alert, beside those that must not.
rule_files:
  - ../../../deploy/monitoring/alerts.yaml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="retry-proxy",instance="one:23791",proxy_group="one"}', values: 0+0x9 }
      - { series: 'up{job="retry-proxy",instance="one:23793",proxy_group="one"}', values: 1+0x9 }
      - { series: 'up{job="retry-proxy",instance="both:23791",proxy_group="both"}', values: 0+0x9 }
      - { series: 'up{job="retry-proxy",instance="both:23793",proxy_group="both"}', values: 0+0x9 }
      # The proxy of another etcd cluster is no replica.
      - { series: 'up{job="retry-proxy",instance="both:23795",proxy_group="both-2"}', values: 1+0x9 }
    alert_rule_test:
      - eval_time: 8m
        alertname: RetryProxyReplicaDown
        exp_alerts:
          - exp_labels: { severity: warning, job: retry-proxy, instance: "one:23791", proxy_group: one }
            exp_annotations:
              summary: one:23791 does not answer; another replica carries its calls.
              runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts
      - eval_time: 8m
        alertname: RetryProxyDown
        exp_alerts:
          - exp_labels: { severity: critical, job: retry-proxy, instance: "both:23791", proxy_group: both }
            exp_annotations:
              summary: both:23791 does not answer; its kube-apiserver may have no etcd.
              runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts
          - exp_labels: { severity: critical, job: retry-proxy, instance: "both:23793", proxy_group: both }
            exp_annotations:
              summary: both:23793 does not answer; its kube-apiserver may have no etcd.
              runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts

  - interval: 1m
    input_series:
      - { series: 'up{job="retry-proxy",instance="down:23791"}', values: 1 0 0 0 }
      - { series: 'up{job="retry-proxy",instance="blip:23791"}', values: 1 1 1 0 }
      - { series: 'up{job="retry-proxy",instance="fine:23791"}', values: 1 1 1 1 }
      - { series: 'up{job="etcd",instance="member:2381"}', values: 0 0 0 0 }
    alert_rule_test:
      - eval_time: 3m
        alertname: RetryProxyDown
        exp_alerts:
          - exp_labels: { severity: critical, job: retry-proxy, instance: "down:23791" }
            exp_annotations:
              summary: down:23791 does not answer; its kube-apiserver may have no etcd.
              runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts

  - interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="retry-proxy",instance="looping"}', values: 1 2 3 4+0x40 }
      - { series: 'process_start_time_seconds{job="retry-proxy",instance="upgraded"}', values: 1 2+0x42 }
      - { series: 'process_start_time_seconds{job="other",instance="other"}', values: 1+1x43 }
    alert_rule_test:
      - eval_time: 5m
        alertname: RetryProxyRestarting
        exp_alerts:
          - exp_labels: { severity: warning, job: retry-proxy, instance: looping }
            exp_annotations:
              summary: looping restarted 3 times in 30 minutes.
              runbook_url: docs/runbook.md#the-proxy-is-down-or-restarts
      - { eval_time: 40m, alertname: RetryProxyRestarting, exp_alerts: [] }

  - interval: 1m
    input_series:
      - { series: 'up{job="apiserver",instance="192.0.2.1:6443"}', values: 1+0x30 }
      - { series: 'up{job="retry-proxy",instance="192.0.2.1:23791"}', values: 1 1 stale }
      - { series: 'up{job="apiserver",instance="[2001:db8::2]:6443"}', values: 1+0x30 }
      - { series: 'up{job="retry-proxy",instance="[2001:db8::2]:23791"}', values: 1+0x30 }
      # There but down, which is another alert.
      - { series: 'up{job="apiserver",instance="192.0.2.3:6443"}', values: 1+0x30 }
      - { series: 'up{job="retry-proxy",instance="192.0.2.3:23791"}', values: 0+0x30 }
    alert_rule_test:
      - { eval_time: 10m, alertname: RetryProxyMissing, exp_alerts: [] }
      - eval_time: 20m
        alertname: RetryProxyMissing
        exp_alerts:
          - exp_labels: { severity: warning, host: 192.0.2.1 }
            exp_annotations:
              summary: kube-apiserver on 192.0.2.1 has no proxy; an upgrade may have dropped the patches.
              runbook_url: docs/runbook.md#a-node-has-no-proxy

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_ready{instance="cut-off"}', values: 1 0 0 0 }
      - { series: 'etcd_retry_proxy_ready{instance="recovered"}', values: 0 0 0 1 }
    alert_rule_test:
      - eval_time: 3m
        alertname: RetryProxyNotReady
        exp_alerts:
          - exp_labels: { severity: critical, instance: cut-off }
            exp_annotations:
              summary: cut-off is not ready; `etcd-retry-proxy status` says why.
              runbook_url: docs/runbook.md#look-first

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_usable_members{instance="one"}', values: 3 1+0x9 }
      - { series: 'etcd_retry_proxy_usable_members{instance="two"}', values: 3 2+0x9 }
      - { series: 'etcd_retry_proxy_usable_members{instance="briefly"}', values: 3+0x7 1 1 1 }
    alert_rule_test:
      - eval_time: 10m
        alertname: RetryProxyOneUsableMember
        exp_alerts:
          - exp_labels: { severity: warning, instance: one }
            exp_annotations:
              summary: one can use only one etcd member, so it has nowhere to fail over to.
              runbook_url: docs/runbook.md#a-member-is-missing-or-avoided

  - interval: 1m
    input_series:
      - series: etcd_retry_proxy_unknown_writes_total{job="retry-proxy",instance="unsure",method="KV/Txn",resolution="unresolved"}
        values: 0 0 1+0x20
      - series: etcd_retry_proxy_unknown_writes_total{job="retry-proxy",instance="settled",method="KV/Txn",resolution="applied"}
        values: 0+1x22
    alert_rule_test:
      - eval_time: 3m
        alertname: RetryProxyUnknownWrites
        exp_alerts:
          - exp_labels: { severity: warning, job: retry-proxy, instance: unsure }
            exp_annotations:
              summary: unsure told callers that it cannot know whether their writes applied.
              runbook_url: docs/runbook.md#writes-have-an-unknown-outcome
      - { eval_time: 20m, alertname: RetryProxyUnknownWrites, exp_alerts: [] }

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_shed_total{job="retry-proxy",instance="full",reason="calls"}', values: 0 0 40 40 }
      - { series: 'etcd_retry_proxy_shed_total{job="retry-proxy",instance="long-ago",reason="calls"}', values: 9 9 9 9 }
    alert_rule_test:
      - eval_time: 3m
        alertname: RetryProxyShedding
        exp_alerts:
          - exp_labels: { severity: warning, job: retry-proxy, instance: full, reason: calls }
            exp_annotations:
              summary: full refused calls that it had no room to hold (calls).
              runbook_url: docs/runbook.md#the-proxy-refuses-calls

  # The clock starts at 0, so these expire in 20 and 22 days.
  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_certificate_expiry_timestamp_seconds{instance="a",role="cert"}', values: 1728000+0x20 }
      - { series: 'etcd_retry_proxy_certificate_expiry_timestamp_seconds{instance="a",role="cacert"}', values: 1900800+0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: RetryProxyCertificateExpiring
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, role: cert }
            exp_annotations:
              summary: The cert certificate that a has loaded has under 21 days left.
              runbook_url: docs/runbook.md#a-certificate-is-rejected-or-expires

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="m0",state="diverged"}', values: 0 1 }
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="m1",state="diverged"}', values: 0 0 }
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="m1",state="serving"}', values: 1 1 }
    alert_rule_test:
      - eval_time: 1m
        alertname: RetryProxyMemberDiverged
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, endpoint: m0, state: diverged }
            exp_annotations:
              summary: m0 has other data than the rest of etcd, and a has left it. Replace the member.
              runbook_url: docs/runbook.md#a-member-has-diverged

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="sick",state="slow"}', values: 1+0x9 0+0x10 }
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="sick",state="stalled"}', values: 0+0x9 1+0x10 }
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="briefly",state="slow"}', values: 0+0x15 1+0x4 }
      - { series: 'etcd_retry_proxy_endpoint_state{instance="a",endpoint="gone",state="removed"}', values: 1+0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: RetryProxyMemberAvoided
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, endpoint: sick }
            exp_annotations:
              summary: a has avoided sick for 15 minutes; `etcd-retry-proxy status` says why.
              runbook_url: docs/runbook.md#a-member-is-missing-or-avoided

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_leader_is_slow{instance="a"}', values: 0 1+0x4 }
      - { series: 'etcd_retry_proxy_leader_is_slow{instance="blip"}', values: 0+0x4 1 }
    alert_rule_test:
      - eval_time: 5m
        alertname: RetryProxySlowLeader
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: etcd's leader slows every write of a. Move it with `etcdctl move-leader`; `etcd-retry-proxy status` gives the whole command.
              runbook_url: docs/runbook.md#the-leader-is-slow

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_leader_is_stalled{instance="a"}', values: 0 1 0 }
      - { series: 'etcd_retry_proxy_leader_is_stalled{instance="calm"}', values: 0 0 0 }
    alert_rule_test:
      - eval_time: 2m
        alertname: RetryProxyLeasesAtRisk
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a saw etcd's leader stall, as in a defragmentation. It renews no lease meanwhile, so move the lead.
              runbook_url: docs/runbook.md#the-leader-is-stalled

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_endpoint_alarm{instance="a",endpoint="m0",alarm="NOSPACE"}', values: 0 1 }
      - { series: 'etcd_retry_proxy_endpoint_alarm{instance="a",endpoint="m1",alarm="NOSPACE"}', values: 0 1 }
      - { series: 'etcd_retry_proxy_endpoint_alarm{instance="a",endpoint="m0",alarm="CORRUPT"}', values: 0 0 }
    alert_rule_test:
      - eval_time: 1m
        alertname: RetryProxyEtcdAlarm
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, alarm: NOSPACE }
            exp_annotations:
              summary: The etcd behind a has the alarm NOSPACE, and refuses writes.
              runbook_url: docs/runbook.md#etcd-has-an-alarm

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_endpoint_quota_used_ratio{instance="a",endpoint="full"}', values: 0.85+0x10 }
      - { series: 'etcd_retry_proxy_endpoint_quota_used_ratio{instance="a",endpoint="roomy"}', values: 0.75+0x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: RetryProxyQuotaNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, endpoint: full }
            exp_annotations:
              summary: full has used 85% of its quota; at 100% etcd refuses writes.
              runbook_url: docs/runbook.md#the-database-is-full

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_shedding{instance="a"}', values: 0 1+0x4 }
      - { series: 'etcd_retry_proxy_shedding{instance="burst"}', values: 0+0x4 1 }
    alert_rule_test:
      - eval_time: 5m
        alertname: RetryProxySustainedShedding
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a keeps refusing calls, because more come than it can serve.
              runbook_url: docs/runbook.md#the-proxy-refuses-calls

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_certificate_rejected{instance="a",role="cert"}', values: 1+0x10 }
      - { series: 'etcd_retry_proxy_certificate_rejected{instance="half-written",role="cert"}', values: 0+0x9 1 }
    alert_rule_test:
      - eval_time: 10m
        alertname: RetryProxyCertificateRejected
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, role: cert }
            exp_annotations:
              summary: a keeps its old cert, because the new file does not work. A restart would load the new one.
              runbook_url: docs/runbook.md#a-certificate-is-rejected-or-expires

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_quorum_lost{instance="bad"}', values: 1x12 }
      - { series: 'etcd_retry_proxy_quorum_lost{instance="blip"}', values: 0x11 1 }
    alert_rule_test:
      - eval_time: 12m
        alertname: RetryProxyQuorumLost
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations:
              summary: The etcd behind bad has lost its quorum, and takes no writes.
              runbook_url: docs/runbook.md#quorum-is-lost

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_quorum_at_risk{instance="bad"}', values: 1x12 }
      - { series: 'etcd_retry_proxy_quorum_at_risk{instance="blip"}', values: 0x6 1x5 }
    alert_rule_test:
      - eval_time: 12m
        alertname: RetryProxyQuorumAtRisk
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations:
              summary: One more failed member would cost the etcd behind bad its quorum.
              runbook_url: docs/runbook.md#a-member-is-missing-or-avoided

  - interval: 1m
    input_series:
      - { series: 'etcd_retry_proxy_receipts_off{instance="bad"}', values: 1x12 }
      - { series: 'etcd_retry_proxy_receipts_off{instance="blip"}', values: 0x10 1 1 }
    alert_rule_test:
      - eval_time: 12m
        alertname: RetryProxyReceiptsOff
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations:
              summary: bad sends writes without a receipt despite --exactly-once; `etcd-retry-proxy status` says why.
              runbook_url: docs/runbook.md#exactly-once-is-not-in-effect
