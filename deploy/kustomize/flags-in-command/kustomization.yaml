# For a kube-apiserver whose etcd flags are under `command`. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../sidecar
patches:
  # Any of these would turn on TLS for the socket. The last value of each counts.
  - target:
      kind: Deployment
      name: kube-apiserver
    patch: |-
      - {op: test, path: /spec/template/spec/containers/0/name, value: kube-apiserver}
      - {op: add, path: /spec/template/spec/containers/0/command/-, value: --etcd-cafile=}
      - {op: add, path: /spec/template/spec/containers/0/command/-, value: --etcd-certfile=}
      - {op: add, path: /spec/template/spec/containers/0/command/-, value: --etcd-keyfile=}
replacements:
  # --etcd-servers adds up when repeated, so it is changed in place. The build fails if it is not found.
  - source:
      kind: Deployment
      name: kube-apiserver
      fieldPath: spec.template.spec.initContainers.[name=etcd-retry-proxy].command.[=--listen=unix:///run/etcd-retry-proxy/etcd.sock]
      options: {delimiter: "=", index: 1}
    targets:
      - select:
          kind: Deployment
          name: kube-apiserver
        fieldPaths:
          - spec.template.spec.containers.[name=^kube-apiserver$].command.[=^--etcd[-_]servers=]
        options: {delimiter: "=", index: 1}
