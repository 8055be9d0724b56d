# As flags-in-command, with two proxies. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../flags-in-command
  - ../second-sidecar
patches:
  # --etcd-servers adds up when repeated.
  - target:
      kind: Deployment
      name: kube-apiserver
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/command/-, value: --etcd-servers=unix:///run/etcd-retry-proxy/etcd-b.sock}
