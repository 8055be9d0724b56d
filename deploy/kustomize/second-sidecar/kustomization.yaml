# Copies the sidecar, and gives the copy its own socket, port and state. Use it through pair-in-command or
# pair-in-args, which also point kube-apiserver at it. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: Deployment
      name: kube-apiserver
    patch: |-
      - {op: test, path: /spec/template/spec/initContainers/0/name, value: etcd-retry-proxy}
      - {op: copy, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/1}
      - {op: replace, path: /spec/template/spec/initContainers/1/name, value: etcd-retry-proxy-b}
      - {op: replace, path: /spec/template/spec/initContainers/1/command/4, value: --state-dir=/var/lib/etcd-retry-proxy/b}
      - {op: replace, path: /spec/template/spec/initContainers/1/command/5, value: --listen=unix:///run/etcd-retry-proxy/etcd-b.sock}
      - {op: replace, path: /spec/template/spec/initContainers/1/command/6, value: --metrics-listen=0.0.0.0:23793}
      - {op: replace, path: /spec/template/spec/initContainers/1/ports/0, value: {name: retry-proxy-2, containerPort: 23793}}
      - {op: replace, path: /spec/template/spec/initContainers/1/livenessProbe/httpGet/port, value: 23793}
