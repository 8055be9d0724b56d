# Written by `etcd-retry-proxy kubeadm-patches`; keep all three files together.
# Adds the sidecar, and moves the old etcd flags to the end.
metadata:
  annotations:
    etcd-retry-proxy/replaced-flags: --etcd-servers=https://127.0.0.1:2379 '--etcd-servers-overrides=/events#https://127.0.0.5:2379;https://127.0.0.6:2379'
spec:
  containers:
  - name: kube-apiserver
    $setElementOrder/command:
    - --etcd-servers=https://127.0.0.1:23790
    - --etcd-servers-overrides=/events#https://127.0.0.1:23792
    - --etcd-servers=https://127.0.0.1:2379
    - --etcd-servers-overrides=/events#https://127.0.0.5:2379;https://127.0.0.6:2379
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
    - --listen=https://127.0.0.1:23790
    - --metrics-listen=0.0.0.0:23791
    - --cacert=/etc/kubernetes/pki/etcd/ca.crt
    - --cert=/etc/kubernetes/pki/apiserver-etcd-client.crt
    - --key=/etc/kubernetes/pki/apiserver-etcd-client.key
    - --cert-file=/etc/kubernetes/pki/etcd/server.crt
    - --key-file=/etc/kubernetes/pki/etcd/server.key
    - --trusted-ca-file=/etc/kubernetes/pki/etcd/ca.crt
    - --allowed-cn=kube-apiserver-etcd-client
    - --cluster-id=cdf818194e3a8c32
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
    - name: etcd-retry-proxy-tls-4
      mountPath: /etc/kubernetes/pki/etcd/server.crt
      readOnly: true
    - name: etcd-retry-proxy-tls-5
      mountPath: /etc/kubernetes/pki/etcd/server.key
      readOnly: true
    - name: etcd-retry-proxy-state
      mountPath: /var/lib/etcd-retry-proxy
  - name: etcd-retry-proxy-2
    image: example.test/etcd-retry-proxy:1
    imagePullPolicy: IfNotPresent
    restartPolicy: Always
    command:
    - etcd-retry-proxy
    - serve
    - --endpoints=https://127.0.0.5:2379,https://127.0.0.6:2379
    - --discover
    - --state-dir=/var/lib/etcd-retry-proxy-2
    - --listen=https://127.0.0.1:23792
    - --metrics-listen=0.0.0.0:23793
    - --cacert=/etc/kubernetes/pki/etcd/ca.crt
    - --cert=/etc/kubernetes/pki/apiserver-etcd-client.crt
    - --key=/etc/kubernetes/pki/apiserver-etcd-client.key
    - --cert-file=/etc/kubernetes/pki/etcd/server.crt
    - --key-file=/etc/kubernetes/pki/etcd/server.key
    - --trusted-ca-file=/etc/kubernetes/pki/etcd/ca.crt
    - --allowed-cn=kube-apiserver-etcd-client
    - --exactly-once
    - --log-format=json
    ports:
    - name: retry-proxy-2
      containerPort: 23793
    livenessProbe:
      httpGet:
        host: 127.0.0.1
        port: 23793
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
    - name: etcd-retry-proxy-tls-4
      mountPath: /etc/kubernetes/pki/etcd/server.crt
      readOnly: true
    - name: etcd-retry-proxy-tls-5
      mountPath: /etc/kubernetes/pki/etcd/server.key
      readOnly: true
    - name: etcd-retry-proxy-state-2
      mountPath: /var/lib/etcd-retry-proxy-2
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
  - name: etcd-retry-proxy-tls-4
    hostPath:
      path: /etc/kubernetes/pki/etcd/server.crt
      type: File
  - name: etcd-retry-proxy-tls-5
    hostPath:
      path: /etc/kubernetes/pki/etcd/server.key
      type: File
  - name: etcd-retry-proxy-state
    hostPath:
      path: /var/lib/etcd-retry-proxy
      type: DirectoryOrCreate
  - name: etcd-retry-proxy-state-2
    hostPath:
      path: /var/lib/etcd-retry-proxy-2
      type: DirectoryOrCreate
