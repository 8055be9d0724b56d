# Written by `etcd-retry-proxy kubeadm-patches`; keep all three files together.
# Adds the sidecar, and moves the old etcd flags to the end.
metadata:
  annotations:
    etcd-retry-proxy/replaced-flags: --etcd-cafile=/etc/kubernetes/pki/etcd/ca.crt --etcd-certfile=/etc/kubernetes/pki/apiserver-etcd-client.crt --etcd-keyfile=/etc/kubernetes/pki/apiserver-etcd-client.key --etcd-servers=https://127.0.0.1:2379
spec:
  containers:
  - name: kube-apiserver
    $setElementOrder/command:
    - --etcd-servers=unix:///run/etcd-retry-proxy/etcd.sock
    - --etcd-cafile=/etc/kubernetes/pki/etcd/ca.crt
    - --etcd-certfile=/etc/kubernetes/pki/apiserver-etcd-client.crt
    - --etcd-keyfile=/etc/kubernetes/pki/apiserver-etcd-client.key
    - --etcd-servers=https://127.0.0.1:2379
    volumeMounts:
    - name: etcd-retry-proxy-socket
      mountPath: /run/etcd-retry-proxy
      readOnly: true
  initContainers:
  - name: etcd-retry-proxy
    image: example.test/etcd-retry-proxy:1
    imagePullPolicy: IfNotPresent
    restartPolicy: Always
    command:
    - etcd-retry-proxy
    - serve
    - --endpoints=https://127.0.0.1:2379,https://192.0.2.2:2379
    - --discover
    - --state-dir=/var/lib/etcd-retry-proxy
    - --listen=unix:///run/etcd-retry-proxy/etcd.sock
    - --metrics-listen=127.0.0.1:23791
    - --cacert=/etc/kubernetes/pki/etcd/ca.crt
    - --cert=/etc/kubernetes/pki/apiserver-etcd-client.crt
    - --key=/etc/kubernetes/pki/apiserver-etcd-client.key
    - --exactly-once
    - --log-format=json
    ports:
    - name: retry-proxy
      containerPort: 23791
    livenessProbe:
      httpGet:
        host: 127.0.0.1
        port: 23791
        path: /livez
      initialDelaySeconds: 10
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: 4
      terminationGracePeriodSeconds: 5
    resources:
      requests:
        cpu: 250m
        memory: 192Mi
    securityContext:
      runAsUser: 0
      runAsGroup: 0
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop:
        - ALL
      seccompProfile:
        type: RuntimeDefault
    volumeMounts:
    - name: etcd-retry-proxy-tls-1
      mountPath: /etc/kubernetes/pki/etcd/ca.crt
      readOnly: true
    - name: etcd-retry-proxy-tls-2
      mountPath: /etc/kubernetes/pki/apiserver-etcd-client.crt
      readOnly: true
    - name: etcd-retry-proxy-tls-3
      mountPath: /etc/kubernetes/pki/apiserver-etcd-client.key
      readOnly: true
    - name: etcd-retry-proxy-socket
      mountPath: /run/etcd-retry-proxy
    - name: etcd-retry-proxy-state
      mountPath: /var/lib/etcd-retry-proxy
  volumes:
  - name: etcd-retry-proxy-tls-1
    hostPath:
      path: /etc/kubernetes/pki/etcd/ca.crt
      type: File
  - name: etcd-retry-proxy-tls-2
    hostPath:
      path: /etc/kubernetes/pki/apiserver-etcd-client.crt
      type: File
  - name: etcd-retry-proxy-tls-3
    hostPath:
      path: /etc/kubernetes/pki/apiserver-etcd-client.key
      type: File
  - name: etcd-retry-proxy-socket
    emptyDir:
      medium: Memory
  - name: etcd-retry-proxy-state
    hostPath:
      path: /var/lib/etcd-retry-proxy
      type: DirectoryOrCreate
