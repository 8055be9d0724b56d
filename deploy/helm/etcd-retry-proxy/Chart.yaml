apiVersion: v2
name: etcd-retry-proxy
description: Serves etcd's API behind a Service, and retries what is safe to retry
type: application
version: 0.2.0
appVersion: 0.2.0
# For the preStop sleep.
kubeVersion: ">=1.30.0-0"
