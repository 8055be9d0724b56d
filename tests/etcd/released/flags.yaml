# Each command's flags in the two releases that are called 0.1.0. Never remove or change an entry.
serve: &serve
  --endpoints: {variable: ETCD_RETRY_PROXY_ENDPOINTS, repeatable: true}
  --listen:
    variable: ETCD_RETRY_PROXY_LISTEN
    default: ['http://127.0.0.1:23790']
    repeatable: true
  --metrics-listen: {variable: ETCD_RETRY_PROXY_METRICS_LISTEN, default: '127.0.0.1:23791'}
  --retry-window: {variable: ETCD_RETRY_PROXY_RETRY_WINDOW, default: 10s}
  --join-window: {variable: ETCD_RETRY_PROXY_JOIN_WINDOW, default: 5m}
  --drain-timeout: {variable: ETCD_RETRY_PROXY_DRAIN_TIMEOUT, default: 10s}
  --max-request-bytes: {variable: ETCD_RETRY_PROXY_MAX_REQUEST_BYTES, default: 16MiB}
  --max-held-calls: {variable: ETCD_RETRY_PROXY_MAX_HELD_CALLS, default: 4096}
  --max-held-bytes: {variable: ETCD_RETRY_PROXY_MAX_HELD_BYTES, default: 128MiB}
  --exactly-once: {variable: ETCD_RETRY_PROXY_EXACTLY_ONCE, switch: true}
  --receipt-prefix: {variable: ETCD_RETRY_PROXY_RECEIPT_PREFIX, default: /etcd-retry-proxy/}
  --discover: {variable: ETCD_RETRY_PROXY_DISCOVER, switch: true}
  --state-dir: {variable: ETCD_RETRY_PROXY_STATE_DIR}
  --cluster-id: {variable: ETCD_RETRY_PROXY_CLUSTER_ID}
  --cacert: {variable: ETCD_RETRY_PROXY_CACERT}
  --cert: {variable: ETCD_RETRY_PROXY_CERT}
  --key: {variable: ETCD_RETRY_PROXY_KEY}
  --user: {variable: ETCD_RETRY_PROXY_USER}
  --password-file: {variable: ETCD_RETRY_PROXY_PASSWORD_FILE}
  --cert-file: {variable: ETCD_RETRY_PROXY_CERT_FILE}
  --key-file: {variable: ETCD_RETRY_PROXY_KEY_FILE}
  --trusted-ca-file: {variable: ETCD_RETRY_PROXY_TRUSTED_CA_FILE}
  --allowed-cn: {variable: ETCD_RETRY_PROXY_ALLOWED_CN, repeatable: true}
  --allow-unauthenticated-clients: {variable: ETCD_RETRY_PROXY_ALLOW_UNAUTHENTICATED_CLIENTS, switch: true}
  --log-format:
    variable: ETCD_RETRY_PROXY_LOG_FORMAT
    default: text
    choices: [text, json]
  --log-level:
    variable: ETCD_RETRY_PROXY_LOG_LEVEL
    default: info
    choices: [debug, info, warning, error]
  --tls-min-version:
    variable: ETCD_RETRY_PROXY_TLS_MIN_VERSION
    default: TLS1.2
    choices: [TLS1.2, TLS1.3]
  --cipher-suites: {variable: ETCD_RETRY_PROXY_CIPHER_SUITES, repeatable: true}
  --tls-server-name: {variable: ETCD_RETRY_PROXY_TLS_SERVER_NAME}
  --transport:
    variable: ETCD_RETRY_PROXY_TRANSPORT
    default: native
    choices: [native, grpcio]
check:
  <<: *serve
  --manifest: {}
  --running: {}
  --timeout: {}
status:
  --metrics-listen: {variable: ETCD_RETRY_PROXY_METRICS_LISTEN}
  --json: {switch: true}
kubeadm-patches:
  --image: {}
  --manifest: {}
  --output: {}
  --endpoints: {repeatable: true}
  --exactly-once: {switch: true}
  --mtls: {switch: true}
  --cert-file: {}
  --key-file: {}
  --mount-folders: {switch: true}
  --metrics-listen: {}
  --cpu-request: {}
  --memory-request: {}
  --revert: {switch: true}
  --before-init: {switch: true}
  --kubeadm-config: {}
  --cluster-id: {}
  --in-place: {switch: true}
demo:
  --etcd: {}
  --exactly-once: {switch: true}
  --keep: {switch: true}
drill:
  --fault:
    choices: [move, kill, freeze, restart, partition, learner, defrag, all,
      starve, slow-disk, slow-leader, dead-connection, mtu, distance]
  --duration: {}
  --exactly-once: {switch: true}
  --json: {switch: true}
  --report: {}
  --etcd: {}
