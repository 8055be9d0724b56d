apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-apiserver
spec:
  template:
    spec:
      securityContext:
        # One user for both containers, because the socket is owner-only.
        runAsUser: 65532
        runAsGroup: 65532
        # Lets that user read the Secrets.
        fsGroup: 65532
      initContainers:
        - name: etcd-retry-proxy
          image: etcd-retry-proxy:0.2.0
          restartPolicy: Always
          command:
            - etcd-retry-proxy
            - serve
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
          # ETCD_RETRY_PROXY_ENDPOINTS, and any other settings.
          envFrom:
            - configMapRef:
                name: etcd-retry-proxy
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
          securityContext:
            runAsUser: 65532
          volumeMounts:
            - name: etcd-socket
              mountPath: /run/etcd-retry-proxy
              readOnly: true
      volumes:
        - name: etcd-client
          secret:
            secretName: etcd-client
            defaultMode: 0440
        - name: etcd-socket
          emptyDir:
            medium: Memory
        - name: etcd-members
          emptyDir: {}
