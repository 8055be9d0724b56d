apiVersion: v1
kind: Service
metadata:
  {{- include "etcd-retry-proxy.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "etcd-retry-proxy.selector" . | nindent 4 }}
  ports:
    - name: etcd
      port: {{ int .Values.service.port }}
      targetPort: etcd
