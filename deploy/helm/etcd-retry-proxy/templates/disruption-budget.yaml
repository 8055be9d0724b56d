apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "etcd-retry-proxy.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # Every replica is unready while etcd has no quorum, and that must not block the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "etcd-retry-proxy.selector" . | nindent 6 }}
