# kube-apiserver as an ordinary pod, with the proxy as its sidecar. See docs/deploy.md.
# Replace YOUR_REGISTRY and the endpoints, and copy the sidecar and its volumes into your own pod template.
apiVersion: v1
kind: Pod
metadata:
  name: kube-apiserver
  labels:
    component: kube-apiserver
spec:
  automountServiceAccountToken: false
  securityContext:
    # One user for both containers, because the socket is owner-only.
    runAsUser: 65532
    runAsGroup: 65532
    runAsNonRoot: true
    # Lets that user read the Secrets.
    fsGroup: 65532
    seccompProfile:
      type: RuntimeDefault
  initContainers:
    - name: etcd-retry-proxy
      image: YOUR_REGISTRY/etcd-retry-proxy:0.2.0
      restartPolicy: Always
      command:
        - etcd-retry-proxy
        - serve
        - --endpoints=https://etcd-0.etcd:2379,https://etcd-1.etcd:2379,https://etcd-2.etcd:2379
        # Settles lost writes, at the cost of a few keys in etcd and an extra put in each write.
        - --exactly-once
        - --discover
        - --state-dir=/var/lib/etcd-retry-proxy
        - --listen=unix:///run/etcd-retry-proxy/etcd.sock
        - --metrics-listen=0.0.0.0:23791
        - --cacert=/etc/etcd-client/ca.crt
        - --cert=/etc/etcd-client/tls.crt
        - --key=/etc/etcd-client/tls.key
        - --log-format=json
      ports:
        - name: retry-proxy
          containerPort: 23791
      # No startupProbe: with one, some 1.35 kubelets never restart a crashed kube-apiserver.
      livenessProbe:
        httpGet:
          path: /livez
          port: 23791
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
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        # The whole Secret: a subPath mount would never see a renewal.
        - name: etcd-client
          mountPath: /etc/etcd-client
          readOnly: true
        - name: etcd-socket
          mountPath: /run/etcd-retry-proxy
        - name: etcd-members
          mountPath: /var/lib/etcd-retry-proxy
  containers:
    - name: kube-apiserver
      image: YOUR_REGISTRY/kube-apiserver:v1.34.3
      command:
        - kube-apiserver
        # No --etcd-cafile, --etcd-certfile or --etcd-keyfile: any of them turns on TLS for the socket.
        - --etcd-servers=unix:///run/etcd-retry-proxy/etcd.sock
        - --authorization-mode=Node,RBAC
        - --client-ca-file=/etc/apiserver/ca.crt
        - --tls-cert-file=/etc/apiserver/apiserver.crt
        - --tls-private-key-file=/etc/apiserver/apiserver.key
        - --service-account-issuer=https://kubernetes.default.svc.cluster.local
        - --service-account-key-file=/etc/apiserver/sa.pub
        - --service-account-signing-key-file=/etc/apiserver/sa.key
        - --service-cluster-ip-range=10.96.0.0/12
      ports:
        - name: https
          containerPort: 6443
      readinessProbe:
        httpGet:
          path: /readyz
          port: https
          scheme: HTTPS
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          # The released binary carries this file capability, and does not start without it.
          add: [NET_BIND_SERVICE]
      volumeMounts:
        - name: apiserver
          mountPath: /etc/apiserver
          readOnly: true
        - name: etcd-socket
          mountPath: /run/etcd-retry-proxy
          readOnly: true
  volumes:
    - name: apiserver
      secret:
        secretName: kube-apiserver
        defaultMode: 0440
    - name: etcd-client
      secret:
        secretName: etcd-client
        defaultMode: 0440
    - name: etcd-socket
      emptyDir:
        medium: Memory
    - name: etcd-members
      emptyDir: {}
