# For `promtool test rules`. Each case has an instance that must alert, beside those that must not.
rule_files:
  - ../../deploy/monitoring/alerts.yaml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="retry-proxy",instance="down:23791"}', values: 1 0 0 0 }
      - { series: 'up{job="retry-proxy",instance="blip:23791"}', values: 1 1 1 0 }
      - { series: 'up{job="etcd",instance="member:2381"}', values: 0 0 0 0 }
    alert_rule_test:
      - eval_time: 3m
        alertname: RetryProxyDown
        exp_alerts:
          - exp_labels: { severity: critical, job: retry-proxy, instance: "down:23791" }
            exp_annotations:
              summary: down:23791 does not answer; its kube-apiserver may have no etcd.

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
              summary: cut-off finds no etcd leader that it can use.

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
