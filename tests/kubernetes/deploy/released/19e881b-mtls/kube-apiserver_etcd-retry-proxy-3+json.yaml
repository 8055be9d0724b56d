# Written by `etcd-retry-proxy kubeadm-patches`; keep all three files together.
# Removes the old etcd flags. If a test fails they have changed: write the patches anew.
- op: test
  path: /spec/containers/0/command/-1
  value: --etcd-servers-overrides=/events#https://127.0.0.5:2379;https://127.0.0.6:2379
- op: remove
  path: /spec/containers/0/command/-1
- op: test
  path: /spec/containers/0/command/-1
  value: --etcd-servers=https://127.0.0.1:2379
- op: remove
  path: /spec/containers/0/command/-1
