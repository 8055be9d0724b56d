# Written by `etcd-retry-proxy kubeadm-patches`; keep all three files together.
# Points kube-apiserver at the proxy.
- op: test
  path: /spec/containers/0/name
  value: kube-apiserver
- op: add
  path: /spec/containers/0/command/-
  value: --etcd-servers=unix:///run/etcd-retry-proxy/etcd.sock
