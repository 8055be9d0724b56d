# Written by `etcd-retry-proxy kubeadm-patches`; keep all three files together.
# Removes the old etcd flags. If a test fails they have changed: write the patches anew.
- op: test
  path: /spec/containers/0/command/-1
  value: --etcd-servers=https://127.0.0.1:2379
- op: remove
  path: /spec/containers/0/command/-1
- op: test
  path: /spec/containers/0/command/-1
  value: --etcd-keyfile=/etc/kubernetes/pki/apiserver-etcd-client.key
- op: remove
  path: /spec/containers/0/command/-1
- op: test
  path: /spec/containers/0/command/-1
  value: --etcd-certfile=/etc/kubernetes/pki/apiserver-etcd-client.crt
- op: remove
  path: /spec/containers/0/command/-1
- op: test
  path: /spec/containers/0/command/-1
  value: --etcd-cafile=/etc/kubernetes/pki/etcd/ca.crt
- op: remove
  path: /spec/containers/0/command/-1
