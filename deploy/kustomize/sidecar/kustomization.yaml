# Adds the proxy to the Deployment kube-apiserver. Use it through flags-in-command or flags-in-args, which also
# point kube-apiserver at it. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
