# The job of scrape.yaml, for the Prometheus Operator. See docs/monitoring.md.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: etcd-retry-proxy
  labels:
    app.kubernetes.io/name: etcd-retry-proxy
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      component: kube-apiserver
  podMetricsEndpoints:
    - interval: 15s
      relabelings:
        # In place of `port`, which takes one name: a pod has a proxy for each etcd cluster that it uses.
        - sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: retry-proxy(-\d+)?
          action: keep
        # The default would have "etcd" in it, and etcd's own alerts would count the proxies as members.
        - targetLabel: job
          replacement: retry-proxy
          action: replace
        # A target label of this name would push the proxy's own aside, to `exported_endpoint`.
        - regex: endpoint
          action: labeldrop
        # Replicas differ only by a last letter in their containers' names.
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name, __meta_kubernetes_pod_container_name]
          separator: /
          regex: (.+?)(-[b-z])?
          targetLabel: proxy_group
          action: replace
