"""Adding the proxy to the static pod that kubeadm writes for kube-apiserver."""


class DeployError(Exception):
    """The patches would not give a working pod. The message says what to change."""
