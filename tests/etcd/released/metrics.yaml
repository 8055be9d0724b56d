# The metrics of the two releases that are called 0.1.0. Never remove or change an entry.
etcd_retry_proxy_absorbed_total:
  type: counter
  labels: [method, reason]
etcd_retry_proxy_advice:
  type: gauge
  labels: []
etcd_retry_proxy_build_info:
  type: gauge
  labels: [version]
etcd_retry_proxy_call_duration_seconds:
  type: histogram
  labels: [method]
etcd_retry_proxy_calls_total:
  type: counter
  labels: [code, method]
etcd_retry_proxy_certificate_expiry_timestamp_seconds:
  type: gauge
  labels: [role]
etcd_retry_proxy_certificate_rejected:
  type: gauge
  labels: [role]
etcd_retry_proxy_certificate_reload_failures_total:
  type: counter
  labels: [role]
etcd_retry_proxy_endpoint_alarm:
  type: gauge
  labels: [alarm, endpoint]
etcd_retry_proxy_endpoint_database_bytes:
  type: gauge
  labels: [endpoint]
etcd_retry_proxy_endpoint_errors_total:
  type: counter
  labels: [endpoint]
etcd_retry_proxy_endpoint_is_leader:
  type: gauge
  labels: [endpoint]
etcd_retry_proxy_endpoint_latency_seconds:
  type: gauge
  labels: [calls, endpoint]
etcd_retry_proxy_endpoint_quota_bytes:
  type: gauge
  labels: [endpoint]
etcd_retry_proxy_endpoint_quota_used_ratio:
  type: gauge
  labels: [endpoint]
etcd_retry_proxy_endpoint_raft_lag_entries:
  type: gauge
  labels: [endpoint]
etcd_retry_proxy_endpoint_serves:
  type: gauge
  labels: [calls, endpoint]
etcd_retry_proxy_endpoint_state:
  type: gauge
  labels: [endpoint, state]
etcd_retry_proxy_endpoint_state_seconds:
  type: gauge
  labels: [endpoint]
etcd_retry_proxy_errors_total:
  type: counter
  labels: [method, origin, reason]
etcd_retry_proxy_event_loop_lag_seconds:
  type: histogram
  labels: []
etcd_retry_proxy_hedges_total:
  type: counter
  labels: [method]
etcd_retry_proxy_held_bytes:
  type: gauge
  labels: []
etcd_retry_proxy_held_bytes_limit:
  type: gauge
  labels: []
etcd_retry_proxy_held_calls:
  type: gauge
  labels: []
etcd_retry_proxy_held_calls_limit:
  type: gauge
  labels: []
etcd_retry_proxy_hold_seconds:
  type: histogram
  labels: []
etcd_retry_proxy_leader_changes_total:
  type: counter
  labels: []
etcd_retry_proxy_leader_is_slow:
  type: gauge
  labels: []
etcd_retry_proxy_log_lines_dropped_total:
  type: counter
  labels: []
etcd_retry_proxy_open_streams:
  type: gauge
  labels: [method]
etcd_retry_proxy_overhead_seconds:
  type: histogram
  labels: []
etcd_retry_proxy_ready:
  type: gauge
  labels: []
etcd_retry_proxy_receipt_fallbacks_total:
  type: counter
  labels: [reason]
etcd_retry_proxy_receipt_slots:
  type: gauge
  labels: []
etcd_retry_proxy_restores_total:
  type: counter
  labels: []
etcd_retry_proxy_retries_total:
  type: counter
  labels: [method, reason]
etcd_retry_proxy_retry_budget_exhausted_total:
  type: counter
  labels: []
etcd_retry_proxy_retry_budget_tokens:
  type: gauge
  labels: []
etcd_retry_proxy_shed_total:
  type: counter
  labels: [reason]
etcd_retry_proxy_shedding:
  type: gauge
  labels: []
etcd_retry_proxy_stream_resumes_total:
  type: counter
  labels: [method, reason]
etcd_retry_proxy_tasks:
  type: gauge
  labels: []
etcd_retry_proxy_unknown_writes_total:
  type: counter
  labels: [method, resolution]
etcd_retry_proxy_usable_members:
  type: gauge
  labels: []
process_cpu_seconds_total:
  type: counter
  labels: []
process_max_fds:
  type: gauge
  labels: []
process_open_fds:
  type: gauge
  labels: []
process_resident_memory_bytes:
  type: gauge
  labels: []
process_start_time_seconds:
  type: gauge
  labels: []
process_virtual_memory_bytes:
  type: gauge
  labels: []
