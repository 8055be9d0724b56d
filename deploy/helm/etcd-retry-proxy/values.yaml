# See docs/helm.md. Settings that are named after a flag mean what docs/flags.md says.

image:
  # Required, since the project is on no registry.
  repository: ""
  # The chart's own version, unless it is set.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

etcd:
  # Required. Each member's client URL, such as https://etcd-0.etcd:2379.
  endpoints: []
  # A Secret with ca.crt, tls.crt and tls.key: etcd's CA, and the proxy's client certificate.
  tlsSecret: ""
  tlsServerName: ""
  # In quotes, or YAML may take it for a number.
  clusterID: ""
  discover: false
  # The etcd user for the proxy's own probes and receipts, and a Secret with its password under `password`.
  user: ""
  passwordSecret: ""

listener:
  # Required. A Secret with tls.crt and tls.key for the Service's name, and the ca.crt that verifies clients.
  tlsSecret: ""
  allowedCN: []
  # A Secret with a revocation list under ca.crl. Set it if etcd has --client-crl-file.
  crlSecret: ""
  # Asks clients for no certificate, and makes tlsSecret optional. Whoever can reach the Service can reach etcd.
  allowUnauthenticatedClients: false

exactlyOnce: false
receiptPrefix: /etcd-retry-proxy/
moveLeader: false
retryWindow: 10s
maxRequestBytes: 16Mi
maxHeldCalls: 4096
# Raise the memory request together with this.
maxHeldBytes: 128Mi
tlsMinVersion: TLS1.2
logLevel: info

replicas: 2
# No limits: throttling or killing the proxy stalls all of its clients.
resources:
  requests:
    cpu: 250m
    memory: 192Mi
priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}

service:
  port: 2379

networkPolicy:
  enabled: true
  # Who may call, as NetworkPolicy peers. With none, the pods of this namespace that have the label
  # etcd-retry-proxy/client: "true".
  clients: []
  # Who may read the metrics, likewise. With none, nobody.
  scrapers: []

monitoring:
  podMonitor: false
  prometheusRule: false
  # A ConfigMap with the label grafana_dashboard.
  dashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}
