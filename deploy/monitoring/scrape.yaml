# For a Prometheus inside the cluster. See docs/monitoring.md.
scrape_configs:
  # Keep "etcd" out of this name: etcd's own alerts select job=~".*etcd.*", and would count proxies as members.
  - job_name: retry-proxy
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: component=kube-apiserver
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: retry-proxy(-\d+)?
        action: keep
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
      # Replicas differ only by a last letter in their containers' names.
      - source_labels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name, __meta_kubernetes_pod_container_name]
        separator: /
        regex: (.+?)(-[b-z])?
        target_label: proxy_group
